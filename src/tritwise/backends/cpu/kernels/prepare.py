"""Activations made ready for a product: normalised, rotated, rounded by a rule, and laid out for its kernel.

Layout  For packed weights, [tile of tokens][block][token] holds the block's int8 values, in the order
        of the weights' planes, and then a note: see STEP and the offsets after it.
Rules   PER_RUN has a float step for each block and an integer multiplier for each 32 values in it: as
        fine as a scale per 32, but the product stays in integers for the whole block.
        LIMBS writes a value as three digits in base 254, which run as three tokens. The digits keep
        6e-8 of a block's largest value, so values that dwarf the rest go to a list of outliers instead.
        PER_TOKEN is BitNet's rule.
        For shuffles, a block's step makes the largest sum of four neighbouring magnitudes fill ten
        bits. That is at most half a scale per 32's step, so it needs no multipliers.
"""

from typing import NamedTuple

from numba import float32, float64, int8, int16, int32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.rotation import rotate
from tritwise.backends.cpu.simd.crossed import SIGNED_SHIFT, UNSIGNED_SHIFT, is_crossed
from tritwise.backends.cpu.simd.floats import (
    INFINITY_BITS,
    ROUNDER,
    ROUNDER_BITS,
    WIDTH,
    magnitude_bits,
    read_row,
)
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import get, helper, inline, prefetch, put, read
from tritwise.backends.cpu.simd.shuffles import HALF_BITS, MAX_ENTRY
from tritwise.backends.cpu.simd.tile import (
    MAX_MULTIPLIER,
    MULTIPLIER_FORM,
    MULTIPLIERS,
    NOTE_BYTES,
    RUN,
    TERM_BYTES,
)
from tritwise.backends.cpu.simd.vector import (
    Vec,
    convert,
    deal,
    every_other,
    fma,
    lane,
    lane_numbers,
    load,
    max_of,
    maximum,
    minimum,
    partners,
    store,
    sum_of,
    view,
    where_less,
    zeros,
)

PER_RUN, LIMBS, PER_TOKEN = range(3)
LIMB_COUNT, LIMB_BASE = 3, 254.0

# For dense weights. DEALT has each PAIR values as the even ones, then the odd. PAIRED is for values that
# came as bfloat16, and has them so again in the first half of the row.
PLAIN, DEALT, PAIRED = range(3)
PAIR = 2 * LANES

# A block's note. The first three are sums over a span, and count only in the span's last block.
STEP = 0  # float32: what one unit of the integer sum is worth
OFFSET = 4  # int32: -zero * the sum of the activations, which turns a sum over codes into one over levels
TOTAL = 8  # float32: minus the sum of the activations' values, which the minimums multiply

MAX_RUNS = 4  # in a block
QUADS = RUN // 4
QUAD_BUDGET = MAX_ENTRY // 4 * 4  # leaves room for rounding, which equal values do not need
LEAST_TOP = 1e-30  # keeps steps normal and their inverses finite
SIGN_BIT = -1 << 31
OUTLIER_BITS = 8 << 23  # an outlier is over 2**8 times the row's lower quartile


class Source(NamedTuple):
    x: int
    row_stride: int
    stride: int
    kind: int
    columns: int
    padded: int  # columns, with the zeros that follow; a multiple of WIDTH
    gain: int  # float32 [padded] for an RMS norm, or 0
    eps: float
    signs: int  # float32 [columns] for a rotation, or 0
    rotation_block: int
    target: int
    rows: int  # units past these are padding, and become zeros
    # For packed weights only:
    rule: int = 0
    tokens: int = 0  # in a tile
    block: int = 0
    span: int = 0  # blocks that share a step
    zero: int = 0
    crossed: int = 0  # whether the tile is one for `simd/crossed.py`
    outliers: int = 0  # for each row, 8 * (padded + 1) bytes: a count, then (column, value) pairs


@inline
def apply_rms_norm(at: int, columns: int, gain: int, eps: float) -> None:
    """In place. The row and the gain are padded with zeros to whole vectors."""
    squares = others = zeros(float32, 1, 1, WIDTH)
    for i in range(0, 4 * columns, 4 * WIDTH):
        x = load(float32, at + i, WIDTH)
        squares, others = others, fma(x, x, squares)  # two chains hide the latency
    factor = float32(1 / (sum_of(squares + others) / columns + eps) ** 0.5)
    for i in range(0, 4 * columns, 4 * WIDTH):
        store(at + i, load(float32, at + i, WIDTH) * factor * load(float32, gain + i, WIDTH))


@inline
def _normed_row(a: Source, row: int, at: int) -> None:
    read_row(at, a.padded, a.x + row * a.row_stride, a.kind, a.stride, a.columns if row < a.rows else 0)
    if a.gain:
        apply_rms_norm(at, a.columns, a.gain, a.eps)
    if a.signs:
        rotate(at, a.columns, a.signs, a.rotation_block)


def prepare_dense(form: int) -> Kernel:
    """Rows of `padded` float32, each in that form."""

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Source, arguments)
        for row in range(first, end):
            start = a.target + 4 * row * a.padded
            _normed_row(a, row, start)
            for i in range(0, 0 if form == PLAIN else a.padded, PAIR):
                if form == DEALT:
                    store(start + 4 * i, deal(load(float32, start + 4 * i, PAIR), 2, LANES))
                else:
                    store(start + 2 * i, convert(load(int32, start + 4 * i, PAIR) >> 16, int16))

    return kernel


@inline
def _top_bits(at: int, count: int) -> int:
    top = zeros(int32, 1, 1, WIDTH)
    for i in range(0, 4 * count, 4 * WIDTH):
        top = maximum(top, magnitude_bits(load(float32, at + i, WIDTH)))
    return max_of(top)


@inline
def _top(at: int, count: int) -> float:
    """The largest magnitude, or NaN if any value is not finite."""
    top = lane(view(zeros(int32, 1, 1, 1) + _top_bits(at, count), float32), 0)
    return float64(top + (top - top))


@inline
def _count_below(at: int, count: int, bits: int) -> int:
    found = zeros(int32, 1, 1, WIDTH)
    for i in range(0, 4 * count, 4 * WIDTH):
        found = where_less(magnitude_bits(load(float32, at + i, WIDTH)), bits, found + 1, found)
    return sum_of(found)


@helper
def _take_outliers(at: int, count: int, outliers: int) -> None:
    """Move a row's outliers to its list, with non-finite values and rows too tiny for limbs."""
    top, exact_zeros = _top_bits(at, count), _count_below(at, count, 1)
    limit, quarter = min(top, INFINITY_BITS - 1), (count - exact_zeros) // 4
    while limit > 0 and _count_below(at, count, max(1, limit - OUTLIER_BITS)) - exact_zeros > quarter:
        limit -= 2 << 23
    if limit < 40 << 23:
        limit = 0
    found = 0
    for i in range(count if limit < top else 0):
        bits = get(int32, at + 4 * i)
        if bits & 0x7FFFFFFF > limit:
            found += 1
            put(int32, outliers + 8 * found, i)
            put(int32, outliers + 8 * found + 4, bits)
            put(int32, at + 4 * i, 0)
    put(int32, outliers, found)


@inline
def begin_row(a: Source, row: int, at: int) -> float:
    """Bring a row to `at`, normed and without outliers. Under PER_TOKEN, gives the inverse of its step."""
    _normed_row(a, row, at)
    if a.rule == LIMBS:
        _take_outliers(at, a.padded, a.outliers + 8 * row * (a.padded + 1))
    return float32(127) / float32(max(_top(at, a.padded), 1e-5)) if a.rule == PER_TOKEN else float32(1)


@inline
def _top_quad(at: int, count: int) -> float:
    """The largest sum of four neighbours' magnitudes, or NaN."""
    tops = zeros(float32, 1, 1, QUADS)
    for i in range(0, 4 * count, 4 * RUN):
        sizes = view(magnitude_bits(load(float32, at + i, RUN)), float32) * 0.25
        pairs = every_other(sizes, 0) + every_other(sizes, 1)
        tops = maximum(tops, every_other(pairs, 0) + every_other(pairs, 1))
    return 4.0 * max_of(tops) + 0 * _top(at, count)


@inline
def _write_tables(target: int, wholes: Vec, values: int) -> None:
    """The tables of `simd/shuffles.py` for a run. `values` is scratch."""
    entries = convert(lane_numbers(16), int16)
    store(values, convert(wholes, int16))
    for quad in range(QUADS):
        sums = zeros(int16, 1, 1, 16)
        for i in range(4):
            sums += maximum(((entries >> i & 1) * 2 - 1) * get(int16, values + 8 * quad + 2 * i), 0)
        store(target + 32 * quad, convert(sums & (1 << HALF_BITS) - 1, int8))
        store(target + 32 * quad + 16, convert(sums >> HALF_BITS, int8))


@inline
def _lopsided_tops(at: int, count: int) -> tuple[Vec, Vec]:
    """For each run, the bits of what -127 stands for where the other end is 126, and its sign."""
    highs = lows = zeros(int32, 1, 1, MAX_RUNS)
    for i in range(MAX_RUNS):
        bits = load(int32, at + (4 * RUN * i & 4 * count - 1), RUN)
        highs = where_less(lane_numbers(MAX_RUNS), i, highs, max_of(bits))
        lows = where_less(lane_numbers(MAX_RUNS), i, lows, max_of(bits + SIGN_BIT))
    nearer = view(maximum(minimum(highs, lows), 0), float32) * (127 / 126)
    ones = zeros(int32, 1, 1, MAX_RUNS) + 1
    return maximum(maximum(highs, lows), view(nearer, int32)), where_less(lows, highs, 0 - ones, ones)


@inline
def _choose_multipliers(at: int, count: int, note: int, inverses: int, lopsided: bool) -> float:
    """Write each run's multiplier to the note and its inverse step to `inverses`; give the block's step."""
    tops = zeros(int32, 1, 1, MAX_RUNS)
    signs = tops + 1
    if lopsided:
        tops, signs = _lopsided_tops(at, count)
    else:
        for i in range(MAX_RUNS):  # a shorter block has its runs twice
            top = _top_bits(at + (4 * RUN * i & 4 * count - 1), RUN)
            tops = where_less(lane_numbers(MAX_RUNS), i, tops, int32(top))
    largest = maximum(tops, partners(tops, 1))
    largest_float = view(maximum(largest, partners(largest, 2)), float32)
    top = maximum(largest_float + (largest_float - largest_float), LEAST_TOP)
    needed = view(tops, float32) / top * MAX_MULTIPLIER
    rounded = where_less(needed, MAX_MULTIPLIER - 1, needed + 0.51, float(MAX_MULTIPLIER)) + ROUNDER
    store(note + MULTIPLIERS, ((view(rounded, int32) - ROUNDER_BITS) * signs & 0xFFFF) * MULTIPLIER_FORM)
    steps = top * (1 / 127 / MAX_MULTIPLIER)
    store(inverses, convert(signs, float32) / (steps * (rounded - ROUNDER)))
    return lane(steps, 0)


def prepare_packed(bits: int, run: int, shuffled: bool) -> Kernel:
    planes, value_bytes, half = 8 // bits, 8 if shuffled else 1, run // 2

    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Source, arguments)
        limbs = LIMB_COUNT if a.rule == LIMBS else 1
        multiplied = a.rule == PER_RUN and a.block > RUN and not shuffled
        token_bytes, blocks = a.block * value_bytes + TERM_BYTES * a.crossed + NOTE_BYTES, a.padded // a.block
        spare = scratch + 4 * a.padded
        shifts = where_less(lane_numbers(run), half, zeros(int32, 1, 1, run) + UNSIGNED_SHIFT, SIGNED_SHIFT)
        for row in range(first, end):
            inverse, crossed = begin_row(a, row, scratch), a.crossed > 0 and is_crossed(row % a.tokens)
            step, coming = 1.0 / inverse, a.x + (row + 1) * a.row_stride - scratch
            for limb in range(limbs):
                tile, token = divmod(row * limbs + limb, a.tokens)
                target = a.target + (tile * blocks * a.tokens + token) * token_bytes
                # All steps first: each is a long chain of dependent instructions, and here they overlap.
                for block in range(blocks if multiplied else 0):
                    note = target + (block * a.tokens + 1) * token_bytes - NOTE_BYTES
                    start, inverses = scratch + 4 * block * a.block, spare + block * a.block // 8
                    put(float32, note + STEP, _choose_multipliers(start, a.block, note, inverses, crossed))
                sums, unsummed, at = zeros(int32, 1, 1, run), a.span, target
                for start in range(scratch, spare, 4 * a.block):
                    note = at + token_bytes - NOTE_BYTES
                    if limb:  # the row now holds what the limb before left over, in that limb's steps
                        inverse = float32(LIMB_BASE)
                        step = get(float32, note - token_bytes + STEP) / LIMB_BASE
                    elif multiplied:
                        step = get(float32, note + STEP)
                    elif a.rule != PER_TOKEN:
                        top = _top_quad(start, a.block) if shuffled else _top(start, a.block)
                        inverse = float32((QUAD_BUDGET if shuffled else 127) / max(top, LEAST_TOP))
                        step = 1.0 / inverse
                    for i in range(0, a.block, run):
                        multiplier, values = int32(1), start + 4 * i
                        if multiplied:
                            multiplier = int32(get(int16, note + MULTIPLIERS + i // 8))
                            inverse = get(float32, spare + (values - scratch) // RUN)
                        prefetch(coming + values)
                        prefetch(coming + values + 64)
                        scaled = load(float32, values, run) * inverse
                        rounded = scaled + ROUNDER
                        store(values, scaled - (rounded - ROUNDER))
                        wholes = view(rounded, int32) - ROUNDER_BITS
                        if shuffled:
                            _write_tables(at + 8 * i, wholes, spare)
                            sums += maximum(wholes, 0 - wholes)
                        else:
                            sums += wholes * multiplier
                            if crossed:
                                wholes += shifts
                                twice = sum_of(wholes * partners(wholes, half))
                                term = half * UNSIGNED_SHIFT * SIGNED_SHIFT - (twice >> 1)
                                put(int32, note - TERM_BYTES + i // 8, term)
                            store(at + i, deal(convert(wholes, int8), planes, 4))
                    unsummed -= 1
                    if unsummed == 0:
                        total = sum_of(sums)
                        put(float32, note + STEP, step)
                        put(int32, note + OFFSET, -a.zero * total)
                        put(float32, note + TOTAL, -step * total)
                        sums, unsummed = zeros(int32, 1, 1, run), a.span
                    at += a.tokens * token_bytes

    return kernel
