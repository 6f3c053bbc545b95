"""Without a usable GPU, the back end says why, and costs nothing."""

import subprocess
import sys

import pytest

from tritwise.backends import cuda
from tritwise.errors import DeviceError


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(cuda.ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(cuda, "find_spec", lambda name: True)


def test_no_driver_means_no_toolchain_is_imported():
    program = """
import ctypes, sys
from tritwise.backends import cuda
def missing(name): raise OSError(name)
ctypes.CDLL = missing
assert cuda.hardware() == []
assert not {"torch", "triton"} & set(sys.modules)
cuda.connect("")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DeviceError: Cannot use CUDA: no NVIDIA driver" in done.stderr


@pytest.mark.parametrize("which", ["x", "-1", "1.0", "²"])
def test_a_gpu_is_named_by_its_number(which):
    with pytest.raises(DeviceError, match="numbered"):
        cuda.connect(which)


def test_missing_packages_name_the_extra(driver, monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda name: None)
    with pytest.raises(DeviceError, match=r"tritwise\[cuda\]"):
        cuda.connect("")


@pytest.mark.skipif(sys.platform == "win32", reason="Triton brings its own compiler there")
@pytest.mark.parametrize("named", [None, "no-such-cc"])
def test_a_missing_compiler_is_named(driver, monkeypatch, tmp_path, named):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if named:
        monkeypatch.setenv("CC", named)
    assert cuda.hardware() == []
    with pytest.raises(DeviceError, match=f"C compiler, and {named or 'gcc or clang'} was not found"):
        cuda.connect("")
