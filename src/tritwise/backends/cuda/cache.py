"""The paged float16 cache of keys and values.

A page holds PAGE_TOKENS positions of every layer, each as [key heads, keys and values, position, head_dim].
Kernels find a page by its distance from one fixed address, so the cache grows by adding a slab: nothing is
copied, and recorded graphs stay valid.
"""

import numpy as np
import torch

from tritwise.backends.cuda.gpu import Gpu
from tritwise.step import PAGE_TOKENS

UNIT = 8  # float16 values in a unit of distance; it tells the compiler that pages start on 16 bytes


class PagedCache:
    def __init__(self, gpu: Gpu, bytes_per_token: int) -> None:
        self.gpu, self.page_bytes = gpu, PAGE_TOKENS * bytes_per_token
        self.origin = gpu.empty(UNIT, dtype=torch.float16)
        self.distances = np.empty(0, np.int64)  # of each page
        self._slabs: list[torch.Tensor] = []

    def reserve(self, pages: int) -> None:
        if (more := pages - len(self.distances)) <= 0:
            return
        with self.gpu.room_for(f"a cache of {pages * PAGE_TOKENS:,} tokens"):
            slab = self.gpu.zeros(more, self.page_bytes, dtype=torch.uint8)
        starts = slab.data_ptr() - self.origin.data_ptr() + np.arange(more) * self.page_bytes
        self.distances = np.concatenate([self.distances, starts // (2 * UNIT)])
        self._slabs.append(slab)
