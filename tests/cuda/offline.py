"""A GPU that compiles what it is asked to launch, for any architecture, and runs nothing."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tritwise.backends.cuda.gpu import Gpu

# processors and shared memory of an A100, an RTX 4090 and an H100
CARDS = {80: (108, 166912), 89: (128, 101376), 90: (132, 232448)}


@dataclass(frozen=True, eq=False)
class CompilingGpu(Gpu):
    capability: int = 90
    compiled: list = field(default_factory=list)

    @classmethod
    def of(cls, capability, device="cpu"):
        processors, shared_bytes = CARDS[capability]
        return cls(torch.device(device), processors, capability // 10, shared_bytes, capability)

    def launch(self, kernel, grid, *arguments, **options):
        previous = driver._active
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: f"sm_{self.capability}",
                get_current_stream=lambda device: 0,
                get_current_target=lambda: GPUTarget("cuda", self.capability, 32),
            )
        )
        try:
            options = self.options | options | {"HOPPER": self.hopper}
            self.compiled.append(kernel.warmup(*arguments, grid=grid, **options))
        finally:
            driver.set_active(previous)

    def synchronize(self):
        pass
