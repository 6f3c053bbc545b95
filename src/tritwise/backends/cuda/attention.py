"""Causal grouped-query attention on the paged cache, with the norms and rotation of queries and keys.

The query heads that share a key head are rows of one tensor-core tile, so the cache is read once for all
of them. Softmax is online, in base 2. A page of the cache holds PAGE_TOKENS positions of every layer, each
as [key heads, keys and values, position, head_dim].

`prompt_attention` and `decode_attention` are made of the parts here.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise import step
from tritwise.backends.cuda import message, ptx
from tritwise.backends.cuda.gpu import power_above
from tritwise.backends.cuda.operands import inverse_rms
from tritwise.backends.cuda.slabs import locate
from tritwise.plan import Attention

PAGE = tl.constexpr(step.PAGE_TOKENS)
TILE_ROWS = 64


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    dim: int
    pairs: int  # that are turned
    group: int  # query heads to a key head
    block_d: int
    block_g: int
    gated: bool
    row_width: int  # of qkv

    @classmethod
    def of(cls, op: Attention) -> "Heads":
        group = op.heads // op.kv_heads
        sizes = group, max(16, power_above(op.head_dim)), power_above(group)
        return cls(
            op.heads, op.kv_heads, op.head_dim, len(op.rope.frequencies), *sizes, op.gated, op.qkv.width
        )

    @property
    def tile_rows(self) -> int:
        return max(TILE_ROWS, self.block_g)

    @property
    def first_block(self) -> int:
        """Positions that a decoding program loads at its start: 64 KiB of keys and values."""
        return 128 if self.block_d <= 128 else 64

    @property
    def block(self) -> int:
        return self.first_block // 2


class Turning(NamedTuple):
    """What is done to a query or key head: an RMS norm if there is a gain, then the rotation."""

    gain: torch.Tensor | None
    eps: float | None
    frequencies: torch.Tensor
    magnitude: float


class Layer(NamedTuple):
    queries: Turning
    keys: Turning
    origin: torch.Tensor  # of the cache
    start: int  # of this layer in a page


@triton.jit
def _partner(A: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, A.block_d)[None, :]
    return tl.where(d < A.pairs, d + A.pairs, tl.where(d < 2 * A.pairs, d - A.pairs, d))


@triton.jit
def turn_factors(turning: tl.tuple, position: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """What each dimension and its partner are multiplied by."""
    d = tl.arange(0, A.block_d)[None, :]
    turned = d < 2 * A.pairs
    frequency = tl.load(turning.frequencies + tl.where(d < A.pairs, d, d - A.pairs), turned, 0.0)
    sine, cosine = ptx.sine_cosine(ptx.multiply(position.to(tl.float32), frequency))
    own = tl.where(turned, cosine * turning.magnitude, 1.0)
    other = tl.where(turned, tl.where(d < A.pairs, -sine, sine) * turning.magnitude, 0.0)
    if turning.gain is not None:
        own *= tl.load(turning.gain + d, d < A.dim, 0.0)
        other *= tl.load(turning.gain + _partner(A), d < A.dim, 0.0)
    return own, other


@triton.jit
def load_turned(
    heads: tl.tensor, live: tl.tensor, turning: tl.tuple, rotation: tl.tuple, A: tl.constexpr
) -> tl.tensor:
    """`heads` [rows, 1] points at the start of each."""
    d = tl.arange(0, A.block_d)[None, :]
    x = tl.load(heads + d, live & (d < A.dim), 0.0)
    if A.pairs % 4 == 0:
        partner = tl.max_contiguous(tl.multiple_of(_partner(A), (1, 4)), (1, 4))
    else:
        partner = _partner(A)
    y = x * rotation[0] + tl.load(heads + partner, live & (d < A.dim), 0.0) * rotation[1]
    if turning.gain is not None:
        y *= inverse_rms(tl.sum(x * x, 1, keep_dims=True), A.dim, turning.eps)
    return y


@triton.jit
def _key_address(
    layer: tl.tuple, distance: tl.tensor, head: tl.tensor, place: tl.tensor, A: tl.constexpr
) -> tl.tensor:
    """Of a place in a page. Its value lies PAGE * dim further on."""
    return locate(layer.origin, distance) + layer.start + (2 * head * PAGE + place) * A.dim


@triton.jit
def store_own(
    layer: tl.tuple,
    row: tl.tensor,
    distance: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    stored: tl.tensor,
    position: tl.tensor,
    rotation: tl.tuple,
    A: tl.constexpr,
) -> tl.tuple:
    """The keys and values of `head` [heads, 1] in a row of qkv. The `stored` ones go to the cache."""
    d = tl.arange(0, A.block_d)[None, :]
    inside, heads = live & (d < A.dim), row + (A.heads + head) * A.dim
    value = tl.load(heads + A.kv_heads * A.dim + d, inside, 0.0).to(tl.float16)
    key = load_turned(heads, live, layer.keys, rotation, A).to(tl.float16)
    at = _key_address(layer, distance, head, position % PAGE, A) + d
    tl.store(at, key, inside & stored)
    tl.store(at + PAGE * A.dim, value, inside & stored)
    return key, value


@triton.jit
def load_cache(
    layer: tl.tuple,
    table: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
    A: tl.constexpr,
) -> tl.tuple:
    """Keys and values [BLOCK, BLOCK_D] from position `first` on, with zeros from `end` on."""
    place, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, A.block_d)[None, :]
    distance = tl.load(table + first // PAGE, first < end, 0)
    if BLOCK > PAGE:
        distance = tl.where(place < PAGE, distance, tl.load(table + first // PAGE + 1, first + PAGE < end, 0))
    at = _key_address(layer, distance, head, first % PAGE + place % PAGE, A) + d
    inside = (first + place < end) & (d < A.dim)
    return tl.load(at, inside, 0.0), tl.load(at + PAGE * A.dim, inside, 0.0)


@triton.jit
def write_result(
    out: tl.tensor,
    qkv: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    result: tl.tensor,
    live: tl.tensor,
    A: tl.constexpr,
) -> None:
    column, inside = head * A.dim + d, live & (d < A.dim)
    if A.gated:
        result *= tl.sigmoid(tl.load(qkv + (row + 1) * A.row_width - A.heads * A.dim + column, inside))
    tl.store(out + row * A.heads * A.dim + column, result, inside)


@triton.jit
def attend(q: tl.tensor, block: tl.tuple, visible: tl.tensor, state: tl.tuple) -> tl.tuple:
    """Take a block of keys and values into the running top score, weights and weighted sum.

    The weights are summed across the block only at the end, since that needs the warps to meet.
    """
    top, total, mixed = state
    scores = tl.where(visible, tl.dot(q, tl.trans(block[0])), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    weights, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(tl.float16), block[1], mixed * fade)
    return new_top, total * fade + weights, mixed


@triton.jit
def nothing_seen(ROWS: tl.constexpr, BLOCK: tl.constexpr, A: tl.constexpr) -> tl.tuple:
    top = tl.full((ROWS, 1), -1e38, tl.float32)
    return top, tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, A.block_d), tl.float32)


@triton.jit
def scaled_queries(q: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return (q * (1.4426950408889634 / A.dim**0.5)).to(tl.float16)


@triton.jit
def read_row(words: tl.tensor, row: tl.tensor) -> tl.tuple:
    """A row's position and page table."""
    at = words + row * message.ROW_WORDS
    return tl.load(at + message.POSITION).to(tl.int32), words + tl.load(at + message.TABLE)
