"""One card: what the kernels need to know of it, its memory, and how a kernel is launched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from ml_dtypes import bfloat16
from triton.runtime import driver

from tritwise.errors import DeviceError

MAX_REMEMBERED = 4096
_compiled: dict[tuple, Any] = {}


class Launch(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    arguments: tuple

    def start(self, stream: int, arguments: Sequence) -> None:
        """On the current device. Triton's own dispatch takes several times as long as this."""
        kernel = self.compiled
        kernel.run(*self.grid, stream, kernel.function, kernel.packed_metadata, None, None, None, *arguments)


@dataclass(frozen=True, eq=False)
class Gpu:
    device: torch.device
    processors: int
    generation: int  # the major number of the compute capability
    shared_bytes: int  # the most shared memory that a program can have

    @classmethod
    def open(cls, index: int) -> "Gpu":
        card: Any = torch.cuda.get_device_properties(index)
        device = torch.device("cuda", index)
        return cls(device, card.multi_processor_count, card.major, card.shared_memory_per_block_optin)

    @cached_property
    def hopper(self) -> bool:
        """Hopper or later, which have dependent launch."""
        return self.generation >= 9

    @property
    def options(self) -> dict[str, bool]:
        """For every kernel. From 3.9 on, Triton warns unless it is told whether to fuse multiply-adds."""
        return {"launch_pdl": self.hopper, "enable_fp_fusion": True}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Launch:
        """Start a kernel on the current stream.

        On Hopper it may start while the kernel before it still runs. So every kernel takes `HOPPER`, and
        calls `ptx.wait` before it writes anything, or reads anything that an earlier kernel may write.
        """
        index = self.device.index
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return self.launch(kernel, grid, *arguments, **options)
        key = kernel.fn, index, _signature(arguments), *options.values()
        if compiled := _compiled.get(key):
            launch = Launch(compiled, (*grid, 1, 1)[:3], (*arguments, self.hopper))
            launch.start(self.stream(), launch.arguments)
            return launch
        if len(_compiled) >= MAX_REMEMBERED:
            _compiled.clear()
        _compiled[key] = kernel[grid](*arguments, self.hopper, **self.options | options)
        return Launch(_compiled[key], (*grid, 1, 1)[:3], (*arguments, self.hopper))

    def stream(self) -> int:
        """The handle of the current stream."""
        return driver.active.get_current_stream(self.device.index)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        array = np.require(array, requirements=["C", "A", "W"])  # all that PyTorch takes without complaint
        if array.dtype == bfloat16:
            return self.upload(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).to(self.device, copy=True)

    def download(self, tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype is torch.bfloat16:
            return self.download(tensor.view(torch.int16)).view(bfloat16)
        return tensor.numpy(force=True)

    @contextmanager
    def room_for(self, what: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise DeviceError(
                f"{self.device} has too little free memory for {what}. Free some, or use another device."
            ) from None


def _signature(values: tuple) -> tuple:
    """At least all that Triton specialises a kernel on."""
    return tuple(
        [
            value
            if (kind := type(value)) in _PLAIN
            else _signature(value)
            if issubclass(kind, tuple)
            else (value.dtype, value.data_ptr() % 16)
            for value in values
        ]
    )


class _Constants:
    def __init__(self, record: Any) -> None:
        vars(self).update({name: tl.constexpr(value) for name, value in vars(record).items()})
        self._text = repr(record)

    def __repr__(self) -> str:
        return self._text  # Triton's caches are keyed on it


_PLAIN = frozenset({int, bool, float, str, type(None), _Constants})


@cache
def constants(record: Any) -> _Constants:
    """A frozen dataclass as one `tl.constexpr` argument, whose fields are compile-time values too."""
    return _Constants(record)


def ceil_div(a: int, b: int) -> int:
    """Triton's own costs a microsecond a call on the host."""
    return -(-a // b)


def power_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def power_below(n: int) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << max(n, 1).bit_length() - 1
