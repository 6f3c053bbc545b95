"""Layer norm and RMS norm of rows on up to three strided axes. A unit is a row; it may be its own output.

The first pass sums the deviations from a guess at the mean, and their squares. That is accurate as long
as the guess is within the spread of the true mean, however large both are; if not, the pass is repeated.
"""

from typing import NamedTuple

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.simd.floats import F32, WIDTH, load_floats, read_row, store_floats
from tritwise.backends.cpu.simd.language import get, helper, inline, prefetch, read
from tritwise.backends.cpu.simd.vector import Vec, fma, load, store, sum_of, zeros

STEP = 2 * WIDTH  # two vectors at a time hide the latency of the sums
SHRINK = 2.0**-80  # brings the squares of any float32 into range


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
def _moments(row: int, columns: int, guess: float, out: int) -> tuple[float, float]:
    """The mean of the deviations from `guess`, and that of their squares."""
    sums = squares = zeros(float32, 1, 1, STEP)
    whole = columns // STEP * STEP
    for i in range(0, 4 * whole, 4 * STEP):
        prefetch(out + i)
        prefetch(out + i + 64)
        deviation = load(float32, row + i, STEP) - guess
        sums, squares = sums + deviation, fma(deviation, deviation, squares)
    total, energy = sum_of(sums), sum_of(squares)
    for i in range(4 * whole, 4 * columns, 4):
        last = get(float32, row + i) - float32(guess)
        total, energy = total + last, energy + last * last
    return total / columns, energy / columns


@inline
def _normalise(a: NormedRows, x: int, out: int, scratch: int, weight: int, bias: int) -> None:
    row, eps = x, a.eps
    if a.kind != F32 or a.x_stride != 4:
        row = scratch
        read_row(row, a.columns, x, a.kind, a.x_stride, a.columns)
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

    def normed(values: Vec, at: int) -> Vec:
        y = fma(values - guess, scale, shift)
        return fma(y, load(float32, weight + at, WIDTH), load(float32, bias + at, WIDTH))

    whole = a.columns // WIDTH * WIDTH if a.kind == F32 and a.out_stride == 4 else 0
    for at in range(0, 4 * whole, 4 * WIDTH):
        prefetch(x + a.x_inner + at)
        store(out + at, normed(load(float32, row + at, WIDTH), at))
    for i in range(whole, a.columns, WIDTH):
        prefetch(x + a.x_inner + i * a.x_stride)
        y = normed(load_floats(row + 4 * i, F32, 4, a.columns - i), 4 * i)
        store_floats(out + i * a.out_stride, a.kind, a.out_stride, a.columns - i, y)


@helper
def _vector(
    source: int, kind: int, stride: int, columns: int, default: float, scratch: int, place: int
) -> int:
    """The address of a weight or bias as whole vectors of float32."""
    if source and kind == F32 and stride == 4 and columns % WIDTH == 0:
        return source
    target = scratch + place * 4 * (columns + WIDTH)
    for i in range(0, columns, WIDTH):
        absent = zeros(float32, 1, 1, WIDTH) + default
        store(
            target + 4 * i, load_floats(source + i * stride, kind, stride, columns - i) if source else absent
        )
    return target


def norm_rows() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        weight = _vector(a.weight, a.weight_kind, a.weight_stride, a.columns, 1.0, scratch, 1)
        bias = _vector(a.bias, a.bias_kind, a.bias_stride, a.columns, 0.0, scratch, 2)
        rest, inner = divmod(first, a.inner)
        outer, middle = divmod(rest, a.middle)
        for _ in range(first, end):
            x = a.x + outer * a.x_outer + middle * a.x_middle + inner * a.x_inner
            out = a.out + outer * a.out_outer + middle * a.out_middle + inner * a.out_inner
            _normalise(a, x, out, scratch, weight, bias)
            inner += 1
            if inner == a.inner:
                inner, middle = 0, middle + 1
                if middle == a.middle:
                    middle, outer = 0, outer + 1

    return kernel
