"""Layer norm and RMS norm of rows, on up to three strided axes. A unit is a row, which may be its own output.

A row is read once, into scratch. The second pass sums the deviations from the first mean as well as their
squares, and so corrects that mean's rounding: the result holds when the mean dwarfs the spread.
"""

from typing import NamedTuple

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.floats import WIDTH, read_row, store_floats
from tritwise.backends.cpu.simd.language import inline, prefetch, read
from tritwise.backends.cpu.simd.vector import fma, lane_numbers, load, store, sum_of, where_less, zeros

STEP = 2 * WIDTH  # two vectors at a time hide the latency of the sums
SHRINK = 2.0**-70  # brings the squares of any float32 into range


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


@inline
def _moments(row: int, columns: int, mean: float, ahead: int) -> tuple[float, float]:
    """The mean of the deviations from `mean`, and that of their squares."""
    sums, squares = zeros(float32, 1, 1, STEP), zeros(float32, 1, 1, STEP)
    for i in range(0, columns, STEP):
        prefetch(ahead + 4 * i)
        prefetch(ahead + 4 * i + 64)
        deviation = load(float32, row + 4 * i, STEP) - mean
        if i + STEP > columns:
            deviation = where_less(lane_numbers(STEP), columns - i, deviation, zeros(float32, 1, 1, STEP))
        sums, squares = sums + deviation, fma(deviation, deviation, squares)
    return sum_of(sums) / columns, sum_of(squares) / columns


def norm_rows() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        padded = (a.columns + STEP - 1) // STEP * STEP
        weight, bias = scratch + 4 * padded, scratch + 8 * padded
        if a.weight:
            read_row(weight, padded, a.weight, a.weight_kind, a.weight_stride, a.columns)
        if a.bias:
            read_row(bias, padded, a.bias, a.bias_kind, a.bias_stride, a.columns)
        rest, inner = divmod(first, a.inner)
        outer, middle = divmod(rest, a.middle)
        for _ in range(first, end):
            x = a.x + outer * a.x_outer + middle * a.x_middle + inner * a.x_inner
            out = a.out + outer * a.out_outer + middle * a.out_middle + inner * a.out_inner
            read_row(scratch, padded, x, a.kind, a.x_stride, a.columns)
            eps, mean, rest_of_mean, variance = a.eps, float32(0), 0.0, 0.0
            for attempt in range(2):
                if a.center:
                    sums = zeros(float32, 1, 1, STEP)
                    for i in range(0, padded, STEP):
                        sums += load(float32, scratch + 4 * i, STEP)
                    mean = float32(sum_of(sums) / a.columns)
                rest_of_mean, variance = _moments(scratch, a.columns, mean, x + a.x_inner)
                if variance < 1e38 or attempt:
                    break
                for i in range(0, padded, STEP):
                    store(scratch + 4 * i, load(float32, scratch + 4 * i, STEP) * SHRINK)
                eps *= SHRINK * SHRINK
            rest_of_mean = rest_of_mean if a.center else 0.0
            factor = 1 / (max(variance - rest_of_mean * rest_of_mean, 0.0) + eps) ** 0.5
            scale, shift = float32(factor), float32(-rest_of_mean * factor)
            for i in range(0, a.columns, WIDTH):
                y = fma(load(float32, scratch + 4 * i, WIDTH) - mean, scale, shift)
                if a.weight:
                    y *= load(float32, weight + 4 * i, WIDTH)
                if a.bias:
                    y += load(float32, bias + 4 * i, WIDTH)
                store_floats(out + i * a.out_stride, a.kind, a.out_stride, a.columns - i, y)
            inner += 1
            if inner == a.inner:
                inner, middle = 0, middle + 1
                if middle == a.middle:
                    middle, outer = 0, outer + 1

    return kernel
