"""Runs jobs on another library's OpenMP threads.

Those spin for milliseconds after their own work. Between PyTorch's ops our workers would have to share the
cores with them, which costs transformers' `generate` a quarter of its speed (Zen 5, two cores).
"""

import ctypes
from functools import partial
from typing import Any

from numba import int64

from tritwise.backends.cpu.compiler import Kernel, compiled
from tritwise.backends.cpu.pool import END, RUNNING, THREADS, Pool, serve
from tritwise.backends.cpu.simd.language import get
from tritwise.backends.cpu.simd.threads import call, fetch_add

ARRIVED, SERVE, FIRST = 384, 392, 400  # more byte offsets in the pool's state


def join_team() -> Kernel:
    def kernel(state: int, _: int, __: int, ___: int) -> None:
        """OpenMP passes one argument. Threads are numbered as they arrive."""
        first, end = get(int64, state + FIRST), get(int64, state + END)
        call(get(int64, state + SERVE), (state, fetch_add(state + ARRIVED, 1), first, end))

    return kernel


class OpenMpPool(Pool):
    """Hires nobody, and stays in the state of having dismissed everyone: helpers leave when a job ends."""

    def __init__(self, parallel: Any) -> None:
        """`parallel` is the C function `GOMP_parallel`."""
        super().__init__()
        self._dismiss()
        parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
        self._parallel, self._join = parallel, compiled(join_team)
        self._words[SERVE // 8] = compiled(serve)
        self._run_alone, self._woken = self.run, False
        self.run = partial(OpenMpPool._run, self)

    def wake(self) -> None:
        self._woken = True

    def _run(self, first: int, end: int) -> None:
        if not self._woken:
            self._run_alone(first, end)
            return
        words, self._woken = self._words, False
        words[ARRIVED // 8], words[FIRST // 8], words[END // 8], words[RUNNING // 8] = 0, first, end, 1
        self._parallel(self._join, self._state.address, words[THREADS // 8], 0)
