"""Kernels that take dense rows one at a time."""

from typing import NamedTuple

from numba import float32, int32, uint8

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.matrix import LINE
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES, turn
from tritwise.backends.cpu.simd.floats import ROUNDER, read_row
from tritwise.backends.cpu.simd.language import get, inline, prefetch, put, read
from tritwise.backends.cpu.simd.tile import PANEL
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
    rows: int
    padded: int  # columns, in whole lines of codes
    panels: int  # as `panels.py` has them, with a float32 scale for each row and 128 for zero
    panel_bytes: int
    norms: int  # float32 [rows, 2]: the L2 norms of the rounding error and of the row


@inline
def _round_row(a: Rounding, row: int, values: int, codes: int) -> float:
    """Gives the scale. `values` is scratch."""
    read_row(values, a.padded, a.source + row * a.row_stride, a.kind, a.stride, a.columns)
    tops = errors = squares = zeros(float32, 1, 1, LINE)
    for i in range(0, a.padded, LINE):
        w = load(float32, values + 4 * i, LINE)
        tops, squares = maximum(tops, maximum(w, 0.0 - w)), fma(w, w, squares)
    scale = float32(max(max_of(tops), 1e-30) / 127)
    for i in range(0, a.padded, LINE):
        prefetch(a.source + (row + 1) * a.row_stride + i * a.stride)
        prefetch(a.source + (row + 1) * a.row_stride + i * a.stride + LINE)
        w = load(float32, values + 4 * i, LINE)
        rounded = fma(w, float32(1) / scale, ROUNDER)
        error = w - (rounded - ROUNDER) * scale
        errors = fma(error, error, errors)
        store(codes + i, convert(view(rounded, int32) + 128, uint8))
    put(float32, a.norms + 8 * row, sum_of(errors) ** 0.5)
    put(float32, a.norms + 8 * row + 4, sum_of(squares) ** 0.5)
    return scale


def round_rows() -> Kernel:
    """8-bit codes with a scale for each row. A unit is a panel; scratch is a square, its codes and a row."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Rounding, arguments)
        square, scratch = scratch, scratch + SQUARE_BYTES
        for panel in range(first, end):
            record = a.panels + panel * a.panel_bytes
            for i in range(PANEL):  # the last row fills the padding
                row, codes = min(panel * PANEL + i, a.rows - 1), scratch + i * a.padded
                put(float32, record + 4 * i, _round_row(a, row, scratch + PANEL * a.padded, codes))
            for at in range(LINE, a.panel_bytes, SQUARE_BYTES):  # a record may end in mid-square
                turn(scratch + (at - LINE) // PANEL, a.padded, square, LINE, PANEL, PANEL)
                for line in range(0, min(SQUARE_BYTES, a.panel_bytes - at), LINE):
                    store(record + at + line, load(uint8, square + line, LINE))

    return kernel
