import os
from dataclasses import replace

import pytest

from tritwise import backends
from tritwise.errors import DeviceError


@pytest.fixture(scope="session", autouse=True)
def adapter():
    """The best adapter. CI installs a software one, so there it may not be missing."""
    try:
        return backends.get_backend("webgpu").gpu.adapter
    except DeviceError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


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
