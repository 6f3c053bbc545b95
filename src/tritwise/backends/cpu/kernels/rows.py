"""Kernels that take dense rows one at a time."""

from typing import NamedTuple

from numba import float32, int32, uint8

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.floats import ROUNDER, WIDTH, read_row
from tritwise.backends.cpu.simd.language import get, put, read
from tritwise.backends.cpu.simd.vector import convert, fma, load, max_of, maximum, store, sum_of, view, zeros


class Gather(NamedTuple):
    source: int
    row_stride: int
    stride: int
    kind: int
    columns: int
    indices: int  # int32
    out: int  # float32, with room for whole vectors
    out_stride: int


def gather_rows() -> Kernel:
    """out[i] = source[indices[i]]."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Gather, arguments)
        for i in range(first, end):
            source = a.source + get(int32, a.indices + 4 * i) * a.row_stride
            read_row(a.out + i * a.out_stride, a.columns, source, a.kind, a.stride, a.columns)

    return kernel


class Rounding(NamedTuple):
    source: int
    row_stride: int
    stride: int
    kind: int
    columns: int
    padded: int
    codes: int  # uint8 [rows, padded], with 128 for zero
    facts: int  # float32 [rows, 3]: the scale, and the L2 norms of the rounding error and of the row


def round_rows() -> Kernel:
    """8-bit codes with a scale for each row."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Rounding, arguments)
        for row in range(first, end):
            read_row(scratch, a.padded, a.source + row * a.row_stride, a.kind, a.stride, a.columns)
            tops = errors = squares = zeros(float32, 1, 1, WIDTH)
            for i in range(0, a.padded, WIDTH):
                w = load(float32, scratch + 4 * i, WIDTH)
                tops, squares = maximum(tops, maximum(w, 0.0 - w)), fma(w, w, squares)
            scale = float32(max(max_of(tops), 1e-30) / 127)
            for i in range(0, a.padded, WIDTH):
                w = load(float32, scratch + 4 * i, WIDTH)
                rounded = fma(w, float32(1) / scale, ROUNDER)
                error = w - (rounded - ROUNDER) * scale
                errors = fma(error, error, errors)
                store(a.codes + row * a.padded + i, convert(view(rounded, int32) + 128, uint8))
            put(float32, a.facts + 12 * row, scale)
            put(float32, a.facts + 12 * row + 4, sum_of(errors) ** 0.5)
            put(float32, a.facts + 12 * row + 8, sum_of(squares) ** 0.5)

    return kernel
