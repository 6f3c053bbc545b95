"""Float weights: y[B, M, N] = x[B, M, K] @ w[Bw, N, K].T; input batch i uses weight batch i // (B / Bw).

Few rows   Up to four share one pass over the weights. A row's sum is a chain of fused multiply-adds in each
           lane, and then a sum across lanes. No load has a say in the layout, so neither the other rows nor
           their alignment can change a row's bits.
Many rows  Tensor cores. Operands of one 16-bit type go in as they are; against bfloat16 weights x is cut
           into three bfloat16 limbs; any other pair takes three TF32 products. Each block's sum is added in
           float32, since tensor cores cut long sums short.
"""

# Kernels grow tuples, and compare types that are constants.
# mypy: disable-error-code="assignment"
# ruff: noqa: SIM300

from math import gcd

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, Launch, ceil_div, power_above, power_below
from tritwise.backends.cuda.norm import norm
from tritwise.backends.cuda.operands import (
    Epilogue,
    Source,
    Target,
    finish,
    finish_vector,
    inverse_rms,
    offset,
    tile_position,
    vector_rows,
)
from tritwise.backends.cuda.rounding import top_limb

MAX_VECTOR_ROWS = 4


@triton.jit
def _load_eight(
    row: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    k_count: tl.tensor,
    ALIGNED: tl.constexpr,
    ONCE: tl.constexpr,
) -> tl.tuple:
    """Columns k to k + 7 as float32, with zeros past the end. ALIGNED rows are whole runs of 16 bytes."""
    TYPE: tl.constexpr = row.dtype.element_ty
    values = ()
    if not ALIGNED:
        for i in tl.static_range(8):
            values += (ptx.load(row + offset(k + i, stride), k + i < k_count),)
    elif TYPE == tl.float32:
        words = ptx.load_words(row + k, k < k_count, False) + ptx.load_words(row + k + 4, k < k_count, False)
        for i in tl.static_range(8):
            values += (words[i].to(tl.float32, bitcast=True),)
    else:
        words = ptx.load_words(row + k, k < k_count, ONCE)
        for i in tl.static_range(8):
            values += ((words[i // 2] >> i % 2 * 16).to(tl.int16).to(TYPE, bitcast=True).to(tl.float32),)
    return values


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
    ALIGNED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    tiles = tl.cdiv(n_count, BLOCK_N)
    batch, first_n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    w += offset(batch // sharing, w_strides[0])
    w += offset(tl.minimum(first_n + vector_rows(BLOCK_N, EPILOGUE), n_count - 1), w_strides[1])
    x, lane = source.x + offset(batch, batch_strides[0]), 8 * tl.arange(0, LANES)[None, :]
    sums, squares = (tl.zeros((BLOCK_N, LANES), tl.float32),) * M, (tl.zeros((1, LANES), tl.float32),) * M
    ptx.wait(HOPPER)
    for first in range(0, k_count, 8 * LANES * UNROLL):
        tile = ()
        for step in tl.static_range(UNROLL):
            tile += (_load_eight(w, w_strides[2], first + 8 * LANES * step + lane, k_count, ALIGNED, True),)
        for step in tl.static_range(UNROLL):
            k, new_sums, new_squares = first + 8 * LANES * step + lane, (), ()
            if source.gain is not None:
                gains = _load_eight(source.gain, 1, k, k_count, ALIGNED, False)
            for m in tl.static_range(M):
                row = _load_eight(x + offset(m, source.row_stride), source.stride, k, k_count, ALIGNED, False)
                total, square = sums[m], squares[m]
                for i in tl.static_range(8):
                    value = row[i]
                    if source.gain is not None:
                        square, value = tl.fma(value, value, square), value * gains[i]
                    total = tl.fma(tile[step][i], value, total)
                new_sums, new_squares = new_sums + (total,), new_squares + (square,)  # noqa: RUF005
            sums, squares = new_sums, new_squares
    for m in tl.static_range(M):
        y = tl.sum(sums[m], 1, keep_dims=True)
        if source.gain is not None:
            y *= inverse_rms(tl.sum(squares[m], 1, keep_dims=True), k_count, source.eps)
        base = offset(batch, batch_strides[1]) + offset(m, target.row_stride)
        finish_vector(y, target, base, first_n, n_count, LANES, EPILOGUE)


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
def any_flagged(
    flags: tl.tensor, n: tl.tensor, m: tl.tensor, n_count: tl.tensor, m_count: tl.tensor
) -> tl.tensor:
    return (
        tl.max(tl.load(flags + n, n < n_count, 0)) + tl.max(tl.load(flags + n_count + m, m < m_count, 0)) > 0
    )


def dense_product(
    gpu: Gpu, source: Source, w: torch.Tensor, target: Target, epilogue: Epilogue = "store"
) -> Launch:
    """The operands have two axes each, or three, and the last launch is returned."""
    m, n = source.x.shape[-2], w.shape[-2]
    if m <= MAX_VECTOR_ROWS:
        batches, arguments = _arguments(source, w, target)
        *tile, warps = _vector_tile(gpu, m, n, w.shape[-1])
        grid = (batches * ceil_div(n, tile[0]),)
        aligned = _aligned(w) and _aligned(source.x)
        return gpu.launch(dense_gemv_kernel, grid, *arguments, m, epilogue, aligned, *tile, num_warps=warps)
    if source.gain is not None:
        assert source.eps is not None
        normed = torch.empty_like(source.x)
        norm(gpu, source.x, source.gain, None, source.eps, False, normed)
        source = Source.of(normed)
    if m > 64 and ceil_div(n, 128) * ceil_div(m, 128) >= gpu.processors:
        return dense_gemm(gpu, source, w, target, epilogue, 128, 128)
    spread = power_below(m * ceil_div(n, 64) // gpu.processors)  # rows to a tile that leave no processor idle
    return dense_gemm(gpu, source, w, target, epilogue, 64, max(min(spread, power_above(m), 64), 16))


def _aligned(array: torch.Tensor) -> bool:
    *outer, inner = array.stride()
    return inner == 1 and array.data_ptr() % 16 == 0 and gcd(array.shape[-1], *outer) % 8 == 0


def _vector_tile(gpu: Gpu, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, lanes along K, loads in flight and warps. M has no say in the lanes, which order the sums."""
    if n >= 64 * gpu.processors or k <= 512:  # enough rows for each warp to have its own
        return 8, 32, 2, 2
    if k < 4096 and k % 1024:  # more lanes would idle at the end of a row
        return 4, 64, 2, 2
    return (4, 128, 2, 4) if m <= 2 else (8, 128, 1, 4)


def dense_gemm(
    gpu: Gpu,
    source: Source,
    w: torch.Tensor,
    target: Target,
    epilogue: Epilogue,
    block_n: int,
    block_m: int,
    wanted: torch.Tensor | None = None,
) -> Launch:
    batches, arguments = _arguments(source, w, target)
    m, n = source.x.shape[-2], w.shape[-2]
    block_k = 64 if w.element_size() == 2 and (block_m < 128 or source.x.dtype == w.dtype) else 32
    grid = (batches * ceil_div(n, block_n) * ceil_div(m, block_m),)
    tile = block_n, block_m, block_k
    stages = 3 if gpu.shared_bytes > 128 << 10 else 2
    return gpu.launch(
        dense_gemm_kernel,
        grid,
        *arguments,
        m,
        wanted,
        epilogue,
        *tile,
        num_warps=block_n // 16,
        num_stages=stages,
    )


def _arguments(source: Source, w: torch.Tensor, target: Target) -> tuple[int, tuple]:
    x, y = source.x, target.y
    batches, batch_strides = (len(x), (x.stride(0), y.stride(0))) if x.ndim == 3 else (1, (0, 0))
    w_strides, sharing = (w.stride(), batches // len(w)) if w.ndim == 3 else ((0, *w.stride()), 1)
    return batches, (w, w_strides, source, target, batch_strides, sharing, *w.shape[-2:])
