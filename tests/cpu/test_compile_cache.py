import os
import subprocess
import sys

CODE = """
import logging, numpy as np, tritwise as tw
logging.basicConfig(level=logging.INFO)
assert np.allclose(tw.rms_norm(np.full(40, 3, np.float32)), 1)
"""


def start(cache, code=CODE):
    environment = os.environ | {"TRITWISE_CACHE_DIR": str(cache)}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, stderr=subprocess.PIPE, text=True)


def compilations(process):
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    return messages.count("Compiled")


def test_first_runs_share_one_cache_and_damage_is_repaired(tmp_path):
    cache = tmp_path / "a caché"
    assert sum(map(compilations, [start(cache), start(cache)])) >= 3
    assert compilations(start(cache)) == 0
    for file in cache.rglob("*.nbc"):
        data = file.read_bytes()  # one is cut short, and one gets a hole that Numba would not notice
        file.write_bytes(data[:1000] if "pool" in file.name else data[:400] + bytes(400) + data[800:])
    assert compilations(start(cache)) == 3
    assert compilations(start(cache)) == 0


def test_runs_without_any_cache(tmp_path):
    (tmp_path / "file").touch()
    assert compilations(start(tmp_path / "file" / "cache")) == 3


def test_ctrl_c_in_a_callback_of_the_compiler_is_not_lost(tmp_path):
    interrupt = """
import signal, sys
def watch(frame, event, argument):
    if frame.f_code.co_name == "_raw_object_cache_notify":
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)
sys.setprofile(watch)
"""
    process = start(tmp_path, interrupt + CODE)
    assert process.communicate()[1].rstrip().endswith("KeyboardInterrupt") and process.returncode
