"""Layer norm and RMS norm of rows on up to three strided axes. A unit is a row; it may be its own output.

The first pass sums the deviations from a guess at the mean, and their squares. That is accurate as long
as the guess is within the spread of the true mean, however large both are; if not, the pass is repeated.
"""

from typing import NamedTuple

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES, read_turned
from tritwise.backends.cpu.simd.floats import F32, WIDTH, load_floats, read_row, store_floats
from tritwise.backends.cpu.simd.language import helper, inline, prefetch, read
from tritwise.backends.cpu.simd.vector import (
    Vec,
    fma,
    lane_numbers,
    load,
    load_first,
    store,
    sum_of,
    where_less,
    zeros,
)

STEP = 2 * WIDTH  # two vectors at a time hide the latency of the sums
SHRINK = 2.0**-80  # brings the squares of any float32 into range

# A weight or bias as float32: its whole vectors, a mask for offsets into those, and its ragged end.
Vector = tuple[int, int, int]


class NormedRows(NamedTuple):
    x: int
    out: int
    kind: int
    middle: int  # lengths of the two inner axes of rows
    inner: int
    x_outer: int  # strides in bytes
    x_middle: int
    x_inner: int
    x_stride: int
    out_outer: int
    out_middle: int
    out_inner: int
    out_stride: int
    columns: int
    weight: int  # or 0
    weight_stride: int
    weight_kind: int
    bias: int  # or 0
    bias_stride: int
    bias_kind: int
    eps: float
    center: int
    row_bytes: int  # in scratch
    turned: int  # rows that are read together, as they lie closer than their columns do; or 0


@inline
def _moments(row: int, columns: int, guess: float, out: int) -> tuple[float, float]:
    """The mean of the deviations from `guess`, and that of their squares."""
    sums = squares = zeros(float32, 1, 1, STEP)
    whole = columns // STEP * STEP
    for i in range(0, 4 * whole, 4 * STEP):
        prefetch(out + i)
        prefetch(out + i + 64)
        deviation = load(float32, row + i, STEP) - guess
        sums, squares = sums + deviation, fma(deviation, deviation, squares)
    if whole < columns:
        last = load_first(float32, row + 4 * whole, STEP, columns - whole) - guess
        last = where_less(lane_numbers(STEP), columns - whole, last, zeros(float32, 1, 1, STEP))
        sums, squares = sums + last, fma(last, last, squares)
    return sum_of(sums) * (1 / columns), sum_of(squares) * (1 / columns)


@inline
def _normalise(
    a: NormedRows, row: int, out: int, coming: int, scratch: int, weight: Vector, bias: Vector
) -> None:
    """`row` is contiguous float32, and `coming` is prefetched."""
    eps = a.eps
    guess = float32(sum_of(load(float32, row, WIDTH)) / WIDTH if a.center and a.columns >= WIDTH else 0)
    offset = variance = 0.0
    for attempt in range(4):
        offset, energy = _moments(row, a.columns, guess, out)
        offset = offset if a.center else 0.0
        variance = energy - offset * offset
        if attempt == 0 and not energy < 1e30:
            for i in range(0, a.columns, WIDTH):
                store(scratch + 4 * i, load_floats(row + 4 * i, F32, 4, a.columns - i) * SHRINK)
            row, eps, guess = scratch, eps * SHRINK * SHRINK, float32(0)
        elif offset * offset > variance and attempt < 3:
            guess = float32(guess + offset)
        else:
            break
    factor = 1 / (max(variance, 0.0) + eps) ** 0.5
    scale, shift = float32(factor), float32(-offset * factor)

    whole = a.columns // WIDTH * WIDTH
    if a.kind == F32 and a.out_stride == 4:
        for at in range(0, 4 * whole, 4 * WIDTH):
            prefetch(coming + at)
            y = fma(load(float32, row + at, WIDTH) - guess, scale, shift)
            store(out + at, fma(y, _whole(weight, at), _whole(bias, at)))
    else:
        for i in range(0, whole, WIDTH):
            prefetch(coming + 2 * i)
            y = fma(load(float32, row + 4 * i, WIDTH) - guess, scale, shift)
            y = fma(y, _whole(weight, 4 * i), _whole(bias, 4 * i))
            store_floats(out + i * a.out_stride, a.kind, a.out_stride, WIDTH, y)
    if whole < a.columns:
        y = fma(load_first(float32, row + 4 * whole, WIDTH, a.columns - whole) - guess, scale, shift)
        y = fma(y, load(float32, weight[2], WIDTH), load(float32, bias[2], WIDTH))
        store_floats(out + whole * a.out_stride, a.kind, a.out_stride, a.columns - whole, y)


@inline
def _whole(vector: Vector, at: int) -> Vec:
    return load(float32, vector[0] + (at & vector[1]), WIDTH)


@helper
def _vector(source: int, kind: int, stride: int, columns: int, default: float, target: int) -> Vector:
    if not source:
        store(target, zeros(float32, 1, 1, WIDTH) + default)
        return target, 0, target
    whole = columns // WIDTH * WIDTH
    store(target, load_floats(source + whole * stride, kind, stride, columns - whole))
    if kind == F32 and stride == 4:
        return source, -1, target
    read_row(target + 4 * WIDTH, whole, source, kind, stride, whole)
    return target + 4 * WIDTH, -1, target


def norm_rows() -> Kernel:
    """Scratch holds a square, then rows: a spare one, the weight, the bias, and `turned` rows of x."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        spare, size = scratch + SQUARE_BYTES, a.row_bytes
        weight = _vector(a.weight, a.weight_kind, a.weight_stride, a.columns, 1.0, spare + size)
        bias = _vector(a.bias, a.bias_kind, a.bias_stride, a.columns, 0.0, spare + 2 * size)
        rest, inner = divmod(first, a.inner)
        outer, middle = divmod(rest, a.middle)
        row, waiting = 0, 0
        for unit in range(first, end):
            x = a.x + outer * a.x_outer + middle * a.x_middle + inner * a.x_inner
            out = a.out + outer * a.out_outer + middle * a.out_middle + inner * a.out_inner
            if waiting:
                row, waiting = row + size, waiting - 1
            elif a.turned:
                row, waiting = spare + 3 * size, min(a.turned, end - unit, a.inner - inner) - 1
                strides = a.x_stride, a.x_inner
                read_turned((row, size), x, a.kind, strides, (a.columns, waiting + 1), scratch)
            elif a.kind != F32 or a.x_stride != 4:
                row = spare
                read_row(row, a.columns, x, a.kind, a.x_stride, a.columns)
            else:
                row = x
            _normalise(a, row, out, row if a.turned else x + a.x_inner, spare, weight, bias)
            inner += 1
            if inner == a.inner:
                inner, middle = 0, middle + 1
                if middle == a.middle:
                    middle, outer = 0, outer + 1

    return kernel
