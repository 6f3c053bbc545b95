"""The op `plan.DeltaNet`, in three launches.

Convolve  All rows at once: the convolution, SiLU, queries and keys scaled to length 1, and the two rates.
Recur     The columns of a head's matrix do not affect each other. So a program keeps a slice of them in
          registers, and walks a segment's tokens with the next few ones' vectors already loaded.
Gate      All rows at once: the norm of each head, times silu(z).

A layer's share of a state is its matrices, as [value heads, slices, a thread's values, SLICE, lanes], and
then the last three inputs of the convolution.
"""

# Kernels grow tuples, which Triton cannot unpack.
# mypy: disable-error-code="assignment,var-annotated"

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise import plan
from tritwise.backends.cuda import message, ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants, power_above
from tritwise.backends.cuda.operands import inverse_rms
from tritwise.backends.cuda.slabs import locate

SLICE = tl.constexpr(16)  # columns
LANES = tl.constexpr(8)  # threads that share a column
TOKENS_AHEAD = 3  # as many as fit in REGISTERS
REGISTERS = 168  # so that three programs fit on a processor
HISTORY = tl.constexpr(plan.CONVOLUTION_TAPS - 1)
UNIT_EPS = tl.constexpr(plan.UNIT_EPS)


@dataclass(frozen=True)
class Sizes:
    key_heads: int
    value_heads: int
    run: int
    dim: int
    width: int
    channels: int


class Recurrence(NamedTuple):
    origin: torch.Tensor  # of the states
    start: int  # of this layer in a state
    eps: float
    taps: torch.Tensor
    decay: torch.Tensor
    decay_bias: torch.Tensor
    gain: torch.Tensor


@triton.jit
def _state(layer: tl.tuple, word: tl.tensor) -> tl.tensor:
    return locate(layer.origin, tl.load(word)) + layer.start


@triton.jit
def _input(
    layer: tl.tuple, segment: tl.tensor, qkvz: tl.tensor, row: tl.tensor, channel: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """The convolution's input at a row, which comes from the state if it lies before the segment."""
    index, live = row - tl.load(segment + message.FIRST_ROW), channel < D.channels
    history = _state(layer, segment + message.STATE_IN) + D.width * D.dim + (HISTORY + index) * D.channels
    remembered = tl.load(history + channel, live & (index < 0) & (tl.load(segment + message.FRESH) == 0), 0.0)
    return remembered + tl.load(qkvz + row * (D.channels + D.width) + channel, live & (index >= 0), 0.0)


@triton.jit(do_not_specialize_on_alignment=["segments"])
def convolve_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    segments: tl.tensor,
    qkvz: tl.tensor,
    rates: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """`factors` [rows, value heads, 2] gets what a matrix fades by, and the strength of its update."""
    ptx.release(HOPPER)
    head, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = head * D.dim + tl.arange(0, D.dim)[None, :]
    segment = segments + tl.load(words + row * message.ROW_WORDS + message.SEGMENT) * message.SEGMENT_WORDS
    taps = ()
    for tap in tl.static_range(HISTORY + 1):
        taps += (tl.load(layer.taps + tap * D.channels + channel),)
    ptx.wait(HOPPER)
    y = tl.zeros((ROWS, D.dim), tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        y += taps[tap] * _input(layer, segment, qkvz, row - HISTORY + tap, channel, D)
    own = head - 2 * D.key_heads
    if own >= 0:
        rate, pair = rates + row * 2 * D.value_heads + own, factors + (row * D.value_heads + own) * 2
        alpha, beta = tl.load(rate) + tl.load(layer.decay_bias + own), tl.load(rate + D.value_heads)
        tl.store(pair, tl.exp(tl.load(layer.decay + own) * _softplus(alpha)))
        tl.store(pair + 1, tl.sigmoid(beta))
    y *= tl.sigmoid(y)
    if own < 0:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + UNIT_EPS)
        y *= tl.where(head < D.key_heads, D.dim**-0.5, 1.0)
    tl.store(mixed + row * D.channels + channel, y)


@triton.jit
def _token(mixed: tl.tensor, factors: tl.tensor, row: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """Each lane's part of a row's query and key, the slice of its value, and its factors."""
    head, lane = tl.program_id(1), tl.arange(0, LANES)[None, :]
    column = tl.program_id(0) * SLICE + tl.arange(0, SLICE)[:, None]
    mixed += row * D.channels
    query, q, k = mixed + head // D.run % D.key_heads * D.dim + 4 * lane, (), ()
    for first in tl.static_range(0, D.dim, 4 * LANES):
        q += ptx.load_words(query + first, lane >= 0, False)
        k += ptx.load_words(query + D.key_heads * D.dim + first, lane >= 0, False)
    factors += (row * D.value_heads + head) * 2
    value = ptx.load(mixed + (2 * D.key_heads + head) * D.dim + column, column >= 0)
    return q, k, value, tl.load(factors), tl.load(factors + 1)


@triton.jit
def _times(vector: tl.tuple, memory: tl.tuple) -> tl.tensor:
    """As [SLICE, 1]. Four sums make the chains of additions short."""
    sums = ()
    for i in tl.static_range(len(memory)):
        term = vector[i].to(tl.float32, bitcast=True) * memory[i]
        sums += (term if i < 4 else sums[i - 4] + term,)
    LAST: tl.constexpr = len(memory) - 4
    return tl.sum((sums[LAST] + sums[LAST + 1]) + (sums[LAST + 2] + sums[LAST + 3]), 1, keep_dims=True)


@triton.jit(do_not_specialize_on_alignment=["segments"])
def recur_kernel(
    layer: tl.tuple,
    segments: tl.tensor,
    qkvz: tl.tensor,
    mixed: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    CHANNELS: tl.constexpr,
    AHEAD: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Each of a segment's programs also moves CHANNELS of the convolution's last inputs to the new state."""
    ptx.release(HOPPER)
    head, segment = tl.program_id(1), segments + tl.program_id(2) * message.SEGMENT_WORDS
    first = tl.load(segment + message.FIRST_ROW).to(tl.int32)
    end = first + tl.load(segment + message.COUNT).to(tl.int32)
    if end == first:  # never segment 0, so some program waits
        return
    share = head * (D.dim // SLICE) + tl.program_id(0)
    column, lane = tl.arange(0, SLICE)[:, None], tl.arange(0, LANES)[None, :]
    inside = share * D.dim * SLICE + column * LANES + lane
    before, after = _state(layer, segment + message.STATE_IN), _state(layer, segment + message.STATE_OUT)
    memory, goes_on = (), tl.load(segment + message.FRESH) == 0
    for i in tl.static_range(D.dim // LANES):
        memory += (ptx.load(before + inside + i * SLICE * LANES, goes_on),)
    out += head * D.dim + tl.program_id(0) * SLICE + column
    ptx.wait(HOPPER)

    tokens = ()
    for ahead in tl.static_range(AHEAD):
        tokens += (_token(mixed, factors, tl.minimum(first + ahead, end - 1), D),)
    channel, last = share * CHANNELS + tl.arange(0, CHANNELS), ()
    for age in tl.static_range(HISTORY):
        last += (_input(layer, segment, qkvz, end - HISTORY + age, channel, D),)
    for start in range(first, end, AHEAD):
        following = ()
        for ahead in tl.static_range(AHEAD):
            row, token = start + ahead, tokens[ahead]
            fade, strength = tl.where(row < end, token[3], 1.0), tl.where(row < end, token[4], 0.0)
            change, changed = strength * (token[2] - fade * _times(token[1], memory)), ()
            for i in tl.static_range(len(memory)):
                changed += (tl.fma(token[1][i].to(tl.float32, bitcast=True), change, fade * memory[i]),)
            memory = changed
            ptx.store(out + row * D.width, _times(token[0], memory), (lane == 0) & (row < end), False)
            following += (_token(mixed, factors, tl.minimum(row + AHEAD, end - 1), D),)
        tokens = following
    for i in tl.static_range(len(memory)):
        ptx.store(after + inside + i * SLICE * LANES, memory[i], lane >= 0, False)
    for age in tl.static_range(HISTORY):
        tl.store(after + D.width * D.dim + age * D.channels + channel, last[age], channel < D.channels)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def gate_kernel(
    layer: tl.tuple,
    qkvz: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    row, d = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, D.dim)[None, :]
    column, gain = tl.program_id(0) * D.dim + d, tl.load(layer.gain + d)
    ptx.release(HOPPER)
    ptx.wait(HOPPER)
    y = tl.load(out + row * D.width + column)
    z = tl.load(qkvz + row * (D.channels + D.width) + D.channels + column)
    y *= inverse_rms(tl.sum(y * y, 1, keep_dims=True), D.dim, layer.eps) * gain
    tl.store(out + row * D.width + column, y * z * tl.sigmoid(z))


def delta_net(
    gpu: Gpu,
    op: plan.DeltaNet,
    layer: Recurrence,
    words: torch.Tensor,
    segments: torch.Tensor,
    qkvz: torch.Tensor,
    rates: torch.Tensor,
) -> torch.Tensor:
    rows, slices = len(qkvz), op.head_dim // SLICE.value
    sizes = constants(Sizes(op.key_heads, op.value_heads, op.run, op.head_dim, op.width, op.channels))
    mixed, factors = gpu.empty(rows, op.channels), gpu.empty(rows, op.value_heads, 2)
    out, count = gpu.empty(rows, op.width), len(segments) // message.SEGMENT_WORDS.value
    block, warps = (1, 1) if rows % 8 else (8, 4)

    arguments: tuple = layer, words, segments, qkvz, rates, mixed, factors, sizes, block
    gpu.launch(convolve_kernel, (op.channels // op.head_dim, rows // block), *arguments, num_warps=warps)
    channels = power_above(ceil_div(op.channels, slices * op.value_heads))
    arguments = (
        layer,
        segments,
        qkvz,
        mixed,
        factors,
        out,
        sizes,
        channels,
        TOKENS_AHEAD if rows > count else 1,
    )
    options = {"num_warps": 4, "num_stages": 1, "maxnreg": REGISTERS}
    gpu.launch(recur_kernel, (slices, op.value_heads, count), *arguments, **options)
    gpu.launch(gate_kernel, (op.value_heads, rows // block), layer, qkvz, out, sizes, block, num_warps=warps)
    return out
