"""The signed Hadamard rotation of a row in place, by the fast Walsh-Hadamard transform.

Order   The butterflies that span less than a RUN are shuffles in registers; the others are passes over
        the row. The signs come multiplied by 1 / sqrt(block).
"""

from typing import NamedTuple

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.language import helper, inline, read
from tritwise.backends.cpu.simd.vector import Vec, fma, lane_numbers, load, partners, store, where_less, zeros

RUN = 32  # the smallest block


@inline
def _directions(distance: int) -> Vec:
    """1 in the first lane of each pair, and -1 in the second."""
    ones = zeros(float32, 1, 1, RUN) + 1.0
    return where_less(lane_numbers(RUN) & distance, 1, ones, 0.0 - ones)


@inline
def _butterflies(x: Vec) -> Vec:
    x = fma(x, _directions(1), partners(x, 1))
    x = fma(x, _directions(2), partners(x, 2))
    x = fma(x, _directions(4), partners(x, 4))
    x = fma(x, _directions(8), partners(x, 8))
    return fma(x, _directions(16), partners(x, 16))


@inline
def _wide_butterflies(at: int, columns: int, block: int) -> None:
    apart = 4 * RUN
    while apart < 4 * block:
        for i in range(0, 2 * columns, 4 * RUN):
            first = at + i + (i & -apart)
            low, high = load(float32, first, RUN), load(float32, first + apart, RUN)
            store(first, low + high)
            store(first + apart, low - high)
        apart *= 2


@helper
def rotate(at: int, columns: int, signs: int, block: int) -> None:
    for i in range(0, 4 * columns, 4 * RUN):
        store(at + i, _butterflies(load(float32, at + i, RUN) * load(float32, signs + i, RUN)))
    _wide_butterflies(at, columns, block)


class Rotated(NamedTuple):
    x: int
    row_stride: int
    columns: int
    signs: int
    block: int


def rotate_back() -> Kernel:
    """A unit is a row."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Rotated, arguments)
        for at in range(a.x + first * a.row_stride, a.x + end * a.row_stride, a.row_stride):
            _wide_butterflies(at, a.columns, a.block)
            for i in range(0, 4 * a.columns, 4 * RUN):
                store(at + i, _butterflies(load(float32, at + i, RUN)) * load(float32, a.signs + i, RUN))

    return kernel
