"""Ray Data and Ray Serve, on a cluster of this machine with two workers.

Left to itself, Ray contacts other hosts and listens on every interface. What keeps it on loopback here
rests on its internals, so the cluster starts only with a release for which that has been checked.
"""

import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openai
import psutil
import pytest

# Ray reads these when it is imported, and its processes inherit them.
os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # take loopback, and do not look for a route to the internet
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or it would be written to a home that the workers lack
    "RAY_USE_TLS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}

pytest.importorskip("ray")

import ray
from ray import serve

import tritwise as tw
from benchmarks.model_files import model_file
from tests.runtime.published import smollm_folder
from tests.server.servers import HI, Client, until
from tests.support.docs import ROOT, run_examples
from tritwise.ray import Generate, build_app
from tritwise.server.settings import is_loopback

CHECKED_RAY = "2.61."
LOADING = {"device": "cpu", "activations": "float"}  # with int8, a batch could break a near tie otherwise
OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return str(model_file(tmp_path_factory.mktemp("ray"), "tiny", "q1_0"))


@pytest.fixture(scope="module")
def model(file):
    return tw.load(file, **LOADING)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    def listen_on_loopback():
        """Each replica of Serve opens a gRPC port on every interface, and no setting changes that."""
        from grpc.aio._server import Server

        add = Server.add_insecure_port
        Server.add_insecure_port = lambda self, address: add(self, address.replace("[::]", "127.0.0.1"))

    if not ray.__version__.startswith(CHECKED_RAY):
        pytest.skip(f"Ray {ray.__version__} has not been checked to stay on loopback")
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this file"
    # Even with usage reports off, Ray probes the clouds' metadata addresses unless this file exists.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    homes = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}
    with pytest.MonkeyPatch.context() as patch:
        for name in "HOME", "USERPROFILE":
            patch.setenv(name, str(home))
        ray.init(
            "local",
            num_cpus=3,
            num_gpus=0,
            resources={"TPU": 0},  # or it would ask a metadata server about any that it finds
            include_dashboard=False,
            object_store_memory=200 << 20,
            runtime_env={
                "env_vars": homes,  # the workers keep their compiled kernels
                "worker_process_setup_hook": listen_on_loopback,
            },
        )
    yield
    ray.shutdown()


def addresses_in_use():
    """Those that the cluster's processes listen on or talk to."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    return found


def test_a_bad_row_is_kept_with_its_reason(file, model):
    batch = {"id": np.arange(5), "prompt": np.array(["a b", "", None, "a " * 3000, np.array([5, 6])], object)}
    rows = Generate(file, **LOADING, **OPTIONS)(batch)
    assert rows["id"].tolist() == [0, 1, 2, 3, 4]
    assert rows["finish_reason"].tolist() == ["length", "error", "error", "error", "length"]
    assert rows["reply"][[0, 4]].tolist() == model.generate(["a b", [5, 6]], **OPTIONS)
    assert rows["completion_tokens"].tolist() == [6, 0, 0, 0, 6] and "context" in rows["error"][3]


def test_a_row_may_be_a_conversation():
    generate = Generate(smollm_folder(), "text", chat=True, device="cpu", max_tokens=3, temperature=0)
    rows = generate({"text": ["Hi", np.array(HI)]})
    assert rows["reply"].tolist() == [generate.model.chat(HI, 3, temperature=0)] * 2


def test_a_mistake_in_the_job_is_an_error(file):
    with pytest.raises(tw.ArgumentError, match="temprature"):
        Generate(file, temprature=1)
    for batch, words in ({"text": ["a"]}, "no column 'prompt'"), ({"prompt": [], "reply": []}, "overwrite"):
        with pytest.raises(tw.ArgumentError, match=words):
            Generate(file, **LOADING)(batch)
    for args, words in ({}, "needs a model"), ({"slot": 1}, "'slot'"), ({"slots": "x"}, "whole number"):
        with pytest.raises(tw.ArgumentError, match=words):
            build_app(args and args | {"model": file})


def test_killing_a_worker_loses_and_repeats_no_row(cluster, file, model, tmp_path):
    class Watched(Generate):
        """The first worker that comes to a second batch says so in the middle of it, and waits there."""

        batches = 0

        def __call__(self, batch):
            self.batches += 1
            return super().__call__(batch) | {"worker": np.full(len(batch["id"]), os.getpid())}

        def _start(self, value):
            if self.batches == 2:
                try:
                    (tmp_path / "claimed").mkdir()
                except FileExistsError:
                    return super()._start(value)
                (tmp_path / f"victim-{os.getpid()}").touch()
                time.sleep(300)
            return super()._start(value)

    prompts = [f"row {number}" for number in range(96)]
    rows = ray.data.from_items(
        [{"id": i, "prompt": text} for i, text in enumerate(prompts)], override_num_blocks=6
    )
    job = rows.map_batches(
        Watched,
        fn_constructor_kwargs={"model": file, **LOADING, **OPTIONS},
        compute=ray.data.ActorPoolStrategy(size=2),
        batch_size=8,
    )
    # First, and in the workers' batches, so that they find the kernels compiled.
    expected = [reply for at in range(0, 96, 8) for reply in model.generate(prompts[at : at + 8], **OPTIONS)]
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(job.take_all)
        until(lambda: results.done() or any(tmp_path.glob("victim-*")))
        assert not results.done(), results.result()
        victim = int(next(tmp_path.glob("victim-*")).name.removeprefix("victim-"))
        psutil.Process(victim).kill()
        results = sorted(results.result(), key=lambda row: row["id"])
    assert [row["id"] for row in results] == list(range(96))
    assert [row["reply"] for row in results] == expected
    assert {row["worker"] for row in results} - {victim}


def test_the_manuals_example(cluster, file, capsys):
    changes = {'"bonsai-1.7b"': f'{file!r}, "device": "cpu", "activations": "float"', "size=2": "size=1"}
    assert run_examples(ROOT / "docs" / "serving.md", changes, only="import ray") == 1
    assert capsys.readouterr().out.count("'error': ''") == 8


def test_serve_speaks_openai_from_two_replicas(cluster, file, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build_app({"model": file, **LOADING, "replicas": "2", "name": "tiny"}))
        (deployment,) = serve.status().applications["default"].deployments.values()
        assert deployment.replica_states == {"RUNNING": 2}
        client, ask = Client(f"http://127.0.0.1:{port}"), {"max_tokens": 6, "temperature": 0}
        for prompt in "abcd":
            expected = model.generate(prompt, **ask)
            assert client.complete(prompt, **ask).choices[0].text == expected
            assert (
                "".join(each.choices[0].text for each in client.complete(prompt, **ask, stream=True))
                == expected
            )
        with pytest.raises(openai.BadRequestError, match="frequency_penalty"):
            client.complete(frequency_penalty=1)
        assert client.raw("/v1/models", Host="page.example")[0] == 403
        assert (addresses := addresses_in_use()) and all(map(is_loopback, addresses)), addresses
    finally:
        serve.shutdown()
