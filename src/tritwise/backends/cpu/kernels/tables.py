"""out[M, N] = x[M, K] @ w[N, K].T for many tokens and weights of -1, 0 and +1, with no multiplication.

Method    Lanes are tokens. For every six bits of codes (three trits, or six signs) a table holds the
          sum of those activations for each value that the bits can have. All rows share the tables, and
          one addition from a table does the work of three or six multiply-adds for each of 32 tokens.
Tiling    A pass covers 32 columns, whose tables fill most of an L1 cache. A unit is 32 tokens by a band
          of rows, whose sums stay in the L2 cache.
Rounding  Activations are int16, and a block's step makes their magnitudes add up to at most 32,767.
          So no sum overflows, and the error is at most half that of int8 with a scale per 32. Under
          LIMBS, a tile has 16 tokens, and then what their rounding left over.
"""

from dataclasses import dataclass
from typing import Any

from numba import float32, int16, int32, int64, uint32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import prepare
from tritwise.backends.cpu.kernels.epilogue import FIELDS
from tritwise.backends.cpu.kernels.matrix import LINE, MATRIX_FIELDS, code_word, group_header, write_panel
from tritwise.backends.cpu.kernels.turn import turn
from tritwise.backends.cpu.simd.floats import ROUNDER, magnitude_bits
from tritwise.backends.cpu.simd.isa import HAS_FIVES
from tritwise.backends.cpu.simd.language import Static, get, inline, joined_record, prefetch, put, read
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.cpu.simd.vector import (
    Vec,
    convert,
    fma,
    load,
    maximum,
    store,
    view,
    zeros,
)

TOKENS, HALF = 32, 16  # an entry of a table is a cache line
PASS = 32  # columns
FIELD = 6  # bits of codes in a look-up
BUDGET = 255 * 128  # for a block's magnitudes. Rounding adds at most 64, and equal values need none
STEPS = 4 * TOKENS  # bytes; in each block they follow [column][token]
TABLES, SPARE, WORDS, SUMS = 0, 32768, 35840, 36864  # offsets in scratch
ROW_BYTES = LINE + 4 * TOKENS  # of scratch for each row of a band


@dataclass(frozen=True)
class Table(Static):
    bits: int

    @property
    def digits(self) -> int:
        return FIELD // self.bits

    @property
    def fields(self) -> int:
        """Tables in a pass."""
        return -(-PASS // self.digits)

    @property
    def nbytes(self) -> int:
        """Up to the last entry that is used: 0b111111, or for trits 0b101010."""
        return LINE * (64 if self.bits == 1 else 43)


def prepare_tables() -> Kernel:
    """A unit is 16 rows."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(prepare.Source, arguments)
        limbs = 2 if a.rule == prepare.LIMBS else 1
        inverses, columns, rows = scratch, scratch + LINE, scratch + LINE * (a.block + 1)
        row_bytes, block_bytes = 4 * a.padded + LINE, LINE * a.block + STEPS
        for unit in range(first, end):
            for i in range(HALF):
                inverse = prepare.begin_row(a, unit * HALF + i, rows + i * row_bytes)
                put(float32, inverses + 4 * i, inverse)
            tile, half = divmod(unit * limbs, 2)
            at = a.target + tile * (a.padded // a.block) * block_bytes
            for start in range(0, a.padded, a.block):
                turn(rows + 4 * start, row_bytes, columns, LINE, HALF, a.block)
                step = zeros(float32, 1, 1, HALF) + 1.0
                for lanes in range(half * HALF, (half + limbs) * HALF, HALF):
                    inverse_now = load(float32, inverses, HALF)
                    if a.rule != prepare.PER_TOKEN:
                        mean = zeros(float32, 1, 1, HALF)
                        for column in range(columns, columns + LINE * a.block, LINE):
                            size = view(magnitude_bits(load(float32, column, HALF)), float32)
                            mean = fma(size, 1 / 128, mean)
                        inverse_now = BUDGET / 128 / maximum(mean, prepare.LEAST_TOP)
                    step = step / inverse_now
                    store(at + LINE * a.block + 4 * lanes, step)
                    for i in range(a.block):
                        scaled = load(float32, columns + LINE * i, HALF) * inverse_now
                        rounded = scaled + ROUNDER
                        store(columns + LINE * i, scaled - (rounded - ROUNDER))
                        store(at + LINE * i + 2 * lanes, convert(view(rounded, int32), int16))
                at += block_bytes

    return kernel


TableProduct: Any = joined_record(
    "TableProduct",
    [*FIELDS, *MATRIX_FIELDS, *[(name, int) for name in ("outliers", "x", "block", "panels", "band")]],
)


@inline
def _build(table: Table, tables: int, x: int) -> None:
    """The tables of a pass. Each entry is an earlier one with one more code raised."""
    for field in range(table.fields):
        at, first = tables + field * table.nbytes, x + LINE * field * table.digits
        digits, lowest = min(table.digits, PASS - field * table.digits), zeros(int16, 1, 1, TOKENS)
        for digit in range(digits):
            lowest -= load(int16, first + LINE * digit, TOKENS)
        store(at, lowest)
        for digit in range(digits):
            rise, apart = load(int16, first + LINE * digit, TOKENS), 1 << table.bits * digit
            for index in range(apart):
                entry = load(int16, at + LINE * index, TOKENS) + rise
                if table.bits == 1:
                    store(at + LINE * (index + apart), entry + rise)
                elif not index & index >> 1 & 0x55:  # code 3 does not occur
                    store(at + LINE * (index + apart), entry)
                    store(at + LINE * (index + 2 * apart), entry + rise)


@inline
def _look_up(table: Table, sums: Vec, tables: int, words: int) -> Vec:
    """Add a pass of one row."""
    codes = int64(get(uint32, words))
    if table.bits == 2:
        codes |= int64(get(uint32, words + LINE)) << 32
    for field in range(table.fields):
        index = codes >> FIELD * field & (1 << min(FIELD, PASS * table.bits - FIELD * field)) - 1
        sums += load(int16, tables + field * table.nbytes + LINE * index, TOKENS)
    return sums


@inline
def _add_block(
    table: Table, a: TableProduct, x: int, record: int, inside: int, panels: int, scratch: int
) -> None:
    """Add a block, which starts `inside` a group, to the totals of a band."""
    tables, panel_bytes = scratch + TABLES, a.groups * a.record_bytes
    quad_bytes = 4 * (a.record_bytes - a.header_bytes) // a.group_columns  # of four columns
    for column in range(0, a.block, PASS):
        _build(table, tables, x + LINE * column)
        for panel in range(panels):
            header, kept = record + panel * panel_bytes, scratch + SUMS + panel * PANEL * LINE
            words = header + a.header_bytes + (inside + column) // 4 * quad_bytes
            for line in range(table.bits + 1):
                prefetch(words + 3 * panel_bytes + line * LINE)
            if HAS_FIVES and table.bits == 2 and a.fives:
                # A panel ahead, since a small load is slow to take its value from a vector's store.
                for coming in range(panel + (panel > 0), min(panel + 2, panels)):
                    for i in range(2):
                        word = code_word(a, record + coming * panel_bytes, (inside + column) // 16 + i)
                        store(scratch + WORDS + (coming % 2 * 2 + i) * LINE, word)
                words = scratch + WORDS + panel % 2 * 2 * LINE
            if column == 0:
                for row in range(PANEL):
                    store(
                        kept + row * LINE,
                        _look_up(table, zeros(int16, 1, 1, TOKENS), tables, words + 4 * row),
                    )
            elif column + PASS < a.block:
                for row in range(PANEL):
                    sums = load(int16, kept + row * LINE, TOKENS)
                    store(kept + row * LINE, _look_up(table, sums, tables, words + 4 * row))
            else:
                store(scratch + SPARE, group_header(a, header, 0))
                steps, total = load(float32, x + LINE * a.block, TOKENS), _totals(a, scratch, panel)
                for row in range(PANEL):
                    sums = _look_up(table, load(int16, kept + row * LINE, TOKENS), tables, words + 4 * row)
                    scale, at = get(float32, scratch + SPARE + 4 * row), total + 4 * TOKENS * row
                    store(at, fma(convert(sums, float32) * steps, scale, load(float32, at, TOKENS)))


@inline
def _totals(a: TableProduct, scratch: int, panel: int) -> int:
    """float32 [row][token], after the band's int16 sums."""
    return scratch + SUMS + PANEL * (a.band * LINE + panel * 4 * TOKENS)


def table_product(table: Table) -> Kernel:
    """A block is at least two passes."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(TableProduct, arguments)
        tokens = HALF if a.outliers else TOKENS
        block_bytes, blocks = LINE * a.block + STEPS, a.groups * a.group_columns // a.block
        for unit in range(first, end):
            band, tile = divmod(unit, (a.rows + tokens - 1) // tokens)
            start, panels = band * a.band, min(a.band, a.panels - band * a.band)
            for at in range(_totals(a, scratch, 0), _totals(a, scratch, panels), LINE):
                store(at, zeros(float32, 1, 1, HALF))
            for block in range(blocks):
                group, inside = divmod(block * a.block, a.group_columns)
                record = a.w + (start * a.groups + group) * a.record_bytes
                _add_block(
                    table, a, a.x + (tile * blocks + block) * block_bytes, record, inside, panels, scratch
                )
            for panel in range(panels):
                turn(_totals(a, scratch, panel), 4 * TOKENS, scratch + SPARE, LINE, PANEL, TOKENS)
                for token in range(min(tokens, a.rows - tile * tokens)):
                    at = scratch + SPARE + LINE * token
                    y = load(float32, at, PANEL)
                    if a.outliers:
                        y += load(float32, at + HALF * LINE, PANEL)
                    write_panel(a, y, tile * tokens + token, start + panel, at)

    return kernel
