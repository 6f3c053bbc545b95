"""Attention for a step in which every row is a sequence of its own.

A program has its first block of the cache in hand before the row's own vectors exist, and stores those
itself. A short context takes one launch. A long one is dealt out to several programs, and a second launch
merges their results, which on an H100 takes half as long as leaving that to the last program to finish.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.attention import (
    PAGE,
    Heads,
    Layer,
    attend,
    load_cache,
    load_turned,
    nothing_seen,
    read_row,
    scaled_queries,
    store_own,
    turn_factors,
    write_result,
)
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants, power_above

MERGED = tl.constexpr(8)  # dimensions of a head that one warp merges
MAX_SPLITS = 64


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
    """Split 0 also takes the row's own position.

    `parts` is [rows, heads, SPLITS, BLOCK_D + 4]: a split's result, then the log of its total weight.
    """
    ptx.release(HOPPER)
    ROWS: tl.constexpr = max(16, A.block_g)
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, table = read_row(words, row)
    start = split * _share(position, FIRST, SPLITS)
    end = tl.minimum(start + _share(position, FIRST, SPLITS), position)
    if position < 0 or (split > 0 and start >= position):  # never row 0's split 0, so some program waits
        return
    block = load_cache(layer, table, kv_head, start, end, FIRST, A)
    distance = tl.load(table + position // PAGE)
    q_rotation, k_rotation = turn_factors(layer.queries, position, A), turn_factors(layer.keys, position, A)
    member = tl.arange(0, ROWS)[:, None]
    own_row, head, live = qkv + row * A.row_width, kv_head * A.group + member, member < A.group
    ptx.wait(HOPPER)

    q = scaled_queries(load_turned(own_row + head * A.dim, live, layer.queries, q_rotation, A), A)
    copies = kv_head + 0 * member  # one for each query, so that they need no trip through shared memory
    owned = live & (split == 0)
    key, value = store_own(layer, own_row, distance, copies, owned, member == 0, position, k_rotation, A)
    top, weights, mixed = nothing_seen(ROWS, FIRST, A)
    top = tl.where(split == 0, tl.sum(q.to(tl.float32) * key, 1, keep_dims=True), top)
    state = top, _as_weights(tl.where(split == 0, 1.0, 0.0), ROWS, FIRST), mixed + value
    top, weights, mixed = attend(q, block, start + tl.arange(0, FIRST)[None, :] < end, state)
    total = tl.sum(weights, 1, keep_dims=True)
    if start + FIRST < end:
        later = top, _as_weights(total, ROWS, BLOCK), mixed
        for first in range(start + FIRST, end, BLOCK):
            visible = first + tl.arange(0, BLOCK)[None, :] < end
            later = attend(q, load_cache(layer, table, kv_head, first, end, BLOCK, A), visible, later)
        top, total, mixed = later[0], tl.sum(later[1], 1, keep_dims=True), later[2]

    d = tl.arange(0, A.block_d)[None, :]
    if SPLITS == 1:
        write_result(out, qkv, row, head, d, mixed * (1 / total), live, A)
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
    position, _ = read_row(words, row)
    live = (split * _share(position, FIRST, SPLITS) < position) | (split == 0)
    parts += ((row * A.heads + head) * SPLITS + split) * (A.block_d + 4)
    d = tl.program_id(2) * MERGED + tl.arange(0, MERGED)[None, :]
    ptx.wait(HOPPER)
    results = ptx.load(parts + d, live)
    logs = tl.where(live, ptx.load(tl.broadcast_to(parts + A.block_d, results.shape), live), -1e38)
    weights = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
    merged = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    write_result(out, qkv, row, head, d, merged, position >= 0, A)


def attend_decoding(
    gpu: Gpu,
    heads: Heads,
    layer: Layer,
    words: torch.Tensor,
    long: bool,
    qkv: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Unless `long`, no row has more than `heads.first_block` positions before it."""
    rows, shape = len(qkv), constants(heads)
    first = heads.first_block if long else heads.block
    splits = min(max(1, 2 * gpu.processors // (rows * heads.kv_heads)), MAX_SPLITS) if long else 1
    parts = gpu.empty(rows, heads.heads, splits, heads.block_d + 4) if splits > 1 else None
    arguments: tuple = layer, words, qkv, out, parts, shape, first, heads.block, splits
    grid = heads.kv_heads, rows, splits
    gpu.launch(decode_kernel, grid, *arguments, num_warps=4, num_stages=3 if gpu.hopper else 2)
    if parts is not None:
        arguments = words, qkv, out, parts, shape, first, splits, power_above(splits)
        grid = heads.heads, rows, ceil_div(heads.dim, MERGED.value)
        gpu.launch(merge_kernel, grid, *arguments, num_warps=1)
