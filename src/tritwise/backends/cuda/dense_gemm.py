"""Float weights times many rows, on the tensor cores.

Operands of one 16-bit type go in as they are; against bfloat16 weights x is cut into three bfloat16 limbs;
against float16 weights into two TF32 halves; and float32 weights take three TF32 products. Each block's sum
is added in float32, since tensor cores cut long sums short.
"""

# Kernels compare types that are constants.

from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above, power_below
from tritwise.backends.cuda.operands import Epilogue, Source, Target, batched, offset, tile_position
from tritwise.backends.cuda.rounding import top_limb
from tritwise.backends.cuda.splits import MAX_SPLITS, Factors, add_parts, finish_or_store, room_for_parts

MIN_SHARE = 256  # columns of a split


class Tile(NamedTuple):
    n: int
    m: int
    splits: int = 1


@triton.jit
def _multiple(value: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The same value. Triton finds multiples of 16 itself, and must be shown those of less."""
    return value // UNIT * UNIT


@triton.jit
def _top_tf32(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def _load_block(
    start: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    row_count: tl.tensor,
    k_count: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tensor:
    """UNIT is what `_unit` gives."""
    if UNIT > 0:
        row_stride, k_count = _multiple(row_stride, UNIT), _multiple(k_count, UNIT)
    else:
        stride, row_count = _multiple(stride, -UNIT), _multiple(row_count, -UNIT)
    return tl.load(
        start + offset(rows, row_stride) + offset(k, stride), (rows < row_count) & (k < k_count), 0.0
    )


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
    parts: tl.tensor,
    factors: tl.tuple,
    EPILOGUE: tl.constexpr,
    W_UNIT: tl.constexpr,
    X_UNIT: tl.constexpr,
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
    w += offset(batch // sharing, _multiple(w_strides[0], max(W_UNIT, -W_UNIT)))
    x = source.x + offset(batch, _multiple(batch_strides[0], max(X_UNIT, -X_UNIT)))
    share = tl.cdiv(k_count, tl.num_programs(1) * BLOCK_K) * BLOCK_K
    start = tl.program_id(1) * share
    ptx.wait(HOPPER)
    if wanted is not None and not any_flagged(wanted, n, m, n_count, m_count):
        return
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(start, tl.minimum(start + share, k_count), BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        weights = _load_block(w, n, k[None, :], w_strides[1], w_strides[2], n_count, k_count, W_UNIT)
        values = _load_block(x, m, k[:, None], source.row_stride, source.stride, m_count, k_count, X_UNIT)
        if weights.dtype == values.dtype and weights.dtype != tl.float32:
            sums = tl.dot(weights, values, sums)
        elif weights.dtype == tl.bfloat16:
            high, rest = top_limb(values.to(tl.float32))
            middle, rest = top_limb(rest)
            sums += tl.dot(weights, high, tl.dot(weights, middle, tl.dot(weights, rest.to(tl.bfloat16))))
        elif weights.dtype == tl.float16:  # TF32 holds these exactly
            wide, high = values.to(tl.float32), _top_tf32(values.to(tl.float32))
            sums += tl.dot(weights.to(tl.float32), high, tl.dot(weights.to(tl.float32), wide - high))
        else:
            sums = tl.dot(weights.to(tl.float32), values.to(tl.float32), sums, input_precision="tf32x3")
    base = offset(batch, batch_strides[1])
    finish_or_store(sums, parts, factors, target, base, first_n, first_m, n_count, m_count, EPILOGUE)


@triton.jit
def any_flagged(
    flags: tl.tensor, n: tl.tensor, m: tl.tensor, n_count: tl.tensor, m_count: tl.tensor
) -> tl.tensor:
    return (
        tl.max(tl.load(flags + n, n < n_count, 0)) + tl.max(tl.load(flags + n_count + m, m < m_count, 0)) > 0
    )


def _unit(array: torch.Tensor) -> int:
    """How many neighbours one load can always take; negative if they lie in a column."""
    *outer, row_stride, stride = array.stride()
    most = 16 // array.itemsize
    if row_stride == 1 != stride:
        return -gcd(most, array.shape[-2], stride, *outer)
    return gcd(most, array.shape[-1], row_stride, *outer)


def _tile(gpu: Gpu, batches: int, m: int, n: int, k: int) -> Tile:
    """Up to 16 rows get the same tile, and so the same sums."""
    if m > 64 and batches * ceil_div(n, 128) * ceil_div(m, 128) >= gpu.processors:
        return Tile(128, 128)
    most_splits = min(max(k // MIN_SHARE, 1), MAX_SPLITS) if batches == 1 else 1
    spread = power_below(batches * m * ceil_div(n, 64) * most_splits // gpu.processors)  # leaves none idle
    block_m = max(min(spread, power_above(m), 64), 16)
    splits = 3 * gpu.processors // (ceil_div(n, 64) * ceil_div(m, block_m))
    return Tile(64, block_m, min(power_below(splits), power_below(most_splits)))


def dense_gemm(
    gpu: Gpu,
    source: Source,
    w: torch.Tensor,
    target: Target,
    epilogue: Epilogue,
    tile: Tile | None = None,
    wanted: torch.Tensor | None = None,
) -> None:
    batches, arguments = batched(source, w, target)
    m, (n, k) = source.x.shape[-2], w.shape[-2:]
    block_n, block_m, splits = tile or _tile(gpu, batches, m, n, k)
    block_k = 64 if w.element_size() == 2 and (block_m < 128 or source.x.dtype == w.dtype) else 32
    parts, grid = (
        room_for_parts(gpu, m, splits, n, block_n),
        (batches * ceil_div(n, block_n) * ceil_div(m, block_m), splits),
    )
    arguments += m, wanted, parts, Factors(), epilogue, _unit(w), _unit(source.x), block_n, block_m, block_k
    stages = 2 if gpu.shared_bytes <= 128 << 10 else 3 if block_m > 64 else 4
    gpu.launch(dense_gemm_kernel, grid, *arguments, num_warps=block_n // 16, num_stages=stages)
    add_parts(gpu, parts, Factors(), target, n, epilogue)
