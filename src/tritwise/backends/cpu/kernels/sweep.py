"""Reads memory and does nothing with it: the ceiling that benchmarks hold the other kernels against."""

from typing import NamedTuple

from numba import int32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.language import prefetch, read
from tritwise.backends.cpu.simd.vector import load_across, store, zeros

UNIT_BYTES = 4096  # of each stream
IN_FLIGHT = 12288  # bytes that a thread has asked for ahead of its reads


class Sweep(NamedTuple):
    start: int
    stream_bytes: int


def sweep(streams: int) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Sweep, arguments)
        seen = zeros(int32, 1, streams, 16)
        for at in range(a.start + first * UNIT_BYTES, a.start + end * UNIT_BYTES, 64):
            for stream in range(streams):
                prefetch(at + stream * a.stream_bytes + IN_FLIGHT // streams)
            seen |= load_across(int32, at, 16, streams, a.stream_bytes)
        store(scratch, seen)

    return kernel
