"""Causal grouped-query attention on the paged cache, with the norms and rotation of queries and keys.

The query heads that share a key head are rows of one tensor-core tile, so the cache is read once for all
of them. Softmax is online, in base 2. A page of the cache holds PAGE_TOKENS positions of every layer, each
as [key heads, keys and values, position, head_dim].

Prompts   One launch stores the step's keys and values. In a second, a program takes a run of tokens of one
          sequence, and walks its pages.
Decoding  One launch while the context is a single block, which a program has in hand before the row's own
          vectors exist. A longer one is dealt out to several programs, and a second launch merges them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise import step
from tritwise.backends.cuda import message, ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants, power_above
from tritwise.backends.cuda.operands import inverse_rms
from tritwise.backends.cuda.slabs import locate
from tritwise.plan import Attention

PAGE = tl.constexpr(step.PAGE_TOKENS)
MERGED = tl.constexpr(8)  # dimensions of a head that one warp merges
MAX_SPLITS = 64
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
        return cls(op.heads, op.kv_heads, op.head_dim, len(op.rope.frequencies), *sizes, op.gated, op.qkv.width)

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
def _rotation(turning: tl.tuple, position: tl.tensor, A: tl.constexpr) -> tl.tuple:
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
def _load_turned(heads: tl.tensor, live: tl.tensor, turning: tl.tuple, rotation: tl.tuple, A: tl.constexpr) -> tl.tensor:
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
def _key_address(layer: tl.tuple, distance: tl.tensor, head: tl.tensor, place: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """Of a place in a page. Its value lies PAGE * dim further on."""
    return locate(layer.origin, distance) + layer.start + (2 * head * PAGE + place) * A.dim


@triton.jit
def _store_own(
    layer: tl.tuple, row: tl.tensor, distance: tl.tensor, head: tl.tensor, live: tl.tensor, stored: tl.tensor, position: tl.tensor, rotation: tl.tuple, A: tl.constexpr
) -> tl.tuple:
    """Return the keys and values of `head` [heads, 1] in a row of qkv, and put the `stored` ones in the cache."""
    d = tl.arange(0, A.block_d)[None, :]
    inside, heads = live & (d < A.dim), row + (A.heads + head) * A.dim
    value = tl.load(heads + A.kv_heads * A.dim + d, inside, 0.0).to(tl.float16)
    key = _load_turned(heads, live, layer.keys, rotation, A).to(tl.float16)
    at = _key_address(layer, distance, head, position % PAGE, A) + d
    tl.store(at, key, inside & stored)
    tl.store(at + PAGE * A.dim, value, inside & stored)
    return key, value


@triton.jit
def _load_cache(
    layer: tl.tuple, table: tl.tensor, head: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, A: tl.constexpr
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
def _write(out: tl.tensor, qkv: tl.tensor, row: tl.tensor, head: tl.tensor, d: tl.tensor, result: tl.tensor, live: tl.tensor, A: tl.constexpr) -> None:
    column, inside = head * A.dim + d, live & (d < A.dim)
    if A.gated:
        result *= tl.sigmoid(tl.load(qkv + (row + 1) * A.row_width - A.heads * A.dim + column, inside))
    tl.store(out + row * A.heads * A.dim + column, result, inside)


@triton.jit
def _attend(q: tl.tensor, block: tl.tuple, visible: tl.tensor, state: tl.tuple) -> tl.tuple:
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
def _nothing_seen(ROWS: tl.constexpr, BLOCK: tl.constexpr, A: tl.constexpr) -> tl.tuple:
    top = tl.full((ROWS, 1), -1e38, tl.float32)
    return top, tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, A.block_d), tl.float32)


@triton.jit
def _scaled(q: tl.tensor, A: tl.constexpr) -> tl.tensor:
    return (q * (1.4426950408889634 / A.dim**0.5)).to(tl.float16)


@triton.jit
def _read_row(words: tl.tensor, row: tl.tensor) -> tl.tuple:
    """A row's position and page table."""
    at = words + row * message.ROW_WORDS
    return tl.load(at + message.POSITION).to(tl.int32), words + tl.load(at + message.TABLE)


@triton.jit
def store_kernel(
    layer: tl.tuple, words: tl.tensor, qkv: tl.tensor, A: tl.constexpr, HEADS: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    ptx.release(HOPPER)
    row, head = tl.program_id(0), tl.arange(0, HEADS)[:, None]
    position, table = _read_row(words, row)
    rotation, distance = _rotation(layer.keys, position, A), tl.load(table + position // PAGE)
    ptx.wait(HOPPER)
    live = (head < A.kv_heads) & (position >= 0)
    _store_own(layer, qkv + row * A.row_width, distance, head, live, live, position, rotation, A)


@triton.jit
def prompt_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    tiles: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    A: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    tiles += 2 * (tl.num_programs(1) - 1 - tl.program_id(1))  # the longest walks start first
    kv_head, first_row, count = tl.program_id(0), tl.load(tiles).to(tl.int32), tl.load(tiles + 1).to(tl.int32)
    start, table = _read_row(words, first_row)
    index = tl.arange(0, ROWS)[:, None]
    token, head = index // A.group, kv_head * A.group + index % A.group
    rotation = _rotation(layer.queries, start + token, A)
    ptx.wait(HOPPER)
    if count == 0:
        return
    heads = qkv + (first_row + token) * A.row_width + head * A.dim
    q = _scaled(_load_turned(heads, token < count, layer.queries, rotation, A), A)
    state = _nothing_seen(ROWS, BLOCK, A)
    tl.assume(start + count > 0)
    for first in range(0, start + count, BLOCK):
        block = _load_cache(layer, table, kv_head, first, start + count, BLOCK, A)
        state = _attend(q, block, first + tl.arange(0, BLOCK)[None, :] <= start + token, state)
    result = state[2] * (1 / tl.sum(state[1], 1, keep_dims=True))
    _write(out, qkv, first_row + token, head, tl.arange(0, A.block_d)[None, :], result, token < count, A)


@triton.jit
def _share(position: tl.tensor, FIRST: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """How many of the positions before a row's own each split takes: whole pages."""
    return tl.maximum(tl.cdiv(position, SPLITS * PAGE) * PAGE, FIRST)


@triton.jit
def decode_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    A: tl.constexpr,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Split 0 also takes the row's own position. BLOCK is None if no row has more than FIRST before it.

    `parts` is [rows, heads, SPLITS, BLOCK_D + 4]: a split's result, then the log of its total weight.
    """
    ptx.release(HOPPER)
    ROWS: tl.constexpr = max(16, A.block_g)
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, table = _read_row(words, row)
    start = split * _share(position, FIRST, SPLITS)
    end = tl.minimum(start + _share(position, FIRST, SPLITS), position)
    if position < 0 or (split > 0 and start >= position):  # never row 0's split 0, so some program waits
        return
    block = _load_cache(layer, table, kv_head, start, end, FIRST, A)
    distance = tl.load(table + position // PAGE)
    q_rotation, k_rotation = _rotation(layer.queries, position, A), _rotation(layer.keys, position, A)
    member = tl.arange(0, ROWS)[:, None]
    own_row, head, live = qkv + row * A.row_width, kv_head * A.group + member, member < A.group
    ptx.wait(HOPPER)

    q = _scaled(_load_turned(own_row + head * A.dim, live, layer.queries, q_rotation, A), A)
    copies = kv_head + 0 * member  # one for each query, so that they need no trip through shared memory
    key, value = _store_own(layer, own_row, distance, copies, live & (split == 0), member == 0, position, k_rotation, A)
    top, weights, mixed = _nothing_seen(ROWS, FIRST, A)
    top = tl.where(split == 0, tl.sum(q.to(tl.float32) * key, 1, keep_dims=True), top)
    state = top, _as_weights(tl.where(split == 0, 1.0, 0.0), ROWS, FIRST), mixed + value
    top, weights, mixed = _attend(q, block, start + tl.arange(0, FIRST)[None, :] < end, state)
    total = tl.sum(weights, 1, keep_dims=True)
    if BLOCK is not None and start + FIRST < end:
        later = top, _as_weights(total, ROWS, BLOCK), mixed
        for first in range(start + FIRST, end, BLOCK):
            visible = first + tl.arange(0, BLOCK)[None, :] < end
            later = _attend(q, _load_cache(layer, table, kv_head, first, end, BLOCK, A), visible, later)
        top, total, mixed = later[0], tl.sum(later[1], 1, keep_dims=True), later[2]

    d = tl.arange(0, A.block_d)[None, :]
    if SPLITS == 1:
        _write(out, qkv, row, head, d, mixed * (1 / total), live, A)
    else:
        parts += ((row * A.heads + head) * SPLITS + split) * (A.block_d + 4)
        tl.store(parts + d, mixed * (1 / total), live)
        tl.store(parts + A.block_d, top + tl.log2(total), live)


@triton.jit
def _as_weights(total: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.where(tl.arange(0, BLOCK)[None, :] == 0, total, tl.zeros((ROWS, BLOCK), tl.float32))


@triton.jit
def merge_kernel(
    words: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    A: tl.constexpr,
    FIRST: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    head, row, split = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)[:, None]
    position, _ = _read_row(words, row)
    live = (split * _share(position, FIRST, SPLITS) < position) | (split == 0)
    parts += ((row * A.heads + head) * SPLITS + split) * (A.block_d + 4)
    d = tl.program_id(2) * MERGED + tl.arange(0, MERGED)[None, :]
    ptx.wait(HOPPER)
    results = ptx.load(parts + d, live)
    logs = tl.where(live, ptx.load(tl.broadcast_to(parts + A.block_d, results.shape), live), -1e38)
    weights = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
    merged = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    _write(out, qkv, row, head, d, merged, position >= 0, A)


def attend_prompts(
    gpu: Gpu, heads: Heads, layer: Layer, words: torch.Tensor, tiles: torch.Tensor, qkv: torch.Tensor, out: torch.Tensor
) -> None:
    shape = constants(heads)
    gpu.launch(store_kernel, (len(qkv),), layer, words, qkv, shape, power_above(heads.kv_heads), num_warps=4)
    grid = heads.kv_heads, len(tiles) // 2
    arguments = layer, words, tiles, qkv, out, shape, heads.tile_rows, heads.block
    gpu.launch(prompt_kernel, grid, *arguments, num_warps=4, num_stages=3 if gpu.hopper else 2)


def attend_decoding(
    gpu: Gpu, heads: Heads, layer: Layer, words: torch.Tensor, long: bool, qkv: torch.Tensor, out: torch.Tensor
) -> None:
    """Unless `long`, no row has more than `heads.first_block` positions before it."""
    rows, shape = len(qkv), constants(heads)
    per, warps, stages, first = TUNE
    first = first or heads.first_block
    splits = min(max(1, per * gpu.processors // (rows * heads.kv_heads)), MAX_SPLITS) if long else 1
    parts = gpu.empty(rows, heads.heads, splits, heads.block_d + 4) if splits > 1 else None
    arguments = layer, words, qkv, out, parts, shape, first, heads.block if long else None, splits
    options = {"num_warps": warps, "num_stages": stages, "maxnreg": 128 if warps == 8 else None}
    gpu.launch(decode_kernel, (heads.kv_heads, rows, splits), *arguments, **options)
    if parts is not None:
        arguments = words, qkv, out, parts, shape, first, splits, power_above(splits)
        gpu.launch(merge_kernel, (heads.heads, rows, ceil_div(heads.dim, MERGED.value)), *arguments, num_warps=1)


TUNE = 2, 8, 3, None
