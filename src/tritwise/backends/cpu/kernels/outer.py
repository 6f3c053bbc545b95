"""out[M, N] = x[M, K] @ w[N, K].T as outer products, for float weights with any strides.

Lanes are outputs, so there is no horizontal sum. That suits weights that lie along N, and many tokens;
`dense.py` has the rest.

Order   Each sum adds the terms of a chunk in order, and then the chunks, whatever the tile. A term is a
        column, or in a paired tile two.
Tiling  A unit is a band of outputs. Each chunk of each tile of weights is copied to float32
        [term][output], and stays in the L1 cache while every token passes over it. For few tokens,
        weights that lie along N are read in place instead.
"""

from dataclasses import dataclass

from numba import float32, uint16, uint32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.kernels.dense import DenseProduct, unit_of
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES, read_turned
from tritwise.backends.cpu.simd.floats import (
    BF16,
    F32,
    WIDTH,
    fma_pairs,
    load_floats,
    narrow_normal,
    size_of,
    store_floats,
    widen,
)
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import Static, helper, inline, prefetch, read
from tritwise.backends.cpu.simd.vector import (
    Vec,
    fma,
    load,
    load_across,
    load_down,
    load_rows,
    store,
    store_rows,
    view,
    zeros,
)

MAX_CHUNK = 96  # terms
MAX_OUTPUTS = 64  # in a tile
WEIGHTS = SQUARE_BYTES  # offsets in scratch
SUMS = WEIGHTS + 4 * MAX_CHUNK * MAX_OUTPUTS


@dataclass(frozen=True)
class OuterTile(Static):
    kind: int
    tokens: int
    vectors: int
    paired: bool  # whether x and w are bfloat16, and w is contiguous along one axis
    in_place: bool

    @property
    def outputs(self) -> int:
        return LANES * self.vectors

    @property
    def term(self) -> int:
        return 2 if self.paired else 1

    @property
    def ahead(self) -> int:
        """How many tiles ahead the weights are prefetched; tuned on Zen 5."""
        return 3 if self.in_place else 1


@inline
def _column(tile: OuterTile, at: int) -> Vec:
    """A tile's weights for one column, where they are contiguous."""
    if tile.kind == F32:
        return load_across(float32, at, LANES, tile.vectors, 4 * LANES)
    return widen(load_across(uint16, at, LANES, tile.vectors, 2 * LANES), tile.kind)


@inline
def _paired(first: Vec, second: Vec) -> Vec:
    return view(view(first, uint32) >> 16 | view(second, uint32), float32)


@inline
def _copy(tile: OuterTile, a: DenseProduct, w: int, outputs: int, columns: int, scratch: int) -> None:
    target, row_bytes, done = scratch + WEIGHTS, 4 * tile.outputs, 0
    if abs(a.w_stride) < abs(a.w_row_stride):
        done = columns // tile.term
        for at in range(0, row_bytes * done if outputs < tile.outputs else 0, 4 * WIDTH):
            store(target + at, zeros(float32, 1, 1, WIDTH))
        kind, strides = F32 if tile.paired else a.w_kind, (a.w_row_stride, tile.term * a.w_stride)
        read_turned((target, row_bytes), w, kind, strides, (outputs, done), scratch)
    elif outputs == tile.outputs and a.w_row_stride == size_of(tile.kind):
        done = columns // tile.term
        for term in range(done):
            at = w + term * tile.term * a.w_stride
            whole = _column(tile, at)
            store(
                target + term * row_bytes,
                _paired(whole, _column(tile, at + a.w_stride)) if tile.paired else whole,
            )
    for column in range(done * tile.term, columns, tile.term):
        for output in range(0, tile.outputs, WIDTH):
            at, count = w + column * a.w_stride + output * a.w_row_stride, outputs - output
            some = load_floats(at, tile.kind, a.w_row_stride, count)
            if tile.paired:
                count *= column + 1 < columns
                some = _paired(some, load_floats(at + a.w_stride, tile.kind, a.w_row_stride, count))
            store(target + column // tile.term * row_bytes + 4 * output, some)


@inline
def _prefetch(tile: OuterTile, a: DenseProduct, w: int, first: int, step: int) -> None:
    """Of the chunk at `w`, every `step`-th run of neighbours in memory."""
    runs, apart, nbytes = min(a.chunk * tile.term, a.columns), a.w_stride, tile.outputs * size_of(tile.kind)
    if abs(a.w_stride) < abs(a.w_row_stride):
        runs, apart, nbytes = tile.outputs, a.w_row_stride, runs * size_of(tile.kind)
    while first < runs:
        for line in range(0, nbytes, 64):
            prefetch(w + first * apart + line)
        first += step


@inline
def _add_chunk(
    tile: OuterTile, a: DenseProduct, x: int, w: int, copied: bool, terms: int, sums: int, fresh: bool
) -> None:
    part, apart = zeros(float32, tile.tokens, tile.vectors, LANES), 4 * tile.outputs if copied else a.w_stride
    for term in range(terms):
        if copied:
            weights = load_across(float32, w + term * apart, LANES, tile.vectors, 4 * LANES)
        else:
            weights = _column(tile, w + term * apart)
        values = load_down(float32, x + 4 * term, 1, tile.tokens, 4 * a.padded)
        part = fma_pairs(values, weights, part) if tile.paired else fma(values, weights, part)
    if not fresh:
        part += load_rows(float32, sums, LANES, tile.tokens, tile.vectors, 4 * tile.outputs)
    store_rows(sums, part, 4 * tile.outputs)


@helper
def _write(tile: OuterTile, arguments: int, sums: int, row: int, tokens: int, start: int, count: int) -> None:
    a, width = read(DenseProduct, arguments), tile.outputs
    if count == width and not (a.bias or a.gate or a.accumulate):  # on short rows the checks would show
        out, paired = epilogue.place(a, row, start), tile.paired and a.out_stride == 2
        for at in range(sums, sums + 4 * tokens * width, 4 * width):
            for i in range(0, width, WIDTH):
                y = load(float32, at + 4 * i, WIDTH)
                if paired:
                    prefetch(out + 2 * (width + i))
                    store(out + 2 * i, narrow_normal(y, BF16))
                else:
                    prefetch(out + (width + i) * a.out_stride)
                    store_floats(out + i * a.out_stride, a.out_kind, a.out_stride, WIDTH, y)
            out += a.out_row_stride
        return
    for token in range(tokens):
        for i in range(0, count, WIDTH):
            at = sums + 4 * (token * width + i)
            prefetch(epilogue.place(a, row + token, start + i + width))
            epilogue.finish(a, load(float32, at, WIDTH), row + token, start + i, count - i, at)


def outer_product(tile: OuterTile) -> Kernel:
    """Sums lie in scratch as [tile of outputs][token][output]."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(DenseProduct, arguments)
        chunk = a.chunk * tile.term
        for unit in range(first, end):
            w, start, count, top, bottom = unit_of(a, unit)
            turns, tiles = (
                (bottom - top + tile.tokens - 1) // tile.tokens,
                (count + tile.outputs - 1) // tile.outputs,
            )
            ahead_chunks, ahead_tiles = divmod(tile.ahead, tiles)
            for column in range(0, a.columns, chunk):
                columns = min(chunk, a.columns - column)
                terms, last = (columns + tile.term - 1) // tile.term, column + chunk >= a.columns
                for i in range(0, count, tile.outputs):
                    outputs, source = (
                        min(tile.outputs, count - i),
                        w + i * a.w_row_stride + column * a.w_stride,
                    )
                    next_i, next_column = i + ahead_tiles * tile.outputs, column + ahead_chunks * chunk
                    if next_i >= count:
                        next_i, next_column = next_i - tiles * tile.outputs, next_column + chunk
                    if next_column >= a.columns:
                        next_i, next_column = next_i + a.band, 0
                    coming = w + next_i * a.w_row_stride + next_column * a.w_stride
                    in_place = tile.in_place and outputs == tile.outputs
                    if not in_place:
                        _copy(tile, a, source, outputs, columns, scratch)
                    for turn in range(turns):
                        row = top + turn * tile.tokens
                        x = a.x + 4 * (row * a.padded + column // tile.term)
                        sums = (
                            scratch
                            + SUMS
                            + 4
                            * tile.tokens
                            * (0 if last and not column else i * turns + turn * tile.outputs)
                        )
                        _prefetch(tile, a, coming, turn, turns)
                        for line in range(0, 4 * terms if turn + 1 < turns else 0, 64):
                            for token in range(tile.tokens, 2 * tile.tokens):
                                prefetch(x + 4 * token * a.padded + line)
                        if in_place:
                            _add_chunk(tile, a, x, source, False, terms, sums, column == 0)
                        else:
                            _add_chunk(tile, a, x, scratch + WEIGHTS, True, terms, sums, column == 0)
                        if last:
                            _write(
                                tile,
                                arguments,
                                sums,
                                row,
                                min(tile.tokens, bottom - row),
                                start + i,
                                outputs,
                            )

    return kernel
