"""What happens to a product's sums on their way to memory, for packed and dense weights alike."""

from typing import Any

from numba import float32

from tritwise.backends.cpu.simd.floats import F32, WIDTH, exp, load_floats, store_floats
from tritwise.backends.cpu.simd.language import inline
from tritwise.backends.cpu.simd.vector import Vec, every_other, load, maximum, store

NO_GATE, SILU, RELU2 = range(3)

# Arguments of a product begin with these fields. With `gate` or `accumulate`, `out` is contiguous float32.
FIELDS = [
    *[(name, int) for name in ("out", "out_row_stride", "out_stride", "out_kind")],
    *[(name, int) for name in ("bias", "bias_row_stride", "bias_stride", "bias_kind")],  # or 0
    ("accumulate", int),  # whether to add to what `out` holds
    ("gate", int),
    ("rows", int),  # M
    ("outputs", int),  # N
]


@inline
def place(a: Any, row: int, column: int) -> int:
    return a.out + row * a.out_row_stride + (column // 2 if a.gate else column) * a.out_stride


@inline
def finish(a: Any, y: Vec, row: int, column: int, count: int, spare: int) -> None:
    """Write the first `count` of the WIDTH sums that start at [row, column]."""
    at = place(a, row, column)
    if a.bias:
        bias = a.bias + row * a.bias_row_stride + column * a.bias_stride
        y += load_floats(bias, a.bias_kind, a.bias_stride, count)
    if a.accumulate:
        y += load_floats(at, F32, 4, count)
    if a.gate:
        gate, up = every_other(y, 0), every_other(y, 1)
        positive = maximum(gate, 0.0)
        gated = (gate / (exp(0.0 - gate) + 1.0) if a.gate == SILU else positive * positive) * up
        if count >= WIDTH:
            store(at, gated)
            return
        store(spare, gated)
        y, count = load(float32, spare, WIDTH), count // 2
    store_floats(at, a.out_kind, a.out_stride, count, y)
