"""Layer norm and RMS norm of rows on up to three strided axes. A unit is a row; it may be its own output.

The first pass sums the deviations from a guess at the mean, and their squares. That is accurate as long
as the guess is within the spread of the true mean, however large both are; if not, the pass is repeated.

Rows that are too few to share among the threads are cut into pieces instead. One stage measures each
piece, and the next combines those measures and normalises.
"""

import math
from typing import NamedTuple

from numba import float32, float64, uint16

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.turn import SQUARE_BYTES, read_turned
from tritwise.backends.cpu.simd.floats import (
    F32,
    WIDTH,
    load_floats,
    narrow,
    read_row,
    store_floats,
    store_some,
    widen,
)
from tritwise.backends.cpu.simd.language import get, helper, inline, prefetch, put, read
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
HUGE = 1e30  # a mean of squares whose sum may have overflowed
SHRINK = 2.0**-80  # brings the squares of any float32 into range
AHEAD = 2048  # bytes
PIECE = 4096  # columns
PIECE_BYTES = 16  # its mean and its variance, as float64

# A guess at the mean, the mean's offset from it, the variance, and whether these are of the shrunk row.
Measures = tuple[float, float, float, bool]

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
    pieces: int  # where their measures go, if the rows are cut


@inline
def _is_copied(a: NormedRows) -> bool:
    """Then a row's end is read whole: a masked load would have to wait for the copy to reach the cache."""
    return a.kind != F32 or a.x_stride != 4


@inline
def _moments(a: NormedRows, row: int, columns: int, guess: float, out: int) -> tuple[float, float]:
    """The mean of the deviations from `guess`, and that of their squares."""
    sums = squares = zeros(float32, 1, 1, STEP)
    whole = columns // STEP * STEP
    for i in range(0, 4 * whole, 4 * STEP):
        prefetch(out + i)
        prefetch(out + i + 64)
        deviation = load(float32, row + i, STEP) - guess
        sums, squares = sums + deviation, fma(deviation, deviation, squares)
    if whole < columns:
        at = row + 4 * whole
        last = load(float32, at, STEP) if _is_copied(a) else load_first(float32, at, STEP, columns - whole)
        last = where_less(lane_numbers(STEP), columns - whole, last - guess, zeros(float32, 1, 1, STEP))
        sums, squares = sums + last, fma(last, last, squares)
    return sum_of(sums) * (1 / columns), sum_of(squares) * (1 / columns)


@inline
def _shrink(row: int, columns: int, target: int) -> None:
    for i in range(0, columns, WIDTH):
        store(target + 4 * i, load_floats(row + 4 * i, F32, 4, columns - i) * SHRINK)


@inline
def _measure(a: NormedRows, row: int, columns: int, out: int, spare: int) -> Measures:
    """`row` is contiguous float32. If its squares overflow, it is shrunk into `spare` and measured there."""
    guess = float32(sum_of(load(float32, row, WIDTH)) / WIDTH if a.center and columns >= WIDTH else 0)
    offset, variance, shrunk = 0.0, 0.0, False
    for attempt in range(4):
        offset, energy = _moments(a, row, columns, guess, out)
        offset = offset if a.center else 0.0
        variance = energy - offset * offset
        if attempt == 0 and not energy < HUGE:
            _shrink(row, columns, spare)
            row, shrunk, guess = spare, True, float32(0)
        elif offset * offset > variance and attempt < 3:
            guess = float32(guess + offset)
        else:
            break
    return guess, offset, variance, shrunk


@inline
def _normalise(
    a: NormedRows,
    row: int,
    columns: int,
    out: int,
    coming: int,
    measures: Measures,
    weight: Vector,
    bias: Vector,
) -> None:
    """`row` is contiguous float32, and `coming` is prefetched."""
    guess, offset, variance, shrunk = measures
    factor = 1 / math.sqrt(max(variance, 0.0) + (a.eps * SHRINK * SHRINK if shrunk else a.eps))
    scale, shift = float32(factor), float32(-offset * factor)
    whole = columns // WIDTH * WIDTH
    line = guess, scale, shift
    if a.kind == F32 and a.out_stride == 4:
        for at in range(0, 4 * whole, 4 * WIDTH):
            prefetch(coming + at)
            store(out + at, _result(row, at, line, weight, bias))
    elif a.kind != F32 and a.out_stride == 2:
        for at in range(0, 2 * whole, 2 * WIDTH):
            prefetch(coming + at)
            prefetch(out + at + AHEAD)
            store(out + at, narrow(_result(row, 2 * at, line, weight, bias), a.kind))
    else:
        for i in range(0, whole, WIDTH):
            store_floats(
                out + i * a.out_stride, a.kind, a.out_stride, WIDTH, _result(row, 4 * i, line, weight, bias)
            )
    if whole < columns:
        at = row + 4 * whole
        y = load(float32, at, WIDTH) if _is_copied(a) else load_first(float32, at, WIDTH, columns - whole)
        y = fma(y - guess, scale, shift)
        y = fma(y, load(float32, weight[2], WIDTH), load(float32, bias[2], WIDTH))
        store_some(out + whole * a.out_stride, a.kind, a.out_stride, columns - whole, y)


@inline
def _result(row: int, at: int, line: tuple[float, float, float], weight: Vector, bias: Vector) -> Vec:
    y = fma(load(float32, row + at, WIDTH) - line[0], line[1], line[2])
    return fma(y, _whole(weight, at), _whole(bias, at))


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


@inline
def _vectors(a: NormedRows, start: int, columns: int, target: int) -> tuple[Vector, Vector]:
    """The weight and the bias from column `start` on, with two rows of scratch."""
    weight = a.weight + start * a.weight_stride if a.weight else 0
    bias = a.bias + start * a.bias_stride if a.bias else 0
    return (
        _vector(weight, a.weight_kind, a.weight_stride, columns, 1.0, target),
        _vector(bias, a.bias_kind, a.bias_stride, columns, 0.0, target + a.row_bytes),
    )


@inline
def _places(a: NormedRows, outer: int, middle: int, inner: int) -> tuple[int, int]:
    x = a.x + outer * a.x_outer + middle * a.x_middle + inner * a.x_inner
    return x, a.out + outer * a.out_outer + middle * a.out_middle + inner * a.out_inner


@inline
def _as_floats(a: NormedRows, x: int, columns: int, target: int) -> int:
    if not _is_copied(a):
        return x
    if columns < WIDTH and a.kind != F32 and a.x_stride == 2:  # a call would take longer than the row
        store(target, widen(load_first(uint16, x, WIDTH, columns), a.kind))
    else:
        read_row(target, columns, x, a.kind, a.x_stride, columns)
    return target


def norm_rows() -> Kernel:
    """Scratch holds a square, then rows: a spare one, the weight, the bias, and `turned` rows of x."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        spare, size = scratch + SQUARE_BYTES, a.row_bytes
        weight, bias = _vectors(a, 0, a.columns, spare + size)
        rest, inner = divmod(first, a.inner)
        outer, middle = divmod(rest, a.middle)
        row, waiting = 0, 0
        for unit in range(first, end):
            x, out = _places(a, outer, middle, inner)
            if waiting:
                row, waiting = row + size, waiting - 1
            elif a.turned:
                row, waiting = spare + 3 * size, min(a.turned, end - unit, a.inner - inner) - 1
                strides = a.x_stride, a.x_inner
                read_turned((row, size), x, a.kind, strides, (a.columns, waiting + 1), scratch)
            else:
                row = _as_floats(a, x, a.columns, spare)
            measures, coming = _measure(a, row, a.columns, out, spare), row if a.turned else x + a.x_inner
            _normalise(a, spare if measures[3] else row, a.columns, out, coming, measures, weight, bias)
            inner += 1
            if inner == a.inner:
                inner, middle = 0, middle + 1
                if middle == a.middle:
                    middle, outer = 0, outer + 1

    return kernel


@inline
def _read_piece(a: NormedRows, unit: int, target: int) -> tuple[int, int, int, int, int]:
    """A piece as contiguous float32, its first column, their number, its place in `out`, and the next."""
    row, piece = divmod(unit, (a.columns + PIECE - 1) // PIECE)
    rest, inner = divmod(row, a.inner)
    x, out = _places(a, rest // a.middle, rest % a.middle, inner)
    start, columns = piece * PIECE, min(PIECE, a.columns - piece * PIECE)
    x, out = x + start * a.x_stride, out + start * a.out_stride
    return _as_floats(a, x, columns, target), start, columns, out, x + PIECE * a.x_stride


def measure_pieces() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        for unit in range(first, end):
            piece, _, columns, _, coming = _read_piece(a, unit, scratch)
            guess, offset, variance, shrunk = _measure(a, piece, columns, coming, scratch)
            grown = 1 / SHRINK if shrunk else 1.0
            put(float64, a.pieces + PIECE_BYTES * unit, (guess + offset) * grown)
            put(float64, a.pieces + PIECE_BYTES * unit + 8, variance * grown * grown)

    return kernel


@inline
def _combine(a: NormedRows, pieces: int) -> Measures:
    """A row's variance is the mean of its pieces', plus the variance of their means."""
    mean = variance = 0.0
    for start in range(0, a.columns, PIECE):
        mean += get(float64, pieces + start // PIECE * PIECE_BYTES) * min(PIECE, a.columns - start)
    mean /= a.columns
    for start in range(0, a.columns, PIECE):
        at, share = pieces + start // PIECE * PIECE_BYTES, min(PIECE, a.columns - start) / a.columns
        variance += (get(float64, at + 8) + (get(float64, at) - mean) ** 2) * share
    shrunk = not variance < HUGE
    if shrunk:
        mean, variance = mean * SHRINK, variance * SHRINK * SHRINK
    return float32(mean), mean - float32(mean), variance, shrunk


def norm_pieces() -> Kernel:
    """Scratch holds three pieces: of x, of the weight and of the bias."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(NormedRows, arguments)
        measures = float32(0), 0.0, 0.0, False
        for unit in range(first, end):
            piece, start, columns, out, coming = _read_piece(a, unit, scratch)
            if unit == first or not start:
                measures = _combine(a, a.pieces + PIECE_BYTES * (unit - start // PIECE))
            if measures[3]:
                _shrink(piece, columns, scratch)
            weight, bias = _vectors(a, start, columns, scratch + a.row_bytes)
            _normalise(a, scratch if measures[3] else piece, columns, out, coming, measures, weight, bias)

    return kernel
