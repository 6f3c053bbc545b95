"""Reading columns and rows of a matrix in panels, whose layout `panels.py` gives."""

from typing import Any

from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.kernels.turn import turn
from tritwise.backends.cpu.simd.fives import word_of
from tritwise.backends.cpu.simd.floats import from_half
from tritwise.backends.cpu.simd.isa import HAS_FIVES
from tritwise.backends.cpu.simd.language import get, inline, joined_record, put, read
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.cpu.simd.vector import Vec, convert, fma, load, store

LINE = 64  # bytes: a word of codes for each row of a panel, or a panel's sums for one token
STRETCH = 128  # columns that are decoded at a time
SCRATCH_BYTES = STRETCH * LINE

# The matrix's address, then attributes of its `Layout`.
_NAMES = "w bits zero groups group_columns scale_bytes header_bytes record_bytes fives"
MATRIX_FIELDS = [(name, int) for name in _NAMES.split()]


@inline
def group_header(a: Any, record: int, which: int) -> Vec:
    """A record's scales (0) or minimums (1)."""
    at = record + which * a.scale_bytes
    return from_half(load(uint16, at, PANEL)) if a.scale_bytes < LINE else load(float32, at, PANEL)


@inline
def code_word(a: Any, record: int, index: int) -> Vec:
    """One word of a record's codes, for each of its rows."""
    if HAS_FIVES and a.fives:
        return word_of(record + a.header_bytes, index)
    return load(int32, record + a.header_bytes + index * LINE, PANEL)


@inline
def _weights(a: Any, record: int, words: Vec) -> Vec:
    """What the lowest code of each word stands for."""
    levels = (words & (1 << a.bits) - 1) * (2 if a.bits == 1 else 1) - a.zero
    weights = convert(levels, float32) * group_header(a, record, 0)
    return weights - group_header(a, record, 1) if a.header_bytes > a.scale_bytes else weights


@inline
def _column(a: Any, panel: int, column: int) -> Vec:
    """A panel's 16 weights in one column."""
    group, inside = divmod(column, a.group_columns)
    record, bit = a.w + (panel * a.groups + group) * a.record_bytes, inside * a.bits
    return _weights(a, record, code_word(a, record, bit // 32) >> bit % 32)


@inline
def write_panel(a: Any, y: Vec, row: int, panel: int, spare: int) -> None:
    """Add the row's outliers (see `prepare.Source`) to a panel's sums, and finish them."""
    if panel * PANEL < a.outputs:
        if a.outliers:
            pairs = a.outliers + 8 * row * (a.groups * a.group_columns + 1)
            for pair in range(pairs + 8, pairs + 8 + 8 * get(int32, pairs), 8):
                y = fma(_column(a, panel, get(int32, pair)), get(float32, pair + 4), y)
        epilogue.finish(a, y, row, panel * PANEL, a.outputs - panel * PANEL, spare)


Lookup: Any = joined_record(
    "Lookup", [*MATRIX_FIELDS, ("columns", int), ("indices", int), ("out", int), ("out_stride", int)]
)


@inline
def _decode(a: Any, panel: int, start: int, target: int) -> None:
    """Write a panel's weights in STRETCH columns, or as many as are left, as [column][row]."""
    for column in range(start, min(start + STRETCH, a.columns), 32 // a.bits):
        group, inside = divmod(column, a.group_columns)
        record = a.w + (panel * a.groups + group) * a.record_bytes
        words = code_word(a, record, inside * a.bits // 32)
        for _ in range(0, 32, a.bits):
            store(target, _weights(a, record, words))
            words, target = words >> a.bits, target + LINE


def packed_rows() -> Kernel:
    """out[i] = w[indices[i]], as float32."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Lookup, arguments)
        for i in range(first, end):
            panel, row = divmod(get(int32, a.indices + 4 * i), PANEL)
            for start in range(0, a.columns, STRETCH):
                _decode(a, panel, start, scratch)
                for j in range(min(STRETCH, a.columns - start)):
                    weight = get(float32, scratch + j * LINE + 4 * row)
                    put(float32, a.out + i * a.out_stride + 4 * (start + j), weight)

    return kernel


def packed_floats() -> Kernel:
    """out = w, as float32 in whole panels and stretches. A unit is a stretch of a panel."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Lookup, arguments)
        for unit in range(first, end):
            panel, stretch = divmod(unit, (a.columns + STRETCH - 1) // STRETCH)
            _decode(a, panel, stretch * STRETCH, scratch)
            out = a.out + panel * PANEL * a.out_stride + 4 * stretch * STRETCH
            turn(scratch, LINE, out, a.out_stride, STRETCH, PANEL)

    return kernel
