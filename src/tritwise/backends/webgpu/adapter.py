"""The GPUs and software renderers that wgpu can reach."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

KINDS = {  # best first
    "DiscreteGPU": "discrete GPU",
    "IntegratedGPU": "integrated GPU",
    "Unknown": "virtual GPU",
    "CPU": "software",
}
APIS = ("Metal", "Vulkan", "D3D12")  # best first; OpenGL does not meet WebGPU's requirements


@dataclass(frozen=True)
class Adapter:
    handle: wgpu.GPUAdapter
    name: str
    kind: str
    api: str

    @property
    def software(self) -> bool:
        return self.kind == "CPU"

    @property
    def shares_host_memory(self) -> bool:
        return self.kind in ("IntegratedGPU", "CPU")

    @property
    def guards_buffers(self) -> bool:
        """Whether the driver keeps shaders inside their buffers, as Vulkan's robust access does.

        Then wgpu's own checks would only clamp indices of workgroup memory, which no input can stretch.
        """
        return self.api == "Vulkan" and self.kind == "DiscreteGPU"

    def __str__(self) -> str:
        return f"{self.name} ({KINDS[self.kind]}, {self.api})"


@cache
def discover() -> list[Adapter]:
    """Every usable adapter, best first."""
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa's layer for ordering adapters would print errors
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with suppress(RuntimeError):  # the application has set wgpu up already
        set_instance_extras(backends=["Primary"])
    found = []
    for handle in wgpu.gpu.enumerate_adapters_sync():
        info = handle.info
        kind = info["adapter_type"] if info["adapter_type"] in KINDS else "Unknown"
        if info["backend_type"] in APIS:
            found.append(Adapter(handle, info["device"], kind, info["backend_type"]))
    return sorted(found, key=lambda adapter: (list(KINDS).index(adapter.kind), APIS.index(adapter.api)))
