"""The op `plan.DeltaNet`, in three launches.

Convolve  All rows at once: the convolution, SiLU, and queries and keys scaled to length 1.
Recur     The columns of a head's matrix do not affect each other. So one warp keeps a few of them in
          registers, and walks a segment's tokens with the next one's vectors already loaded.
Gate      All rows at once: the norm of each head, times silu(z).

A layer's share of a state is its matrices, as [value heads, slices, head_dim, SLICE], and then the last
three inputs of the convolution.
"""

# Kernels grow tuples, which Triton cannot unpack.
# mypy: disable-error-code="assignment"
# ruff: noqa: RUF005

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

SLICE = tl.constexpr(8)  # columns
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


@triton.jit
def convolve_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    segments: tl.tensor,
    qkvz: tl.tensor,
    mixed: tl.tensor,
    D: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    head, row = tl.program_id(0), tl.program_id(1)
    channel = head * D.dim + tl.arange(0, D.dim)
    segment = segments + tl.load(words + row * message.ROW_WORDS + message.SEGMENT) * message.SEGMENT_WORDS
    taps = ()
    for tap in tl.static_range(HISTORY + 1):
        taps += (tl.load(layer.taps + tap * D.channels + channel),)
    ptx.wait(HOPPER)
    y = tl.zeros((D.dim,), tl.float32)
    for tap in tl.static_range(HISTORY + 1):
        y += taps[tap] * _input(layer, segment, qkvz, row - HISTORY + tap, channel, D)
    y *= tl.sigmoid(y)
    if head < 2 * D.key_heads:
        y *= tl.rsqrt(tl.sum(y * y) + UNIT_EPS) * tl.where(head < D.key_heads, D.dim**-0.5, 1.0)
    tl.store(mixed + row * D.channels + channel, y)


@triton.jit
def _token(mixed: tl.tensor, rates: tl.tensor, row: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """A row's query, key, slice of the value, alpha and beta, for this program's head."""
    head, d = tl.program_id(1), tl.arange(0, D.dim)[:, None]
    column = tl.program_id(0) * SLICE + tl.arange(0, SLICE)[None, :]
    mixed += row * D.channels
    rates += row * 2 * D.value_heads + head
    query = mixed + head // D.run % D.key_heads * D.dim + d
    key, value = query + D.key_heads * D.dim, mixed + (2 * D.key_heads + head) * D.dim + column
    vectors = ptx.load(query, d >= 0), ptx.load(key, d >= 0), ptx.load(value, column >= 0)
    return vectors + (tl.load(rates), tl.load(rates + D.value_heads))


@triton.jit
def recur_kernel(
    layer: tl.tuple,
    segments: tl.tensor,
    qkvz: tl.tensor,
    rates: tl.tensor,
    mixed: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    CHANNELS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Each of a segment's programs also moves CHANNELS of the convolution's last inputs to the new state."""
    ptx.release(HOPPER)
    head, segment = tl.program_id(1), segments + tl.program_id(2) * message.SEGMENT_WORDS
    first = tl.load(segment + message.FIRST_ROW).to(tl.int32)
    end = first + tl.load(segment + message.COUNT).to(tl.int32)
    if end == first:  # never segment 0, so some program waits
        return
    share, column = head * (D.dim // SLICE) + tl.program_id(0), tl.arange(0, SLICE)[None, :]
    inside = (share * D.dim + tl.arange(0, D.dim)[:, None]) * SLICE + column
    memory = tl.load(
        _state(layer, segment + message.STATE_IN) + inside, tl.load(segment + message.FRESH) == 0, 0.0
    )
    decay, decay_bias = tl.load(layer.decay + head), tl.load(layer.decay_bias + head)
    after = _state(layer, segment + message.STATE_OUT)
    out += head * D.dim + tl.program_id(0) * SLICE + column
    ptx.wait(HOPPER)

    following = _token(mixed, rates, first, D)
    channel, last = share * CHANNELS + tl.arange(0, CHANNELS), ()
    for age in tl.static_range(HISTORY):
        last += (_input(layer, segment, qkvz, end - HISTORY + age, channel, D),)
    for row in range(first, end):
        q, k, v, alpha, beta = following
        following = _token(mixed, rates, tl.minimum(row + 1, end - 1), D)
        memory *= tl.exp(decay * _softplus(alpha + decay_bias))
        memory += k * (tl.sigmoid(beta) * (v - tl.sum(k * memory, 0, keep_dims=True)))
        ptx.store(out + row * D.width, tl.sum(q * memory, 0, keep_dims=True), column >= 0, False)
    tl.store(after + inside, memory)
    for age in tl.static_range(HISTORY):
        tl.store(after + D.width * D.dim + age * D.channels + channel, last[age], channel < D.channels)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def gate_kernel(
    layer: tl.tuple, qkvz: tl.tensor, out: tl.tensor, D: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    row, d = tl.program_id(1), tl.arange(0, D.dim)
    column, gain = tl.program_id(0) * D.dim + d, tl.load(layer.gain + d)
    ptx.release(HOPPER)
    ptx.wait(HOPPER)
    y, z = (
        tl.load(out + row * D.width + column),
        tl.load(qkvz + row * (D.channels + D.width) + D.channels + column),
    )
    y *= inverse_rms(tl.sum(y * y), D.dim, layer.eps) * gain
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
    mixed, out = gpu.empty(rows, op.channels), gpu.empty(rows, op.width)
    grid: tuple[int, ...] = op.channels // op.head_dim, rows
    gpu.launch(convolve_kernel, grid, layer, words, segments, qkvz, mixed, sizes, num_warps=1)
    grid = slices, op.value_heads, len(segments) // message.SEGMENT_WORDS.value
    channels = power_above(ceil_div(op.channels, slices * op.value_heads))
    gpu.launch(recur_kernel, grid, layer, segments, qkvz, rates, mixed, out, sizes, channels, num_warps=1)
    gpu.launch(gate_kernel, (op.value_heads, rows), layer, qkvz, out, sizes, num_warps=1)
    return out
