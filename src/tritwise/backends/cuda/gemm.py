"""Quantised weights times many rows, on the tensor cores: y[M, N] = x[M, K] @ w[N, K].T.

Operands  The weights are the left operand, unpacked in registers; x comes from `rounding.round_rows`.
Scaling   "weights": float16 scales are multiplied into the unpacked levels, which is exact for 1 and 2 bits.
          "blocks": each block's exact levels give a sum of their own, which is scaled and added in float32.
          "rows": one scale for the whole row is applied at the end.
Overflow  A block has at most 128 columns, so its sum of integers is below 128 * 255 * 127 < 2**24.
          Whole rows are summed in int32 only for codes of 1 or 2 bits, within `base.MAX_COLUMNS`.
"""

# Kernels grow tuples, and compare types that are constants.
# mypy: disable-error-code="assignment"
# ruff: noqa: SIM300

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants
from tritwise.backends.cuda.operands import Epilogue, Source, Target, offset
from tritwise.backends.cuda.rotation import Signs
from tritwise.backends.cuda.rounding import round_rows
from tritwise.backends.cuda.splits import Factors, add_parts, finish_or_store, room_for_parts
from tritwise.backends.cuda.tiles import MatrixTile
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.plan import Rule


@triton.jit
def _joined(parts: tl.tuple) -> tl.tensor:
    """2**n tensors as one with n more axes of length 2, which read as the index among them."""
    if len(parts) == 1:
        whole = parts[0]
    else:
        pairs = ()
        for i in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        whole = _joined(pairs)
    return whole


@triton.jit
def _unpack(
    words: tl.tensor,
    scale: tl.tensor,
    FIRST: tl.constexpr,
    FIELDS: tl.constexpr,
    TYPE: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """Some fields of chunks as levels [BLOCK_N, chunks * FIELDS * 16], times `scale` unless that is None.

    `words` is [BLOCK_N, chunks, 4], or for int8 levels the same as bytes.
    """
    BLOCK_N: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1]
    parts = ()
    for field in tl.static_range(FIRST, FIRST + FIELDS):
        if TYPE == tl.int8:
            parts += (ptx.signed_levels(words, field, W),)
        else:
            for pair in tl.static_range(2):  # bytes 0 and 2, then 1 and 3
                aligned = words << W.stride - 1 if pair == 0 else words >> 9 - W.stride
                parts += ptx.half_levels(aligned, W.bits * field + W.stride - 1, scale, W)
    if TYPE == tl.int8:
        levels = tl.permute(tl.reshape(_joined(parts), (BLOCK_N, CHUNKS, 16, FIELDS)), (0, 1, 3, 2))
    else:  # from word, field, pair, byte
        levels = tl.permute(
            tl.reshape(_joined(parts), (BLOCK_N, CHUNKS, 4, FIELDS, 2, 2)), (0, 1, 3, 4, 2, 5)
        )
    return tl.reshape(levels, (BLOCK_N, CHUNKS * FIELDS * 16)).to(TYPE)


@triton.jit
def _add_block(
    sums: tl.tensor,
    w: tl.tuple,
    n: tl.tensor,
    block: tl.tensor,
    x: tl.tensor,
    limb_stride: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Add a block of columns of the rows `n` [BLOCK_N, 1]. `x` [1, BLOCK_M] points at the rows' starts."""
    TYPE: tl.constexpr = x.dtype.element_ty
    CHUNKS: tl.constexpr = T.block_k // (16 * W.fields)
    FIELDS: tl.constexpr = W.fields // T.pieces
    UNITS: tl.constexpr = 16 if TYPE == tl.int8 else 4
    codes = w.codes.to(tl.pointer_type(tl.uint8 if TYPE == tl.int8 else tl.uint32))
    words = tl.load(codes + (n * W.chunks + block * CHUNKS) * UNITS + tl.arange(0, UNITS * CHUNKS)[None, :])
    words = tl.reshape(words, (T.block_n, CHUNKS, UNITS))
    for piece in tl.static_range(T.pieces):
        start = block * T.block_k + piece * 16 * FIELDS
        at = x + (start + tl.arange(0, T.block_k // T.pieces))[:, None]
        group = n * W.groups
        if W.group:
            group += start // W.group
        if T.scaling == "weights":
            scale = tl.load(w.scales + group + tl.arange(0, T.groups)[None, :])
            scale = tl.broadcast_to(scale[:, :, None], (T.block_n, T.groups, 4 * CHUNKS // T.groups))
            scale = tl.reshape(scale, (T.block_n, CHUNKS, 4))
            ptx.finish_products(T.asynchronous)
            sums = tl.dot(_unpack(words, scale, piece * FIELDS, FIELDS, TYPE, W), tl.load(at), sums)
        elif T.scaling == "rows":
            ptx.finish_products(T.asynchronous)
            sums = tl.dot(_unpack(words, None, 0, FIELDS, TYPE, W), tl.load(at), sums, out_dtype=sums.dtype)
        else:
            scale = ptx.load_constant(w.scales + group).to(tl.float32)
            levels = _unpack(words, None, piece * FIELDS, FIELDS, TYPE, W)
            part = tl.zeros(sums.shape, tl.int32 if TYPE == tl.int8 else tl.float32)
            total = tl.zeros((1, T.block_m), tl.float32)
            for limb in tl.static_range(2 if TYPE == tl.bfloat16 else 0, -1, -1):  # the smallest first
                values = tl.load(at + limb * limb_stride)
                part = tl.dot(levels, values, part, out_dtype=part.dtype)
                if w.minimums is not None:
                    total += tl.sum(values.to(tl.float32), 0, keep_dims=True)
            sums += part.to(tl.float32) * scale
            if w.minimums is not None:
                sums -= total * ptx.load_constant(w.minimums + group).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["m_count"])
def gemm_kernel(
    w: tl.tuple,
    rounded: tl.tensor,
    factors: tl.tuple,
    target: tl.tuple,
    parts: tl.tensor,
    n_count: tl.tensor,
    m_count: tl.tensor,
    EPILOGUE: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    PADDED: tl.constexpr = T.splits * T.blocks * T.block_k
    tile, split, m_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(m_count, T.block_m)
    first_n, first_m = tile // m_tiles * T.block_n, tile % m_tiles * T.block_m
    n = tl.minimum(first_n + tl.arange(0, T.block_n), n_count - 1)[:, None].to(tl.int64)
    m = first_m + tl.arange(0, T.block_m)[None, :]
    ptx.wait(HOPPER)

    x, limb_stride = rounded + offset(m, PADDED), offset(m_tiles * T.block_m, PADDED)
    sums = tl.zeros((T.block_n, T.block_m), tl.int32 if T.integer_sums else tl.float32)
    for block in range(T.blocks):  # were the count not a constant, ptxas would wait after every wgmma
        sums = _add_block(sums, w, n, split * T.blocks + block, x, limb_stride, W, T)

    finish_or_store(sums, parts, factors, target, 0, first_n, first_m, n_count, m_count, EPILOGUE)


def gemm(
    gpu: Gpu,
    source: Source,
    w: CudaPacked,
    rule: Rule,
    target: Target,
    epilogue: Epilogue,
    tile: MatrixTile,
    signs: Signs | None,
) -> None:
    m, n, shape = source.x.shape[0], w.shape[0], constants(tile)
    m_tiles, n_tiles = ceil_div(m, tile.block_m), ceil_div(n, tile.block_n)
    padded = m_tiles * tile.block_m, tile.splits * tile.blocks * tile.block_k
    rounded, row_factors = round_rows(gpu, source, rule, getattr(torch, tile.operand), padded, signs)
    factors = Factors(row_factors, w.arrays.scales if tile.scaling == "rows" else None)
    parts = room_for_parts(
        gpu, m, tile.splits, n, tile.block_n, torch.int32 if tile.integer_sums else torch.float32
    )
    arguments = w.arrays, rounded, factors, target, parts, n, m, epilogue, constants(w.layout), shape
    gpu.launch(gemm_kernel, (m_tiles * n_tiles, tile.splits), *arguments, num_warps=4, num_stages=tile.stages)
    add_parts(gpu, parts, factors, target, n, epilogue)
