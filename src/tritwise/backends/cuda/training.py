"""What PyTorch's ops need of a GPU beyond the public kernels. `torch_ops.on_cpu` has the same functions.

Weights are contiguous tensors [N, K]; scales are float32 [N, groups]. Nothing waits for the GPU, so a
training step can be captured in a CUDA graph.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants, power_above
from tritwise.backends.cuda.operands import Source, Target, offset
from tritwise.backends.cuda.packed import packed_product
from tritwise.backends.cuda.rounding import round_to_int, token_scale
from tritwise.backends.cuda.tape import Tensors, repeat
from tritwise.backends.cuda.tiles import MAX_VECTOR_ROWS
from tritwise.backends.cuda.weights import SLACK, Arrays, CudaPacked, Layout
from tritwise.backends.recipe import SMALLEST_SCALE, WHOLE, Recipe
from tritwise.coded import Coding
from tritwise.plan import Rule

BLOCK = 4096  # elements that a program takes at once
CHUNKS = 128  # of packed codes, likewise
PARTS = tl.constexpr(1024)  # at most, in the sum over a whole matrix
FLOOR, SPARE = tl.constexpr(SMALLEST_SCALE), tl.constexpr(SLACK)

_layout = lru_cache(1024)(Layout.of)


@triton.jit
def _levels(weights: tl.tensor, scale: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    levels = tl.where(weights < 0, -1, 1)
    if BITS == 2:
        levels = tl.where(tl.abs(weights) > scale * 0.5, levels, 0)
    return levels


@triton.jit
def _chunks(rows: tl.tensor, W: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tuple:
    """This program's chunks [CHUNKS, 1]: index, row, first column, and whether it is in the matrix.

    They go from the end, which is still in L2 after the sums.
    """
    chunk = (offset(tl.num_programs(0) - 1 - tl.program_id(0), CHUNKS) + tl.arange(0, CHUNKS))[:, None]
    n = chunk // W.chunks
    return chunk, n, (chunk % W.chunks).to(tl.int32) * (16 * W.fields), n < rows


@triton.jit
def sum_kernel(
    weights: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    LENGTH: tl.constexpr,
    RUNS: tl.constexpr,
    STEP: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The sum of magnitudes of each run of LENGTH among `count` weights."""
    ptx.wait(HOPPER)
    run = offset(tl.program_id(0), RUNS) + tl.arange(0, RUNS)
    total = tl.zeros((RUNS, STEP), tl.float32)
    for first in range(0, LENGTH, STEP):
        k = first + tl.arange(0, STEP)[None, :]
        at = run[:, None] * LENGTH + k
        total += tl.abs(tl.load(weights + at, (k < LENGTH) & (at < count), 0.0).to(tl.float32))
    tl.store(sums + run, tl.sum(total, 1), run * LENGTH < count)


@triton.jit
def _scale(total: tl.tensor, count: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    scale = ptx.larger(tl.div_rn(total, tl.cast(count, tl.float32)), FLOOR)
    if HALF:
        scale = scale.to(tl.float16).to(tl.float32)
    return scale


@triton.jit
def pack_kernel(
    weights: tl.tensor,
    sums: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    own: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    W: tl.constexpr,
    CHUNKS: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """Codes and scales in the layout of `weights.py`, and in `own` the scales without its padding.

    With GROUP 0, the `parts` sums make one scale.
    """
    ptx.wait(HOPPER)
    chunk, n, start, inside = _chunks(rows, W, CHUNKS)
    lane = tl.arange(0, 16)[None, :]
    if GROUP == 0:
        part = tl.arange(0, PARTS)
        scale = _scale(tl.sum(tl.load(sums + part, part < parts, 0.0)), offset(rows, W.columns), HALF)
    packed = tl.zeros((CHUNKS, 16), tl.int32)
    for field in tl.static_range(W.fields):
        k = start + 16 * field
        values = tl.load(weights + n * W.columns + k + lane, inside & (k + lane < W.columns), 0.0)
        if GROUP and (field == 0 or (W.group and 16 * field % GROUP == 0)):
            total = tl.load(sums + n * (W.columns // GROUP) + k // GROUP, inside & (k < W.columns), 0.0)
            scale = _scale(total, GROUP, HALF)
            if W.group:
                tl.store(scales + n * W.groups + k // GROUP, scale, inside & (k % GROUP == 0))
                first = inside & (k % GROUP == 0) & (k < W.columns)
                tl.store(own + n * (W.columns // GROUP) + k // GROUP, scale, first)
        packed |= (_levels(values.to(tl.float32), scale, W.bits) + 1) >> (2 - W.bits) << W.bits * field
    if not W.group:
        tl.store(scales + n, scale, inside & (start == 0))
        tl.store(own + n, scale, inside & (start == 0))
    tl.store(codes.to(tl.pointer_type(tl.uint8)) + chunk * 16 + lane, packed.to(tl.uint8), inside)
    if tl.program_id(0) == 0:
        tl.store(scales + offset(rows, W.groups) + tl.arange(0, SPARE), 0.0)


@triton.jit
def fence_kernel(HOPPER: tl.constexpr) -> None:
    """A vector product reads its weights before it waits. This keeps it back until they are written."""
    ptx.wait(HOPPER)


@triton.jit
def _round_weights(
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    at: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    scale = tl.load(scales + at // GROUP, at < count) if GROUP else tl.load(scales)
    values = tl.load(weights + at, at < count).to(tl.float32)
    tl.store(out + at, _levels(values, scale, BITS).to(tl.float32) * scale, at < count)


@triton.jit
def _round_token(x: tl.tensor, out: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The row's first block stays in registers."""
    lane = tl.arange(0, BLOCK)
    values = tl.load(x + lane, lane < COLUMNS, 0.0).to(tl.float32)
    peak = tl.abs(values)
    for first in range(BLOCK, COLUMNS, BLOCK):
        peak = ptx.larger(peak, tl.abs(tl.load(x + first + lane, first + lane < COLUMNS, 0.0).to(tl.float32)))
    scale, step = token_scale(tl.reduce(peak, 0, ptx.larger), 1.0)
    tl.store(out + lane, round_to_int(ptx.multiply(values, scale)).to(tl.float32) * step, lane < COLUMNS)
    for first in range(BLOCK, COLUMNS, BLOCK):
        inside = first + lane < COLUMNS
        later = tl.load(x + first + lane, inside).to(tl.float32)
        tl.store(out + first + lane, round_to_int(ptx.multiply(later, scale)).to(tl.float32) * step, inside)


@triton.jit(do_not_specialize=["tokens"])
def round_operands_kernel(
    x: tl.tensor,
    rounded_x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    rounded_weights: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """The first programs take a row of x each, and the others a block of the `count` weights."""
    ptx.wait(HOPPER)
    program = tl.program_id(0)
    if program < tokens:
        if x is not None:
            _round_token(x + offset(program, COLUMNS), rounded_x + offset(program, COLUMNS), COLUMNS, BLOCK)
    elif weights is not None:
        at = offset(program - tokens, BLOCK) + tl.arange(0, BLOCK)
        _round_weights(weights, scales, rounded_weights, at, count, GROUP, BITS)


@triton.jit
def dequantize_kernel(
    w: tl.tuple, out: tl.tensor, rows: tl.tensor, W: tl.constexpr, CHUNKS: tl.constexpr, HOPPER: tl.constexpr
) -> None:
    ptx.wait(HOPPER)
    chunk, n, start, inside = _chunks(rows, W, CHUNKS)
    lane = tl.arange(0, 16)[None, :]
    packed = tl.load(w.codes.to(tl.pointer_type(tl.uint8)) + chunk * 16 + lane, inside).to(tl.int32)
    for field in tl.static_range(W.fields):
        k, group = start + 16 * field, n * W.groups
        if W.group:
            group += k // W.group
        levels = (packed >> W.bits * field & (1 << W.bits) - 1) * W.stride - W.zero
        values = levels.to(tl.float32) * tl.load(w.scales + group, inside).to(tl.float32)
        if w.minimums is not None:
            values -= tl.load(w.minimums + group, inside).to(tl.float32)
        tl.store(out + n * W.columns + k + lane, values, inside & (k + lane < W.columns))


@lru_cache(1024)
def _sizes(shape: tuple[int, int], recipe: Recipe) -> tuple:
    """Worked out once, since a layer's launches take the host longer than they take the GPU."""
    coding, count = recipe.coding(shape), shape[0] * shape[1]
    layout = _layout(coding)
    length = recipe.group or BLOCK * ceil_div(count, BLOCK * PARTS.value)
    step, parts = min(power_above(length), BLOCK if recipe.group == WHOLE else 512), ceil_div(count, length)
    summing = (ceil_div(parts, BLOCK // step),), (count, length, BLOCK // step, step)
    packing = (shape[0], parts, recipe.group, recipe.half, constants(layout), CHUNKS)
    return coding, layout, parts, summing, ((ceil_div(shape[0] * layout.chunks, CHUNKS),), packing)


def quantize(backend: Any, weight: Tensor, recipe: Recipe) -> tuple[CudaPacked, Tensor]:
    """Master weights as a packed matrix, and its scales."""
    packed, scales = _quantize(backend.gpu, weight, recipe)
    backend.gpu.launch(fence_kernel, (1,), num_warps=1)
    return packed, scales


def _quantize(gpu: Gpu, weight: Tensor, recipe: Recipe) -> tuple[CudaPacked, Tensor]:
    coding, layout, parts, summing, packing = _sizes(tuple(weight.shape), recipe)
    rows = coding.shape[0]
    sums, scales = gpu.empty(parts), gpu.empty(rows * layout.groups + SLACK)
    codes, own = (
        gpu.empty(rows * layout.chunks * 4 + SLACK, dtype=torch.int32),
        gpu.empty(rows, coding.groups),
    )
    gpu.launch(sum_kernel, summing[0], weight, sums, *summing[1], num_warps=4)
    gpu.launch(pack_kernel, packing[0], weight, sums, codes, scales, own, *packing[1], num_warps=4)
    return CudaPacked(coding, codes.nbytes + scales.nbytes, layout, Arrays(codes, scales, None), False), own


def round_operands(
    backend: Any, x: Tensor | None, weight: Tensor | None, scales: Tensor, recipe: Recipe, dtype: torch.dtype
) -> Tensors:
    """The floats that "int8_per_token" makes of contiguous rows, and `quantize` of weights; None of None."""
    operands = x, weight, scales
    return repeat(
        backend.gpu, (recipe, dtype), operands, lambda gpu: _round_operands(gpu, *operands, recipe, dtype)
    )[0]


def _round_operands(
    gpu: Gpu, x: Tensor | None, weight: Tensor | None, scales: Tensor, recipe: Recipe, dtype: torch.dtype
) -> Tensors:
    rounded_x = rounded_weight = None
    tokens = count = 0
    if x is not None:
        rounded_x, (tokens, columns) = gpu.empty(*x.shape, dtype=dtype), x.shape
    if weight is not None:
        rounded_weight, count, columns = (
            gpu.empty(*weight.shape, dtype=dtype),
            weight.numel(),
            weight.shape[1],
        )
    if tokens or count:
        block = min(max(power_above(columns), 1024), 2 * BLOCK)
        tensors = x, rounded_x, weight, scales, rounded_weight
        sizes = tokens, count, columns, recipe.group, recipe.bits, block
        grid = (tokens + ceil_div(count, block),)
        gpu.launch(round_operands_kernel, grid, *tensors, *sizes, num_warps=max(4, block // 1024))
    return rounded_x, rounded_weight


def product(
    backend: Any, x: Tensor, w: CudaPacked, bias: Tensor | None, rule: Rule, dtype: torch.dtype
) -> Tensor:
    """x [M, K] @ w.T + bias, as `dtype`."""
    y = x.new_empty(x.shape[0], w.shape[0], dtype=dtype)
    backend.packed_linear(x, w, bias, rule, y)
    return y


def forward(backend: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensors:
    """`product` with what `quantize` makes of `weight`, and the scales. `settings` are recipe, rule, type."""
    return repeat(
        backend.gpu, settings, (x, weight, bias), lambda gpu: _forward(gpu, x, weight, bias, *settings)
    )[0]


def _forward(
    gpu: Gpu, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, rule: Rule, dtype: torch.dtype
) -> Tensors:
    packed, scales = _quantize(gpu, weight, recipe)
    if len(x) <= MAX_VECTOR_ROWS:
        gpu.launch(fence_kernel, (1,), num_warps=1)
    y = gpu.empty(x.shape[0], weight.shape[0], dtype=dtype)
    packed_product(gpu, Source.of(x), packed, rule, Target.of(y, bias))
    return y, scales


def dequantize(backend: Any, w: CudaPacked, dtype: torch.dtype) -> Tensor:
    out, rows = backend.gpu.empty(*w.shape, dtype=dtype), w.shape[0]
    arguments = w.arrays, out, rows, constants(w.layout), CHUNKS
    backend.gpu.launch(
        dequantize_kernel, (ceil_div(rows * w.layout.chunks, CHUNKS),), *arguments, num_warps=8
    )
    return out


def working_type(dtype: torch.dtype) -> torch.dtype:
    """For the products of a backward pass."""
    return dtype


def flatten(w: CudaPacked) -> tuple[list[Tensor], bool, bool]:
    """The memory of a matrix, whether its scales are float16, and a flag for `unflatten`."""
    codes, scales, minimums = w.arrays
    buffers = [codes, scales] if minimums is None else [codes, scales, minimums]
    return buffers, scales.dtype is torch.float16, w.fits_float16


def unflatten(buffers: Sequence[Tensor], coding: Coding, fits_float16: bool) -> CudaPacked:
    layout, arrays = (
        _layout(coding),
        Arrays(buffers[0], buffers[1], buffers[2] if coding.has_minimums else None),
    )
    assert len(arrays.codes) == coding.shape[0] * layout.chunks * 4 + SLACK
    return CudaPacked(coding, sum(buffer.nbytes for buffer in buffers), layout, arrays, fits_float16)
