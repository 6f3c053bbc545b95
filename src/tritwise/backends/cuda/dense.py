"""Float weights: y[B, M, N] = x[B, M, K] @ w[Bw, N, K].T; input batch i uses weight batch i // (B / Bw).

Up to four rows share one pass over the weights. A row's sum is a chain of fused multiply-adds in each lane,
and then a sum across lanes. No load has a say in the layout, so neither the other rows nor their alignment
can change a row's bits. More rows go to `dense_gemm.py`, as do weights that are few and very long.
"""

# Kernels grow tuples, and compare types that are constants.
# mypy: disable-error-code="assignment"
# ruff: noqa: SIM300

from math import gcd

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.dense_gemm import dense_gemm
from tritwise.backends.cuda.dense_transposed import transposed_gemv
from tritwise.backends.cuda.gpu import Gpu, ceil_div
from tritwise.backends.cuda.norm import norm
from tritwise.backends.cuda.operands import (
    Epilogue,
    Source,
    Target,
    batched,
    finish_vector,
    inverse_rms,
    offset,
    vector_rows,
)
from tritwise.backends.cuda.tiles import MAX_VECTOR_ROWS

WIDE = tl.constexpr(256)  # lanes, where there are so few rows that each must be read at one go
MAX_LONE_COLUMNS = 16384  # that one program walks while most processors idle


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
    if LANES == WIDE:  # these few programs leave room
        ptx.release(HOPPER)
    tiles = tl.cdiv(n_count, BLOCK_N)
    batch, first_n = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK_N
    w += offset(batch // sharing, w_strides[0])
    w += offset(tl.minimum(first_n + vector_rows(BLOCK_N, EPILOGUE), n_count - 1), w_strides[1])
    x, lane = source.x + offset(batch, batch_strides[0]), 8 * tl.arange(0, LANES)[None, :]
    sums, squares = (tl.zeros((BLOCK_N, LANES), tl.float32),) * M, (tl.zeros((1, LANES), tl.float32),) * M
    for step in tl.static_range(UNROLL):
        ptx.prefetch(w + offset(tl.minimum(8 * LANES * step + lane, k_count - 1), w_strides[2]))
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
    ptx.release(HOPPER)  # any sooner, and the next kernel's programs crowd the processors that are free first
    for m in tl.static_range(M):
        y = tl.sum(sums[m], 1, keep_dims=True)
        if source.gain is not None:
            y *= inverse_rms(tl.sum(squares[m], 1, keep_dims=True), k_count, source.eps)
        base = offset(batch, batch_strides[1]) + offset(m, target.row_stride)
        finish_vector(y, target, base, first_n, n_count, LANES, EPILOGUE)


def dense_product(
    gpu: Gpu, source: Source, w: torch.Tensor, target: Target, epilogue: Epilogue = "store"
) -> None:
    """The operands have two axes each, or three."""
    m, (n, k) = source.x.shape[-2], w.shape[-2:]
    few, alone = m <= MAX_VECTOR_ROWS, w.ndim == 2
    if few and alone and source.gain is None and is_transposed(w):
        transposed_gemv(gpu, source, w, target, epilogue)
        return
    if few and not (alone and n < gpu.processors and k > MAX_LONE_COLUMNS):
        batches, arguments = batched(source, w, target)
        *tile, warps = _vector_tile(gpu, m, n, k)
        grid = (batches * ceil_div(n, tile[0]),)
        aligned = is_aligned(w) and is_aligned(source.x)
        gpu.launch(dense_gemv_kernel, grid, *arguments, m, epilogue, aligned, *tile, num_warps=warps)
        return
    if source.gain is not None:
        assert source.eps is not None
        normed = torch.empty_like(source.x)
        norm(gpu, source.x, source.gain, None, source.eps, False, normed)
        source = Source.of(normed)
    dense_gemm(gpu, source, w, target, epilogue)


def is_transposed(w: torch.Tensor) -> bool:
    return w.stride(-2) == 1 != w.stride(-1)


def is_aligned(array: torch.Tensor) -> bool:
    *outer, inner = array.stride()
    return inner == 1 and array.data_ptr() % 16 == 0 and gcd(array.shape[-1], *outer) % 8 == 0


def _vector_tile(gpu: Gpu, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, lanes along K, loads in flight and warps. M has no say in the lanes, which order the sums."""
    if k <= 128:
        return 32, 8, 1 + (k > 64), 2
    if n < 2 * gpu.processors and k >= 8 * WIDE.value:
        return 2, WIDE.value, min(ceil_div(k, 8 * WIDE.value), 4), 8
    if n >= 64 * gpu.processors or k <= 512:  # enough rows for each warp to have its own
        return 8, 32, 2, 2
    if k < 4096 and k % 1024:  # more lanes would idle at the end of a row
        return 4, 64, 2, 2
    return (4, 128, 2, 4) if m <= 2 else (8, 128, 1, 4)
