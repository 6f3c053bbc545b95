from dataclasses import replace

import pytest

from tests.support.devices import backend_or_skip
from tritwise import backends


@pytest.fixture(scope="session", autouse=True)
def adapter():
    """The best adapter."""
    return backend_or_skip("webgpu").gpu.adapter


@pytest.fixture
def open_device(adapter, monkeypatch):
    """Opens a device of its own, and returns a name for it. With `card`, it takes a real GPU's tiles."""
    from tritwise.backends.webgpu.backend import WebGpuBackend
    from tritwise.backends.webgpu.gpu import Gpu

    def open_device(limits=None, subgroups=True, card=False):
        gpu = Gpu(replace(adapter, kind="DiscreteGPU") if card else adapter, limits, subgroups)
        monkeypatch.setitem(backends._backends, "webgpu:own", WebGpuBackend("webgpu:own", gpu))
        return "webgpu:own"

    return open_device
