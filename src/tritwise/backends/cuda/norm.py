"""Layer norm and RMS norm of the last axis, in float32.

A row that fits in registers is read once; a longer one three times. A layer norm first subtracts the row's
own first value, which is exact where the mean is far from 0, so such a mean costs no accuracy.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above
from tritwise.backends.cuda.operands import inverse_rms, offset
from tritwise.backends.strides import collapse

MAX_BLOCK = 16384
MIN_TILE = 512  # values that a program takes, in as many rows as that needs


@triton.jit
def _row_offset(row: tl.tensor, lengths: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """`lengths` are those of all leading axes but the first."""
    total = tl.zeros(row.shape, tl.int64)
    for axis in tl.static_range(len(lengths), 0, -1):
        total += row % lengths[axis - 1] * strides[axis]
        row //= lengths[axis - 1]
    return total + row * strides[0]


@triton.jit
def _centred(
    x: tl.tensor, stride: tl.tensor, k: tl.tensor, columns: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    return tl.where(k < columns, tl.load(x + offset(k, stride), k < columns).to(tl.float32) - origin, 0.0)


@triton.jit
def norm_kernel(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tuple,
    x_strides: tl.tuple,
    y_strides: tl.tuple,
    steps: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """`steps` are the strides along the row of x, y, weight and bias."""
    ptx.release(HOPPER)
    row, lane = offset(tl.program_id(0), ROWS) + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    x += _row_offset(tl.minimum(row, rows - 1), lengths, x_strides)
    y += _row_offset(row, lengths, y_strides)
    ptx.wait(HOPPER)
    origin, mean = 0.0, 0.0
    if CENTER:
        origin = tl.load(x).to(tl.float32)
    head = _centred(x, steps[0], lane, columns, origin)
    if CENTER:
        total = head
        if LONG:
            for first in range(BLOCK, columns, BLOCK):
                total += _centred(x, steps[0], first + lane, columns, origin)
        mean = tl.sum(total, 1, keep_dims=True) / columns
    head = tl.where(lane < columns, head - mean, 0.0)
    squares = head * head
    if LONG:
        for first in range(BLOCK, columns, BLOCK):
            k = first + lane
            value = tl.where(k < columns, _centred(x, steps[0], k, columns, origin) - mean, 0.0)
            squares += value * value
    factor = inverse_rms(tl.sum(squares, 1, keep_dims=True), columns, eps)
    _write(head * factor, y, weight, bias, steps, lane, columns, row < rows)
    if LONG:
        for first in range(BLOCK, columns, BLOCK):
            value = _centred(x, steps[0], first + lane, columns, origin) - mean
            _write(value * factor, y, weight, bias, steps, first + lane, columns, row < rows)


@triton.jit
def _write(
    value: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    steps: tl.tuple,
    k: tl.tensor,
    columns: tl.tensor,
    live: tl.tensor,
) -> None:
    if weight is not None:
        value *= tl.load(weight + offset(k, steps[2]), k < columns).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + offset(k, steps[3]), k < columns).to(tl.float32)
    tl.store(y + offset(k, steps[1]), value, live & (k < columns))


def norm(
    gpu: Gpu,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    center: bool,
    out: torch.Tensor,
) -> None:
    columns = x.shape[-1]
    rows, block = x.numel() // columns, min(power_above(columns), MAX_BLOCK)
    lengths, x_strides, y_strides = zip(*collapse(x.shape[:-1], x.stride(), out.stride()), strict=True)
    steps = tuple(0 if array is None else array.stride(-1) for array in (x, out, weight, bias))
    tile_rows, warps = max(1, MIN_TILE // block), min(max(block // 256, 2), 16)
    arguments = x, out, weight, bias, lengths[1:], x_strides, y_strides, steps, rows, columns, eps
    grid = (ceil_div(rows, tile_rows),)
    gpu.launch(norm_kernel, grid, *arguments, center, tile_rows, block, columns > block, num_warps=warps)
