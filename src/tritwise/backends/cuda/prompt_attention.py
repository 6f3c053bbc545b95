"""Attention for any step.

One launch stores the step's keys and values. In a second, a program takes a run of tokens of one sequence,
and walks its pages.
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
from tritwise.backends.cuda.gpu import Gpu, constants, power_above


@triton.jit
def store_kernel(
    layer: tl.tuple,
    words: tl.tensor,
    qkv: tl.tensor,
    A: tl.constexpr,
    HEADS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    row, head = tl.program_id(0), tl.arange(0, HEADS)[:, None]
    position, table = read_row(words, row)
    rotation, distance = turn_factors(layer.keys, position, A), tl.load(table + position // PAGE)
    ptx.wait(HOPPER)
    live = (head < A.kv_heads) & (position >= 0)
    store_own(layer, qkv + row * A.row_width, distance, head, live, live, position, rotation, A)


@triton.jit(do_not_specialize_on_alignment=["tiles"])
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
    start, table = read_row(words, first_row)
    index = tl.arange(0, ROWS)[:, None]
    token, head = index // A.group, kv_head * A.group + index % A.group
    rotation = turn_factors(layer.queries, start + token, A)
    ptx.wait(HOPPER)
    if count == 0:
        return
    heads = qkv + (first_row + token) * A.row_width + head * A.dim
    q = scaled_queries(load_turned(heads, token < count, layer.queries, rotation, A), A)
    state = nothing_seen(ROWS, BLOCK, A)
    tl.assume(start + count > 0)
    for first in range(0, start + count, BLOCK):
        block = load_cache(layer, table, kv_head, first, start + count, BLOCK, A)
        state = attend(q, block, first + tl.arange(0, BLOCK)[None, :] <= start + token, state)
    result = state[2] * (1 / tl.sum(state[1], 1, keep_dims=True))
    write_result(
        out, qkv, first_row + token, head, tl.arange(0, A.block_d)[None, :], result, token < count, A
    )


def attend_prompts(
    gpu: Gpu,
    heads: Heads,
    layer: Layer,
    words: torch.Tensor,
    tiles: torch.Tensor,
    qkv: torch.Tensor,
    out: torch.Tensor,
) -> None:
    shape = constants(heads)
    gpu.launch(store_kernel, (len(qkv),), layer, words, qkv, shape, power_above(heads.kv_heads), num_warps=4)
    grid = heads.kv_heads, len(tiles) // 2
    arguments = layer, words, tiles, qkv, out, shape, heads.tile_rows, heads.block
    gpu.launch(prompt_kernel, grid, *arguments, num_warps=4, num_stages=3 if gpu.hopper else 2)
