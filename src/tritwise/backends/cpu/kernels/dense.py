"""out[M, N] = x[M, K] @ w[N, K].T, for row-major float weights and activations from `prepare_dense`.

Order   Each sum runs along K in one vector, whose lanes are then added in a fixed order. Tiles differ
        only in how many sums they carry at once, so a row's result does not depend on its company.
Tiling  A unit is a band of weights, which stays in cache while every token passes over it. With few
        tokens a tile's rows lie far apart instead, as independent streams from memory.
"""

from dataclasses import dataclass
from typing import Any

from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.kernels.prepare import PAIR
from tritwise.backends.cpu.simd.floats import BF16, F16, WIDTH, fma_pairs, from_half, size_of
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import (
    Static,
    get,
    helper,
    inline,
    joined_record,
    prefetch,
    put,
    read,
)
from tritwise.backends.cpu.simd.vector import (
    Vec,
    fma,
    load,
    load_across,
    load_down,
    load_first,
    store,
    sums_of,
    view,
    zeros,
)

TAIL = 2 * PAIR  # the columns of a step as float32, counted in 16 bits
BAND = 48  # rows of weights in a unit: whole tiles, and whole vectors of output
TAILS, PARTS, SUMS = 0, 2048, 4096  # offsets in scratch
SCRATCH_BYTES = SUMS + 4 * 4 * BAND


@dataclass(frozen=True)
class DenseTile(Static):
    kind: int
    tokens: int
    rows: int
    paired: bool  # whether x is bfloat16 as well, and two columns share a lane

    @property
    def ahead(self) -> int:
        """How far each row is prefetched; tuned on Zen 5."""
        return max(1536, 6144 // self.rows)


DenseProduct: Any = joined_record(
    "DenseProduct",
    [
        *epilogue.FIELDS,
        *[(name, int) for name in ("w", "w_row_stride", "w_stride", "w_kind", "columns", "x", "padded")],
        ("band", int),  # outputs in a unit
        ("sharing", int),  # rows of x that meet the same weights
        ("height", int),  # of those, in a unit
        ("chunk", int),  # for `outer.py`
        ("w_batch_stride", int),
    ],
)


@inline
def unit_of(a: DenseProduct, unit: int) -> tuple[int, int, int, int, int]:
    """The address of a unit's weights, its first output and their number, and its range of rows."""
    rest, band = divmod(unit, (a.outputs + a.band - 1) // a.band)
    batch, layer = divmod(rest, (a.sharing + a.height - 1) // a.height)
    start, top = band * a.band, batch * a.sharing + layer * a.height
    w = a.w + batch * a.w_batch_stride + start * a.w_row_stride
    return w, start, min(a.band, a.outputs - start), top, min(top + a.height, (batch + 1) * a.sharing)


@inline
def _step(tile: DenseTile, sums: Vec, w: int, apart: int, x: int, x_apart: int) -> Vec:
    if tile.paired:
        pairs = load_across(float32, w, LANES, tile.rows, apart)
        return fma_pairs(load_down(float32, x, LANES, tile.tokens, x_apart), pairs, sums)
    if tile.kind == BF16:  # a word holds two values, and each is the upper half of a float32
        words = load_across(int32, w, LANES, tile.rows, apart)
        sums = fma(load_down(float32, x, LANES, tile.tokens, x_apart), view(words << 16, float32), sums)
        second = view(load_across(int32, w, LANES, tile.rows, apart) & -0x10000, float32)
    elif tile.kind == F16:
        first = from_half(load_across(uint16, w, LANES, tile.rows, apart))
        sums = fma(load_down(float32, x, LANES, tile.tokens, x_apart), first, sums)
        second = from_half(load_across(uint16, w + PAIR, LANES, tile.rows, apart))
    else:
        first = load_across(float32, w, LANES, tile.rows, apart)
        sums = fma(load_down(float32, x, LANES, tile.tokens, x_apart), first, sums)
        second = load_across(float32, w + 4 * LANES, LANES, tile.rows, apart)
    return fma(load_down(float32, x + 4 * LANES, LANES, tile.tokens, x_apart), second, sums)


@helper
def _copy_tails(target: int, w: int, apart: int, rows: int, nbytes: int) -> None:
    """The ragged ends of rows, followed by zeros: nothing past a row may be read."""
    for row in range(rows):
        at = target + row * 4 * PAIR
        store(at, load_first(uint16, w + row * apart, TAIL, nbytes // 2))


@inline
def _tile_sums(
    tile: DenseTile, a: DenseProduct, w: int, apart: int, coming: int, x: int, scratch: int
) -> None:
    """`coming` is the first row of the next tile, which is prefetched as these rows end."""
    size, x_size = size_of(tile.kind), 2 if tile.paired else 4
    whole, x_apart = a.columns // PAIR * PAIR, 4 * a.padded
    if whole < a.columns:
        _copy_tails(scratch + TAILS, w + size * whole, apart, tile.rows, size * (a.columns - whole))
    sums = zeros(float32, tile.tokens, tile.rows, LANES)
    for k in range(0, whole, PAIR):
        wanted = size * k + tile.ahead
        wanted += w if wanted < size * a.columns else coming - size * a.columns
        for row in range(tile.rows):
            for line in range(0, size * PAIR, 64):
                prefetch(wanted + row * apart + line)
        sums = _step(tile, sums, w + size * k, apart, x + x_size * k, x_apart)
    if whole < a.columns:
        sums = _step(tile, sums, scratch + TAILS, 4 * PAIR, x + x_size * whole, x_apart)
    store(scratch + PARTS, sums_of(sums))


@helper
def _write(arguments: int, scratch: int, row: int, tokens: int, start: int, count: int) -> None:
    a = read(DenseProduct, arguments)
    for token in range(tokens):
        for i in range(0, count, WIDTH):
            y = load(float32, scratch + SUMS + 4 * (token * BAND + i), WIDTH)
            epilogue.finish(a, y, row + token, start + i, count - i, scratch + TAILS)


def dense_product(tile: DenseTile) -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(DenseProduct, arguments)
        for unit in range(first, end):
            band, start, count, top, bottom = unit_of(a, unit)
            # Tile i takes rows i, i + spacing, ... A ragged band ends with a tile of its last rows, and
            # one that is too low for that goes a row at a time.
            tiles = count // tile.rows
            for row in range(top, bottom, tile.tokens):
                x = a.x + 4 * row * a.padded
                for turn in range((count + tile.rows - 1) // tile.rows if tiles else count):
                    i, spacing = (count - tile.rows, 1) if 0 < tiles == turn else (turn, tiles)
                    w = band + i * a.w_row_stride
                    coming = w + (1 if turn + 1 < tiles else BAND - turn) * a.w_row_stride
                    _tile_sums(tile, a, w, spacing * a.w_row_stride, coming, x, scratch)
                    for token in range(tile.tokens):
                        for j in range(tile.rows):
                            total = get(float32, scratch + PARTS + 4 * (token * tile.rows + j))
                            put(float32, scratch + SUMS + 4 * (token * BAND + i + j * spacing), total)
                _write(arguments, scratch, row, min(tile.tokens, bottom - row), start, count)

    return kernel
