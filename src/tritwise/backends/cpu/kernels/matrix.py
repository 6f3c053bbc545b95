"""Reading single columns and rows of a matrix in panels, whose layout `panels.py` gives."""

from typing import Any

from numba import float32, int32, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.simd.fives import word_of
from tritwise.backends.cpu.simd.floats import from_half
from tritwise.backends.cpu.simd.isa import HAS_FIVES
from tritwise.backends.cpu.simd.language import get, inline, joined_record, put, read
from tritwise.backends.cpu.simd.tile import PANEL
from tritwise.backends.cpu.simd.vector import Vec, convert, fma, lane, load

LINE = 64  # bytes: a word of codes for each row of a panel, or a panel's sums for one token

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
def _column(a: Any, panel: int, column: int) -> Vec:
    """A panel's 16 weights in one column."""
    group, inside = divmod(column, a.group_columns)
    record, bit = a.w + (panel * a.groups + group) * a.record_bytes, inside * a.bits
    codes = code_word(a, record, bit // 32) >> bit % 32 & (1 << a.bits) - 1
    weights = convert(codes * (2 if a.bits == 1 else 1) - a.zero, float32) * group_header(a, record, 0)
    return weights - group_header(a, record, 1) if a.header_bytes > a.scale_bytes else weights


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


def packed_rows() -> Kernel:
    """out[i] = w[indices[i]], as float32."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Lookup, arguments)
        for i in range(first, end):
            panel, row = divmod(get(int32, a.indices + 4 * i), PANEL)
            for column in range(a.columns):
                put(float32, a.out + i * a.out_stride + 4 * column, lane(_column(a, panel, column), row))

    return kernel
