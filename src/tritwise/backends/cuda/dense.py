"""Float weights: y[B, M, N] = x[B, M, K] @ w[Bw, N, K].T, where input batch i uses weight batch i // (B / Bw).

Few rows   Up to four share one pass over the weights. Every sum is spelled out, as a chain of fused
           multiply-adds in each lane and then a tree across lanes, so a row's bits depend neither on the other
           rows nor on how the compiler lays the tile out.
Many rows  Tensor cores. Operands of one 16-bit type go in as they are; against bfloat16 weights x is cut
           into three bfloat16 limbs; any other pair takes three TF32 products. Each block's sum is added in
           float32, since tensor cores cut long sums short.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above
from tritwise.backends.cuda.norm import norm
from tritwise.backends.cuda.operands import (
    Epilogue,
    Source,
    Target,
    finish,
    inverse_rms,
    offset,
    tile_position,
)
from tritwise.backends.cuda.rounding import top_limb

MAX_VECTOR_ROWS = 4


@triton.jit
def _quarters(quads: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(quads, (quads.shape[0], quads.shape[1], 2, 2)))
    return tl.split(even) + tl.split(odd)


@triton.jit
def _tree_sum(values: tl.tensor) -> tl.tensor:
    """Sums of rows as [rows, 1]. Adding two numbers has only one order."""
    if values.shape[1] > 1:
        total = _tree_sum(tl.sum(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)), 2))
    else:
        total = values
    return total


@triton.jit
def dense_gemv_kernel(
    w: tl.tensor,
    w_strides: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    batch_strides: tl.tuple,
    sharing: tl.tensor,
    n_count: tl.tensor,
    k_count: tl.tensor,
    M: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    tiles = tl.cdiv(n_count, BLOCK_N)
    batch, first_n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    n = tl.minimum(first_n + tl.arange(0, BLOCK_N), n_count - 1)[:, None, None]
    w += offset(batch // sharing, w_strides[0]) + offset(n, w_strides[1])
    x = source.x + offset(batch, batch_strides[0])
    lane = 4 * tl.arange(0, LANES)[None, :, None] + tl.arange(0, 4)[None, None, :]
    sums, squares = (tl.zeros((BLOCK_N, LANES), tl.float32),) * M, (tl.zeros((1, LANES, 4), tl.float32),) * M
    ptx.wait(HOPPER)
    for first in range(0, k_count, 4 * LANES * UNROLL):
        tile = ()
        for step in tl.static_range(UNROLL):
            k = first + 4 * LANES * step + lane
            tile += (tl.load(w + offset(k, w_strides[2]), k < k_count, 0.0),)
        for step in tl.static_range(UNROLL):
            k = first + 4 * LANES * step + lane
            weights, new_sums, new_squares = _quarters(tile[step].to(tl.float32)), (), ()
            for m in tl.static_range(M):
                at = x + offset(m, source.row_stride) + offset(k, source.stride)
                row, total = tl.load(at, k < k_count, 0.0).to(tl.float32), sums[m]
                new_squares += (squares[m] + row * row,)
                if source.gain is not None:
                    row *= tl.load(source.gain + k, k < k_count, 0.0)
                values = _quarters(tl.broadcast_to(row, (BLOCK_N, LANES, 4)))
                for i in tl.static_range(4):
                    total = tl.fma(weights[i], values[i], total)
                new_sums += (total,)
            sums, squares = new_sums, new_squares
    for m in tl.static_range(M):
        y = _tree_sum(sums[m])
        if source.gain is not None:
            y *= inverse_rms(tl.sum(tl.sum(squares[m], 2)), k_count, source.eps)
        finish(y, target, offset(batch, batch_strides[1]), first_n, m, n_count, M, EPILOGUE)


@triton.jit(do_not_specialize=["m_count"])
def dense_gemm_kernel(
    w: tl.tensor,
    w_strides: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    batch_strides: tl.tuple,
    sharing: tl.tensor,
    n_count: tl.tensor,
    k_count: tl.tensor,
    m_count: tl.tensor,
    wanted: tl.tensor,
    EPILOGUE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """`wanted` is None, or a flag for each row of w and then of x: only tiles with a flag set are done."""
    ptx.release(HOPPER)
    tiles = tl.cdiv(n_count, BLOCK_N) * tl.cdiv(m_count, BLOCK_M)
    batch = tl.program_id(0) // tiles
    first_n, first_m = tile_position(tl.program_id(0) % tiles, n_count, m_count, BLOCK_N, BLOCK_M)
    n, m = first_n + tl.arange(0, BLOCK_N)[:, None], first_m + tl.arange(0, BLOCK_M)[None, :]
    w += offset(batch // sharing, w_strides[0]) + offset(n, w_strides[1])
    x = source.x + offset(batch, batch_strides[0]) + offset(m, source.row_stride)
    ptx.wait(HOPPER)
    if wanted is not None and not any_flagged(wanted, n, m, n_count, m_count):
        return
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, k_count, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        weights = tl.load(w + offset(k, w_strides[2])[None, :], (n < n_count) & (k < k_count)[None, :], 0.0)
        values = tl.load(x + offset(k, source.stride)[:, None], (m < m_count) & (k < k_count)[:, None], 0.0)
        if weights.dtype == values.dtype and weights.dtype != tl.float32:
            sums = tl.dot(weights, values, sums)
        elif weights.dtype == tl.bfloat16:
            high, rest = top_limb(values.to(tl.float32))
            middle, rest = top_limb(rest)
            sums += tl.dot(weights, high, tl.dot(weights, middle, tl.dot(weights, rest.to(tl.bfloat16))))
        else:
            sums = tl.dot(weights.to(tl.float32), values.to(tl.float32), sums, input_precision="tf32x3")
    finish(sums, target, offset(batch, batch_strides[1]), first_n, first_m, n_count, m_count, EPILOGUE)


@triton.jit
def any_flagged(flags: tl.tensor, n: tl.tensor, m: tl.tensor, n_count: tl.tensor, m_count: tl.tensor) -> tl.tensor:
    return tl.max(tl.load(flags + n, n < n_count, 0)) + tl.max(tl.load(flags + n_count + m, m < m_count, 0)) > 0


def dense_product(gpu: Gpu, source: Source, w: torch.Tensor, target: Target, epilogue: Epilogue = "store") -> None:
    """The operands have two axes each, or three, or x and y have three and w two."""
    m, n = source.x.shape[-2], w.shape[-2]
    if m <= MAX_VECTOR_ROWS:
        batches, arguments = _arguments(source, w, target)
        block_n, lanes, unroll, warps = vector_tile(n, w.shape[-1])
        grid = (batches * ceil_div(n, block_n),)
        gpu.launch(dense_gemv_kernel, grid, *arguments, m, epilogue, block_n, lanes, unroll, num_warps=warps)
        return
    if source.gain is not None:
        assert source.eps is not None
        normed = torch.empty_like(source.x)
        norm(gpu, source.x, source.gain, None, source.eps, False, normed)
        source = Source.of(normed)
    large = ceil_div(n, 128) * ceil_div(m, 128) >= gpu.processors
    dense_gemm(gpu, source, w, target, epilogue, 128 if large and m > 64 else 64, min(max(power_above(m), 16), 128 if large else 64))


def vector_tile(n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, lanes along K, loads in flight and warps. They fix the order of the sums, so M has no say."""
    return (8, 32, 1, 1) if k <= 128 else (4, 128, 2, 4)


def dense_gemm(
    gpu: Gpu,
    source: Source,
    w: torch.Tensor,
    target: Target,
    epilogue: Epilogue,
    block_n: int,
    block_m: int,
    wanted: torch.Tensor | None = None,
) -> None:
    batches, arguments = _arguments(source, w, target)
    m, n = source.x.shape[-2], w.shape[-2]
    block_k = 64 if w.element_size() == 2 and (block_m < 128 or source.x.dtype == w.dtype) else 32
    grid = (batches * ceil_div(n, block_n) * ceil_div(m, block_m),)
    tile = block_n, block_m, block_k
    stages = 3 if gpu.shared_bytes > 128 << 10 else 2
    gpu.launch(dense_gemm_kernel, grid, *arguments, m, wanted, epilogue, *tile, num_warps=block_n // 16, num_stages=stages)


def _arguments(source: Source, w: torch.Tensor, target: Target) -> tuple[int, tuple]:
    x, y = source.x, target.y
    batches, batch_strides = (len(x), (x.stride(0), y.stride(0))) if x.ndim == 3 else (1, (0, 0))
    w_strides, sharing = (w.stride(), batches // len(w)) if w.ndim == 3 else ((0, *w.stride()), 1)
    return batches, (w, w_strides, source, target, batch_strides, sharing, *w.shape[-2:])
