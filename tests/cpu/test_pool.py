import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch

import tritwise as tw
from tritwise import machine
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import CLAIM_COST, Job
from tritwise.backends.cpu.memory import address_of
from tritwise.backends.cpu.simd.language import read
from tritwise.backends.cpu.simd.threads import fetch_add

rng = np.random.default_rng(0)
W = tw.quantize(rng.standard_normal((1500, 1024), np.float32))
X = rng.standard_normal((70, 1024), np.float32)


@pytest.fixture(autouse=True)
def three_threads():
    tw.set_threads(3)
    yield
    tw.set_threads(None)


def product(rows):
    return tw.linear(X[:rows], W, activations="int8")


@pytest.mark.parametrize("rows", [1, 70])
def test_the_thread_count_changes_no_bit(rows):
    expected = product(rows)
    for threads in 1, 2, 7, 16:
        tw.set_threads(threads)
        assert np.array_equal(product(rows), expected)
        assert sum(thread.name == "tritwise" for thread in threading.enumerate()) == threads - 1


class Tally(NamedTuple):
    done: int  # units of the whole job, so far
    before: int  # units in the stages before this one
    marks: int


def tally():
    def kernel(arguments, first, end, scratch):
        a = read(Tally, arguments)
        for unit in range(first, end):
            fetch_add(a.marks + 8 * unit, 1 if fetch_add(a.done, 1) >= a.before else 1000)

    return kernel


@pytest.mark.parametrize("threads", [2, 5, 16])
def test_each_unit_runs_once_and_after_the_stage_before(threads):
    units, costs = rng.choice([0, 1, 2, 3, 17, 100], 300), rng.choice([1000, 10_000, CLAIM_COST], 300)
    done, marks, job = np.zeros(1, np.int64), np.zeros(units.sum(), np.int64), Job(threads)
    for count, cost, before in zip(units, costs, np.cumsum(units) - units, strict=True):
        job.add(compiled(tally), Tally(address_of(done), before, address_of(marks[before:])), count, cost)
    job.finish()
    for _ in range(200):
        done[0] = 0
        job.run()
        assert done[0] == len(marks)
    assert (marks == 200).all()


def test_python_threads_share_a_small_job():
    w, xs = X[:5, :200], [X[row : row + 1, :200] for row in range(60)] * 20
    with ThreadPoolExecutor(6) as threads:
        for x, y in zip(xs, threads.map(tw.linear, xs, [w] * len(xs)), strict=True):
            np.testing.assert_allclose(y, x @ w.T, atol=1e-3)


def test_python_threads_share_the_pool():
    counts = [1, 70, 4] * 60
    expected = {rows: product(rows) for rows in set(counts)}
    with ThreadPoolExecutor(6) as threads:
        for rows, y in zip(counts, threads.map(product, counts), strict=True):
            assert np.array_equal(y, expected[rows])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_computes():
    expected, stop = product(70), threading.Event()

    def keep_busy():
        while not stop.is_set():
            product(70)

    def child():
        sys.exit(0 if np.array_equal(product(70), expected) else 1)

    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(keep_busy)
        children = [multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(3)]
        for process in children:
            process.start()
        for process in children:
            process.join(120)
        stop.set()
        busy.result()
    assert [process.exitcode for process in children] == [0, 0, 0]
    assert np.array_equal(product(70), expected)


def test_a_thread_that_outlives_the_main_one_loads_a_model():
    program = """
import threading
from tritwise.models.synthetic import TINY, random_checkpoint
from tritwise.runtime import Model

def work():
    threading.main_thread().join()
    print(Model(checkpoint, "cpu").logits([1, 2]).shape[0])

Model(checkpoint := random_checkpoint(TINY), "cpu")
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "2\n", done.stderr


def test_workers_sleep_when_idle():
    def seconds_used():
        workers = {thread.native_id for thread in threading.enumerate() if thread.name == "tritwise"}
        return [
            each.user_time + each.system_time for each in psutil.Process().threads() if each.id in workers
        ]

    product(70)
    for _ in range(40):
        before = seconds_used()
        time.sleep(0.5)
        if seconds_used() == before:
            break
    assert len(before) == 2 and seconds_used() == before


def test_pytorch_keeps_its_threads():
    before = torch.get_num_threads()
    for _ in range(5):
        theirs = torch.from_numpy(X) @ torch.from_numpy(W.dequantize()).T
        torch.testing.assert_close(tw.linear(torch.from_numpy(X), W), theirs, atol=1e-3, rtol=0)
    assert torch.get_num_threads() == before


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_leaves_the_pool_usable():
    code = """
import numpy as np, tritwise as tw
w, x = tw.quantize(np.ones((2048, 1024), np.float32)), np.ones((64, 1024), np.float32)
tw.linear(x, w, activations="int8")
for _ in range(5):
    try:
        print(flush=True)
        while True:
            tw.linear(x, w, activations="int8")
    except KeyboardInterrupt:
        assert np.allclose(tw.linear(x, w, activations="int8"), 1024)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        for _ in process.stdout:
            time.sleep(0.05)
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 4),
        ({"cgroup/job/cpu.max": "max 100000"}, 4),
        ({"cgroup/job/cpu.max": "150000 100000"}, 2),
        ({"cgroup/cpu.max": "50000 100000", "cgroup/job/cpu.max": "300000 100000"}, 1),
        (
            {
                "cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        ({"cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1", "cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_default_threads_are_usable_physical_cores(files, cores, tmp_path, monkeypatch):
    siblings = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    for name, text in (siblings | files | {"own": "3:cpu,cpuacct:/\n0::/job"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name, path in (
        ("TOPOLOGY", tmp_path),
        ("CGROUPS", tmp_path / "cgroup"),
        ("MEMBERSHIP", tmp_path / "own"),
    ):
        monkeypatch.setattr(machine, name, path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9}, raising=False)
    tw.set_threads(None)
    assert tw.get_threads() == cores
