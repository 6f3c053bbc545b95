"""Causal grouped-query attention on the paged cache, with the norms and rotation of queries and keys.

The query heads that share a key head are rows of one tensor-core tile, so the cache is read once for all
of them. Softmax is online, in base 2.

Prompts   One launch stores the step's keys and values. In a second, a program takes a run of tokens of one
          sequence, and walks its pages.
Decoding  One launch. A long context is dealt out to several programs, and the last to finish merges their
          results. Each has its first block of the cache in hand before the row's own vectors exist.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise import step
from tritwise.backends.cuda import cache, message, ptx
from tritwise.backends.cuda.gpu import Gpu, constants, power_above, power_below
from tritwise.backends.cuda.operands import arrives_last, inverse_rms
from tritwise.plan import Attention

PAGE = tl.constexpr(step.PAGE_TOKENS)
UNIT = tl.constexpr(cache.UNIT)
MAX_SPLITS = 16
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

    @classmethod
    def of(cls, op: Attention) -> "Heads":
        group = op.heads // op.kv_heads
        sizes = group, max(16, power_above(op.head_dim)), power_above(group)
        return cls(op.heads, op.kv_heads, op.head_dim, len(op.rope.frequencies), *sizes)

    @property
    def tile_rows(self) -> int:
        return max(TILE_ROWS, self.block_g)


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
    return layer.origin + distance * UNIT + layer.start + (2 * head * PAGE + place) * A.dim


@triton.jit
def _store_own(
    layer: tl.tuple, row: tl.tensor, distance: tl.tensor, head: tl.tensor, live: tl.tensor, position: tl.tensor, rotation: tl.tuple, A: tl.constexpr
) -> tl.tuple:
    """Put key heads `head` [heads, 1] of a row of qkv in the cache, and return the keys and values."""
    d = tl.arange(0, A.block_d)[None, :]
    inside, heads = live & (d < A.dim), row + (A.heads + head) * A.dim
    value = tl.load(heads + A.kv_heads * A.dim + d, inside, 0.0).to(tl.float16)
    key = _load_turned(heads, live, layer.keys, rotation, A).to(tl.float16)
    at = _key_address(layer, distance, head, position % PAGE, A) + d
    tl.store(at, key, inside)
    tl.store(at + PAGE * A.dim, value, inside)
    return key, value


@triton.jit
def _load_cache(
    layer: tl.tuple, table: tl.tensor, head: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr, A: tl.constexpr
) -> tl.tuple:
    """Keys and values [BLOCK, BLOCK_D] from position `first` on, with zeros from `end` on."""
    place, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, A.block_d)[None, :]
    if BLOCK > PAGE:
        distance = tl.load(table + first // PAGE + place // PAGE, first + place < end, 0)
    else:
        distance = tl.load(table + first // PAGE, first < end, 0)
    at = _key_address(layer, distance, head, (first + place) % PAGE, A) + d
    inside = (first + place < end) & (d < A.dim)
    return tl.load(at, inside, 0.0), tl.load(at + PAGE * A.dim, inside, 0.0)


@triton.jit
def _attend(q: tl.tensor, block: tl.tuple, visible: tl.tensor, state: tl.tuple) -> tl.tuple:
    """Take a block of keys and values into the running top score, total weight and weighted sum."""
    top, total, mixed = state
    scores = tl.where(visible, tl.dot(q, tl.trans(block[0])), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
    weights, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(tl.float16), block[1], mixed * fade)
    return new_top, total * fade + tl.sum(weights, 1, keep_dims=True), mixed


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, A: tl.constexpr) -> tl.tuple:
    top = tl.full((ROWS, 1), -1e38, tl.float32)
    return top, tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, A.block_d), tl.float32)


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
    qkv += row * (A.heads + 2 * A.kv_heads) * A.dim
    _store_own(layer, qkv, distance, head, (head < A.kv_heads) & (position >= 0), position, rotation, A)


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
    index, d = tl.arange(0, ROWS)[:, None], tl.arange(0, A.block_d)[None, :]
    token, head = index // A.group, kv_head * A.group + index % A.group
    rotation = _rotation(layer.queries, start + token, A)
    ptx.wait(HOPPER)
    if count == 0:
        return
    heads = qkv + ((first_row + token) * (A.heads + 2 * A.kv_heads) + head) * A.dim
    q = _scaled(_load_turned(heads, token < count, layer.queries, rotation, A), A)
    state = _nothing_seen(ROWS, A)
    tl.assume(start + count > 0)
    for first in range(0, start + count, BLOCK):
        block = _load_cache(layer, table, kv_head, first, start + count, BLOCK, A)
        state = _attend(q, block, first + tl.arange(0, BLOCK)[None, :] <= start + token, state)
    at = out + ((first_row + token) * A.heads + head) * A.dim + d
    tl.store(at, state[2] * (1 / state[1]), (token < count) & (d < A.dim))


@triton.jit
def decode_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    qkv: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    A: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Split s takes blocks s, s + splits and so on of the past; split 0 also takes the row's own position."""
    ptx.release(HOPPER)
    ROWS: tl.constexpr = max(16, A.block_g)
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, table = _read_row(words, row)
    splits = tl.where(position <= 2 * BLOCK, 1, tl.minimum(tl.cdiv(position, BLOCK), SPLITS))
    if position < 0 or split >= splits:  # never row 0's split 0, so some program does wait
        return
    first = split * BLOCK
    block = _load_cache(layer, table, kv_head, first, position, BLOCK, A)
    for page in tl.static_range(2):
        _prefetch_page(layer, table, kv_head, first + splits * BLOCK + page * PAGE, position, A, HOPPER)
    distance = tl.load(table + position // PAGE)
    q_rotation, k_rotation = _rotation(layer.queries, position, A), _rotation(layer.keys, position, A)
    member, d = tl.arange(0, ROWS)[:, None], tl.arange(0, A.block_d)[None, :]
    qkv += row * (A.heads + 2 * A.kv_heads) * A.dim
    ptx.wait(HOPPER)

    heads = qkv + (kv_head * A.group + member) * A.dim
    q = _scaled(_load_turned(heads, member < A.group, layer.queries, q_rotation, A), A)
    own = kv_head + tl.zeros((1, 1), tl.int32)
    key, value = _store_own(layer, qkv, distance, own, split == 0, position, k_rotation, A)
    score = tl.sum(q.to(tl.float32) * key, 1, keep_dims=True)
    top, total, mixed = _nothing_seen(ROWS, A)
    state = tl.where(split == 0, score, top), tl.where(split == 0, 1.0, total), mixed + value
    state = _attend(q, block, first + tl.arange(0, BLOCK)[None, :] < position, state)
    for later in range(first + splits * BLOCK, position, splits * BLOCK):
        block = _load_cache(layer, table, kv_head, later, position, BLOCK, A)
        for page in tl.static_range(2):
            _prefetch_page(layer, table, kv_head, later + splits * BLOCK + page * PAGE, position, A, HOPPER)
        state = _attend(q, block, later + tl.arange(0, BLOCK)[None, :] < position, state)

    top, total, mixed = state
    out += (row * A.heads + kv_head * A.group) * A.dim
    if splits == 1:
        tl.store(out + member * A.dim + d, mixed * (1 / total), (member < A.group) & (d < A.dim))
    else:
        team = row * A.kv_heads + kv_head
        parts += team * A.group * SPLITS * (A.block_d + 4)
        at = parts + (member * SPLITS + split) * (A.block_d + 4)
        tl.store(at + d, mixed * (1 / total), member < A.group)
        tl.store(at + A.block_d, top + tl.log2(total), member < A.group)
        if arrives_last(counters + team, splits):
            tl.store(counters + team, 0)
            _merge(parts, splits, out, A, SPLITS)


@triton.jit
def _prefetch_page(
    layer: tl.tuple, table: tl.tensor, head: tl.tensor, first: tl.tensor, end: tl.tensor, A: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    at = _key_address(layer, tl.load(table + first // PAGE, first < end, 0), head, 0, A)
    ptx.prefetch(at, tl.where(first < end, 4 * PAGE * A.dim, 0), HOPPER)


@triton.jit
def _merge(parts: tl.tensor, splits: tl.tensor, out: tl.tensor, A: tl.constexpr, SPLITS: tl.constexpr) -> None:
    """`parts` is [group, SPLITS, BLOCK_D + 4]: each split's result, then the log of its total weight."""
    MEMBERS: tl.constexpr = min(A.block_g, 4)
    split, d = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, A.block_d)[None, None, :]
    for first in range(0, A.group, MEMBERS):
        member = first + tl.arange(0, MEMBERS)[:, None, None]
        at, live = parts + (member * SPLITS + split) * (A.block_d + 4), (member < A.group) & (split < splits)
        results = tl.load(at + d, live, 0.0, cache_modifier=".cg")
        logs = tl.load(at + A.block_d, live, -1e38, cache_modifier=".cg")
        weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
        merged = tl.sum(results * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
        tl.store(out + member * A.dim + d, merged, (member < A.group) & (d < A.dim))


def attend_prompts(
    gpu: Gpu, heads: Heads, layer: Layer, words: torch.Tensor, tiles: torch.Tensor, qkv: torch.Tensor, out: torch.Tensor
) -> None:
    shape = constants(heads)
    gpu.launch(store_kernel, (len(qkv),), layer, words, qkv, shape, power_above(heads.kv_heads), num_warps=4)
    grid, block = (heads.kv_heads, len(tiles) // 2), 64 if heads.block_d <= 128 else 32
    arguments = layer, words, tiles, qkv, out, shape, heads.tile_rows, block
    gpu.launch(prompt_kernel, grid, *arguments, num_warps=4, num_stages=3 if gpu.hopper else 2)


def attend_decoding(
    gpu: Gpu, heads: Heads, layer: Layer, words: torch.Tensor, counters: torch.Tensor, qkv: torch.Tensor, out: torch.Tensor
) -> None:
    """`counters` has a 0 for each row and key head, and is left so."""
    teams = len(qkv) * heads.kv_heads
    splits = min(power_below(gpu.processors // teams), MAX_SPLITS)
    parts = gpu.empty(teams, heads.group, splits, heads.block_d + 4)
    block, warps = decode_tile(heads)
    arguments = layer, words, qkv, out, parts, counters, constants(heads), block, splits
    gpu.launch(decode_kernel, (heads.kv_heads, len(qkv), splits), *arguments, num_warps=warps, num_stages=1, maxnreg=1024 // warps if warps > 4 else None)


def decode_tile(heads: Heads) -> tuple[int, int]:
    return 128 if heads.block_d <= 128 else 64, 8
