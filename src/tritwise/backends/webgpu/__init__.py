"""WGSL kernels on wgpu, which reaches Vulkan, Metal and Direct3D 12.

"webgpu" is the best adapter and "webgpu:N" is number N of `adapters()`. A name that ends in ":portable"
holds its adapter to WebGPU's default limits, with no optional feature.
"""

from functools import cache
from typing import Any

from tritwise.backends.base import Backend
from tritwise.errors import DeviceError

PORTABLE = "portable"


def connect(which: str) -> Backend:
    *numbers, last = which.split(":")
    portable = last == PORTABLE
    number = (":".join(numbers) if portable else which) or "0"
    found = _discover()
    if not found:
        raise DeviceError(
            "WebGPU found no adapter. Install your GPU's Vulkan, Metal or Direct3D 12 driver "
            "(on Debian and Ubuntu, mesa-vulkan-drivers serves AMD and Intel), or use device='cpu'."
        )
    if number not in map(str, range(len(found))):
        choices = "; ".join(f"{name} is {description}" for name, description in adapters())
        raise DeviceError(f"There is no device 'webgpu:{which}'. {choices}.")
    return _backend(int(number), portable)


def hardware() -> list[str]:
    return [name for name, adapter in _named().items() if not adapter.software]


def adapters() -> list[tuple[str, str]]:
    """The device name and description of every adapter, software ones too, best first."""
    return [(name, str(adapter)) for name, adapter in _named().items()]


def _named() -> dict[str, Any]:
    try:
        return {_name(index): adapter for index, adapter in enumerate(_discover())}
    except DeviceError:
        return {}


def _name(index: int) -> str:
    return f"webgpu:{index}" if index else "webgpu"


def _discover() -> list[Any]:
    try:
        from tritwise.backends.webgpu.adapter import discover
    except (ImportError, OSError) as error:
        raise DeviceError(f"WebGPU needs wgpu ({error}). Run: pip install 'tritwise[webgpu]'") from error
    return discover()


@cache
def _backend(index: int, portable: bool) -> Backend:
    from tritwise.backends.webgpu.backend import WebGpuBackend
    from tritwise.backends.webgpu.gpu import DEFAULT_LIMITS, Gpu

    if portable:
        gpu = Gpu(_discover()[index], limits=DEFAULT_LIMITS, subgroups=False)
        return WebGpuBackend(f"{_name(index)}:{PORTABLE}", gpu)
    return WebGpuBackend(_name(index), Gpu(_discover()[index]))
