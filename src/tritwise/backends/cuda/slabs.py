"""Numbered items of one size that grow in number: the pages of the cache, and recurrent states.

Kernels find an item by its distance from one fixed address, so growing adds a slab: nothing is copied, and
recorded graphs stay valid.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from tritwise.backends.cuda.gpu import Gpu

UNIT = tl.constexpr(16)  # bytes in a unit of distance, which tells the compiler how items are aligned


class Slabs:
    def __init__(self, gpu: Gpu, item_bytes: int, dtype: torch.dtype, name: str) -> None:
        assert item_bytes % UNIT.value == 0
        self.gpu, self.item_bytes, self.name = gpu, item_bytes, name
        self.origin = gpu.empty(1, dtype=dtype)
        self.distances = np.empty(0, np.int64)  # of each item
        self._slabs: list[torch.Tensor] = []

    def grow(self, count: int) -> None:
        """To `count` items in all. The new ones hold anything."""
        more = count - len(self.distances)
        with self.gpu.room_for(f"{count:,} {self.name} of {self.item_bytes:,} bytes"):
            slab = self.gpu.empty(more, self.item_bytes, dtype=torch.uint8)
        starts = slab.data_ptr() - self.origin.data_ptr() + np.arange(more) * self.item_bytes
        self.distances = np.concatenate([self.distances, starts // UNIT.value])
        self._slabs.append(slab)


@triton.jit
def locate(origin: tl.tensor, distance: tl.tensor) -> tl.tensor:
    return origin + distance * (8 * UNIT // origin.dtype.element_ty.primitive_bitwidth)
