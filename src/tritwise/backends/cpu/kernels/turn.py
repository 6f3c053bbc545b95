"""Transposition, for kernels that want lanes along the other axis than the one that lies in memory."""

from numba import float32

from tritwise.backends.cpu.simd.floats import WIDTH, load_floats
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import helper, inline
from tritwise.backends.cpu.simd.vector import load_down, store, store_rows, transpose

SQUARE_BYTES = 4 * WIDTH * WIDTH
Pair = tuple[int, int]


@inline
def turn(source: int, source_stride: int, target: int, target_stride: int, rows: int, columns: int) -> None:
    """Transpose float32 [rows, columns], both multiples of WIDTH."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            square = load_down(
                float32, source + row * source_stride + 4 * column, LANES, LANES, source_stride
            )
            store_rows(target + column * target_stride + 4 * row, transpose(square), target_stride)


@helper
def read_turned(target: Pair, source: int, kind: int, strides: Pair, shape: Pair, square: int) -> None:
    """Copy [rows, columns] of any float type as float32 [columns, rows], with zeros up to whole vectors.

    `target` is an address and the bytes of a row there. `square` is scratch.
    """
    for row in range(0, shape[0], WIDTH):
        for column in range(0, shape[1], WIDTH):
            for i in range(WIDTH):
                at = source + (row + i) * strides[0] + column * strides[1]
                count = shape[1] - column if row + i < shape[0] else 0
                store(square + 4 * WIDTH * i, load_floats(at, kind, strides[1], count))
            turn(square, 4 * WIDTH, target[0] + column * target[1] + 4 * row, target[1], WIDTH, WIDTH)
