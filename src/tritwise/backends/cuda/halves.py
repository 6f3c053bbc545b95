"""Large float32 products A B on the tensor cores, no less accurate than float32 arithmetic.

Each row of A and column of B is scaled by a power of two and cut into two float16 halves, which hold 22 bits
between them. Three products of halves then run at the float16 rate. Each block's sum is added in float32,
since tensor cores cut long sums short.

Halves keep their 22 bits only down to 2**-17 of the row's largest value. A row is flagged on the device if
over 1/64 of its non-zero values lie below that, or if one is not finite. Tiles with a flagged row or column
are left to `dense_gemm`, which has float32's range.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.dense_gemm import Tile, any_flagged, dense_gemm
from tritwise.backends.cuda.gpu import Gpu, ceil_div
from tritwise.backends.cuda.operands import Epilogue, Source, Target, finish, offset, tile_position
from tritwise.backends.cuda.rounding import half_scale

MIN_SIDE, MIN_WORK = 256, 1 << 30  # the least M, N and K, and their product, for which halves pay
TILE, BLOCK_K = 128, 64


@triton.jit
def halve_kernel(
    source: tl.tuple,
    halves: tl.tensor,
    factors: tl.tensor,
    flags: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padded: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Write rows as `halves` [rows, 2, padded], with the factor that undoes each one's scaling."""
    ptx.release(HOPPER)
    row, lane = (
        tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None],
        tl.arange(0, BLOCK_K)[None, :],
    )
    x, live = source.x + offset(row, source.row_stride), row < rows
    peak = tl.zeros((BLOCK_ROWS, BLOCK_K), tl.float32)
    ptx.wait(HOPPER)
    for first in range(0, columns, BLOCK_K):
        k = first + lane
        peak = ptx.larger(peak, tl.abs(tl.load(x + offset(k, source.stride), live & (k < columns), 0.0)))
    peak = tl.reduce(peak, 1, ptx.larger, keep_dims=True)
    scale, factor = half_scale(peak)
    excess = tl.zeros((BLOCK_ROWS, BLOCK_K), tl.int32)
    for first in range(0, padded, BLOCK_K):
        k = first + lane
        value = tl.load(x + offset(k, source.stride), live & (k < columns), 0.0)
        scaled = value * scale
        excess += tl.where(value == 0, 0, tl.where(tl.abs(scaled) < 2**-3, 63, -1))
        high = scaled.to(tl.float16)
        at = halves + offset(2 * row, padded) + k
        tl.store(at, high, live & (k < padded))
        tl.store(at + padded, (scaled - high.to(tl.float32)).to(tl.float16), live & (k < padded))
    ordinary = (peak == 0) | (peak > 2.0**-45) & (peak < 2.0**75)  # so that two factors' product is a float32
    tl.store(factors + row, factor, live)
    tl.store(flags + row, tl.where(ordinary & (tl.sum(excess, 1, keep_dims=True) <= 0), 0, 1), live)


@triton.jit
def halves_kernel(
    halves: tl.tensor,
    factors: tl.tensor,
    flags: tl.tensor,
    target: tl.tuple,
    n_count: tl.tensor,
    m_count: tl.tensor,
    padded: tl.tensor,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The first three hold B's columns and then A's rows."""
    ptx.release(HOPPER)
    first_n, first_m = tile_position(tl.program_id(0), n_count, m_count, TILE, TILE)
    n = tl.minimum(first_n + tl.arange(0, TILE), n_count - 1)[:, None]
    m = tl.minimum(first_m + tl.arange(0, TILE), m_count - 1)[None, :]
    ptx.wait(HOPPER)
    if any_flagged(flags, n, m, n_count, m_count):
        return
    b = halves + offset(2 * n, padded) + tl.arange(0, BLOCK_K)[None, :]
    a = halves + offset(2 * (n_count + m), padded) + tl.arange(0, BLOCK_K)[:, None]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, padded, BLOCK_K):
        b_high, a_high = tl.load(b + k), tl.load(a + k)
        small = tl.dot(b_high, tl.load(a + padded + k), tl.dot(tl.load(b + padded + k), a_high))
        sums += tl.dot(b_high, a_high, small)
    sums *= tl.load(factors + n) * tl.load(factors + n_count + m)
    finish(sums, target, 0, first_n, first_m, n_count, m_count, EPILOGUE)


def pays(x: Tensor, w: Tensor) -> bool:
    """For x [M, K] and w [N, K]."""
    (m, k), n = x.shape, w.shape[0]
    return min(m, n, k) >= MIN_SIDE and m * n * k >= MIN_WORK and x.dtype is w.dtype is torch.float32


def product(gpu: Gpu, source: Source, w: Tensor, target: Target, epilogue: Epilogue) -> None:
    (m, k), n = source.x.shape, len(w)
    padded = ceil_div(k, BLOCK_K) * BLOCK_K
    halves = gpu.empty(n + m, 2, padded, dtype=torch.float16)
    factors, flags = gpu.empty(n + m), gpu.empty(n + m, dtype=torch.int32)
    for rows, first in (w, 0), (source.x, n):
        block = (1, 4096) if rows.stride(1) == 1 else (16, 512)
        arguments: tuple = (
            Source.of(rows),
            halves[first:],
            factors[first:],
            flags[first:],
            len(rows),
            k,
            padded,
        )
        gpu.launch(halve_kernel, (ceil_div(len(rows), block[0]),), *arguments, *block, num_warps=8)
    grid, stages = (ceil_div(n, TILE) * ceil_div(m, TILE),), min(3, max(2, gpu.shared_bytes >> 16))
    block_k = BLOCK_K if gpu.shared_bytes > 128 << 10 else BLOCK_K // 2
    arguments = halves, factors, flags, target, n, m, padded
    gpu.launch(halves_kernel, grid, *arguments, epilogue, TILE, block_k, num_warps=8, num_stages=stages)
    dense_gemm(gpu, source, w, target, epilogue, Tile(TILE, TILE), flags)
