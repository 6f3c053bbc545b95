"""Transposition, for kernels that want lanes along the other axis than the one that lies in memory."""

from numba import float32

from tritwise.backends.cpu.simd.floats import F32, WIDTH, load_floats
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

    `target` is an address and the bytes of a row there; it has at least WIDTH rows. `square` is scratch.
    """
    for row in range(0, shape[0], WIDTH):
        for unaligned in range(0, shape[1], WIDTH):
            column = max(0, min(unaligned, shape[1] - WIDTH))  # the last square overlaps the one before
            at, apart = source + row * strides[0] + column * strides[1], strides[0]
            if kind != F32 or strides[1] != 4 or shape[1] < WIDTH or row + WIDTH > shape[0]:
                for i in range(WIDTH):
                    count = shape[1] - column if row + i < shape[0] else 0
                    store(square + 4 * WIDTH * i, load_floats(at + i * apart, kind, strides[1], count))
                at, apart = square, 4 * WIDTH
            turn(at, apart, target[0] + column * target[1] + 4 * row, target[1], WIDTH, WIDTH)
