"""out[M, N] = x[M, K] @ w[N, K].T as outer products, for float weights with any strides.

Lanes are outputs, so there is no horizontal sum. That suits weights that lie along N, short rows and
many tokens; `dense.py` has the rest.

Order   Each sum adds the columns of a chunk in order, and then the chunks, whatever the tile.
Tiling  A unit is a band of outputs. Each chunk of each tile of weights is copied to float32
        [column][output], and stays in the L1 cache while every token passes over it.
"""

from dataclasses import dataclass

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.kernels.dense import DenseProduct, unit_of
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES, read_turned
from tritwise.backends.cpu.simd.floats import WIDTH, load_floats
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import Static, helper, inline, prefetch, read
from tritwise.backends.cpu.simd.vector import (
    fma,
    load,
    load_across,
    load_down,
    load_rows,
    store,
    store_rows,
    zeros,
)

CHUNK = 96  # columns
MAX_OUTPUTS = 64  # in a tile
WEIGHTS = SQUARE_BYTES  # offsets in scratch
SUMS = WEIGHTS + 4 * CHUNK * MAX_OUTPUTS


@dataclass(frozen=True)
class OuterTile(Static):
    tokens: int
    vectors: int

    @property
    def outputs(self) -> int:
        return LANES * self.vectors


@helper
def _copy(arguments: int, w: int, outputs: int, columns: int, width: int, scratch: int) -> None:
    """The chunk at `w`, to rows of `width` floats. Meanwhile what lies next in memory is fetched."""
    a = read(DenseProduct, arguments)
    if abs(a.w_stride) < abs(a.w_row_stride):
        for output in range(outputs):
            for column in range(CHUNK, 2 * CHUNK, WIDTH):
                prefetch(w + output * a.w_row_stride + column * a.w_stride)
        for at in range(0, 4 * width * columns if outputs < width else 0, 4 * WIDTH):
            store(scratch + WEIGHTS + at, zeros(float32, 1, 1, WIDTH))
        strides = a.w_row_stride, a.w_stride
        read_turned((scratch + WEIGHTS, 4 * width), w, a.w_kind, strides, (outputs, columns), scratch)
        return
    for column in range(columns):
        for output in range(0, width, WIDTH):
            at = w + column * a.w_stride + output * a.w_row_stride
            prefetch(at + width * a.w_row_stride)
            some = load_floats(at, a.w_kind, a.w_row_stride, outputs - output)
            store(scratch + WEIGHTS + 4 * (column * width + output), some)


@inline
def _add_chunk(tile: OuterTile, x: int, x_bytes: int, w: int, columns: int, sums: int, fresh: bool) -> None:
    part = zeros(float32, tile.tokens, tile.vectors, LANES)
    for column in range(columns):
        weights = load_across(float32, w + 4 * tile.outputs * column, LANES, tile.vectors, 4 * LANES)
        part = fma(load_down(float32, x + 4 * column, 1, tile.tokens, x_bytes), weights, part)
    if not fresh:
        part += load_rows(float32, sums, LANES, tile.tokens, tile.vectors, 4 * tile.outputs)
    store_rows(sums, part, 4 * tile.outputs)


def outer_product(tile: OuterTile) -> Kernel:
    """Sums lie in scratch as [tile of outputs][token][output]."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(DenseProduct, arguments)
        for unit in range(first, end):
            w, start, count, top, bottom = unit_of(a, unit)
            height = bottom - top + tile.tokens
            for column in range(0, a.columns, CHUNK):
                columns = min(CHUNK, a.columns - column)
                for i in range(0, count, tile.outputs):
                    chunk = w + i * a.w_row_stride + column * a.w_stride
                    _copy(arguments, chunk, min(tile.outputs, count - i), columns, tile.outputs, scratch)
                    for row in range(top, bottom, tile.tokens):
                        x = a.x + 4 * (row * a.padded + column)
                        sums = scratch + SUMS + 4 * (i * height + (row - top) * tile.outputs)
                        _add_chunk(tile, x, 4 * a.padded, scratch + WEIGHTS, columns, sums, column == 0)
            for row in range(top, bottom):
                for i in range(0, count, WIDTH):
                    inside = i % tile.outputs
                    at = scratch + SUMS + 4 * ((i - inside) * height + (row - top) * tile.outputs + inside)
                    epilogue.finish(a, load(float32, at, WIDTH), row, start + i, count - i, scratch)

    return kernel
