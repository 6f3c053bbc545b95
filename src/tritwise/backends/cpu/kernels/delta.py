"""Gated DeltaNet in one stage: convolution, recurrence, norm and gate.

Layout  A value head's share of a state is its matrix as [strip][key dimension][STRIP values], then the last
        inputs of its q, k and v as [part][token][dimension]. Heads that share q and k each keep a copy, so
        units have nothing in common.
Tiling  A unit is one value head of one segment. The columns of its matrix are independent, so a strip of
        them stays in the L1 cache for a chunk of tokens. One pass over the strip applies a token's change,
        reads out with its query, and recalls with the next token's key.
"""

import math
from typing import NamedTuple

from numba import float32

from tritwise.backends.cpu.compiler import Kernel
from tritwise.backends.cpu.kernels.prepare import apply_rms_norm
from tritwise.backends.cpu.simd.floats import F32, WIDTH, read_row, sigmoid
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.simd.language import get, helper, inline, prefetch, put, read
from tritwise.backends.cpu.simd.vector import fma, load, store, sum_of, zeros
from tritwise.plan import CONVOLUTION_TAPS, UNIT_EPS

STRIP = min(32, 4 * LANES)
CHUNK = 64  # tokens
HISTORY = CONVOLUTION_TAPS - 1
AHEAD = 4  # rows
FORGOTTEN = -40.0  # a smaller logarithm of a decay counts as none kept, which keeps slow subnormals out


class Recurrence(NamedTuple):
    qkvz: int
    qkvz_stride: int
    rates: int
    rates_stride: int
    out: int
    out_stride: int
    key_heads: int
    value_heads: int
    run: int
    dims: int
    taps: int  # float32 [CONVOLUTION_TAPS][channels]
    decay: int  # float32 [value_heads]
    decay_bias: int
    gain: int
    eps: float
    layer: int  # offset in a state
    head_bytes: int
    segments: int  # SegmentEntry [segment_count]
    segment_count: int


class SegmentEntry(NamedTuple):
    first: int  # row
    end: int
    state_in: int  # addresses
    state_out: int


def head_bytes(dims: int) -> int:
    return 4 * dims * (dims + 3 * HISTORY)


def scratch_bytes(dims: int) -> int:
    return 4 * (3 * CHUNK * dims + 2 * CHUNK)


@helper
def _convolve(a: Recurrence, target: int, head: int, row: int, count: int, before: int, after: int) -> None:
    """`count` tokens of one head, counted across q, k and v. Its history goes from `before` to `after`."""
    size, tap_bytes = 4 * a.dims, 4 * a.dims * (2 * a.key_heads + a.value_heads)
    source, taps = a.qkvz + row * a.qkvz_stride + head * size, a.taps + head * size
    for token in range(count):
        new = source + token * a.qkvz_stride
        old = new - a.qkvz_stride if token >= 1 else before + 2 * size
        older = new - 2 * a.qkvz_stride if token >= 2 else before + (token + 1) * size
        oldest = new - 3 * a.qkvz_stride if token >= 3 else before + token * size
        for i in range(0, size, 4 * WIDTH):
            prefetch(new + i + AHEAD * a.qkvz_stride)
            x = load(float32, oldest + i, WIDTH) * load(float32, taps + i, WIDTH)
            x = fma(load(float32, older + i, WIDTH), load(float32, taps + tap_bytes + i, WIDTH), x)
            x = fma(load(float32, old + i, WIDTH), load(float32, taps + 2 * tap_bytes + i, WIDTH), x)
            x = fma(load(float32, new + i, WIDTH), load(float32, taps + 3 * tap_bytes + i, WIDTH), x)
            store(target + token * size + i, x * sigmoid(x))
    for token in range(count - HISTORY, count):
        kept = source + token * a.qkvz_stride if token >= 0 else before + (token + HISTORY) * size
        read_row(after + (token - count + HISTORY) * size, a.dims, kept, F32, 4, a.dims)


@helper
def _set_lengths(start: int, count: int, dims: int, length: float) -> None:
    for at in range(start, start + 4 * count * dims, 4 * dims):
        squares = zeros(float32, 1, 1, WIDTH)
        for i in range(at, at + 4 * dims, 4 * WIDTH):
            squares = fma(load(float32, i, WIDTH), load(float32, i, WIDTH), squares)
        factor = float32(length / math.sqrt(sum_of(squares) + UNIT_EPS))
        for i in range(at, at + 4 * dims, 4 * WIDTH):
            store(i, load(float32, i, WIDTH) * factor)


@inline
def _rates(a: Recurrence, target: int, head: int, row: int, count: int) -> None:
    """For each token, the share of the matrix that is kept and the strength of its change."""
    decay, bias = get(float32, a.decay + 4 * head), get(float32, a.decay_bias + 4 * head)
    for token in range(count):
        at = a.rates + (row + token) * a.rates_stride + 4 * head
        alpha = get(float32, at) + bias
        exponent = decay * (alpha if alpha > 20 else math.log1p(math.exp(alpha)))
        put(float32, target + 8 * token, float32(0) if exponent < FORGOTTEN else math.exp(exponent))
        store(target + 8 * token + 4, sigmoid(load(float32, at + 4 * a.value_heads, 1)))


@helper
def _recur(dims: int, count: int, q: int, k: int, v: int, rates: int, before: int, after: int) -> None:
    """One strip, from `before` to `after`. The results replace the values at `v`."""
    size, row_bytes = 4 * dims, 4 * STRIP
    recalled = zeros(float32, 1, 1, STRIP)
    for i in range(dims):
        for line in range(0, row_bytes, 64):
            prefetch(before + (i + 16) * row_bytes + line)
        recalled = fma(load(float32, before + i * row_bytes, STRIP), get(float32, k + 4 * i), recalled)
    for token in range(count):
        kept, strength = get(float32, rates + 8 * token), get(float32, rates + 8 * token + 4)
        change = (load(float32, v, STRIP) - recalled * kept) * strength
        result = recalled = zeros(float32, 1, 1, STRIP)
        following = k + size if token + 1 < count else k
        for i in range(dims):
            row = fma(change, get(float32, k + 4 * i), load(float32, before + i * row_bytes, STRIP) * kept)
            store(after + i * row_bytes, row)
            if count == 1:  # decoding waits for memory, so fetch the next strip meanwhile
                for line in range(0, row_bytes, 64):
                    prefetch(before + (dims + i) * row_bytes + line)
            result = fma(row, get(float32, q + 4 * i), result)
            recalled = fma(row, get(float32, following + 4 * i), recalled)
        store(v, result)
        q, k, v, before = q + size, following, v + size, after


@inline
def _finish(a: Recurrence, results: int, head: int, row: int, count: int) -> None:
    size = 4 * a.dims
    for token in range(count):
        at, out = results + token * size, a.out + (row + token) * a.out_stride + head * size
        gates = a.qkvz + (row + token) * a.qkvz_stride + (2 * a.key_heads + a.value_heads + head) * size
        apply_rms_norm(at, a.dims, a.gain, a.eps)
        for i in range(0, size, 4 * WIDTH):
            prefetch(gates + i + AHEAD * a.qkvz_stride)
            z = load(float32, gates + i, WIDTH)
            store(out + i, load(float32, at + i, WIDTH) * z * sigmoid(z))


def delta_net() -> Kernel:
    def kernel(arguments: int, first: int, end: int, scratch: int) -> None:
        a = read(Recurrence, arguments)
        size = 4 * a.dims
        q, k, v, rates = (
            scratch,
            scratch + CHUNK * size,
            scratch + 2 * CHUNK * size,
            scratch + 3 * CHUNK * size,
        )
        for unit in range(first, end):
            head, index = divmod(unit, a.segment_count)
            segment, key_head = read(SegmentEntry, a.segments + 32 * index), head // a.run % a.key_heads
            before = segment.state_in + a.layer + head * a.head_bytes
            after = segment.state_out + a.layer + head * a.head_bytes
            for row in range(segment.first, segment.end, CHUNK):
                count = min(CHUNK, segment.end - row)
                for part in range(3):
                    own, history = head if part == 2 else key_head, (a.dims + part * HISTORY) * size
                    target = scratch + part * CHUNK * size
                    _convolve(
                        a, target, part * a.key_heads + own, row, count, before + history, after + history
                    )
                _set_lengths(q, count, a.dims, 1 / math.sqrt(a.dims))
                _set_lengths(k, count, a.dims, 1.0)
                _rates(a, rates, head, row, count)
                for column in range(0, a.dims, STRIP):
                    strip = column * size
                    _recur(a.dims, count, q, k, v + 4 * column, rates, before + strip, after + strip)
                _finish(a, v, head, row, count)
                before = after

    return kernel
