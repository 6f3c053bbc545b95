"""The Hadamard rotation of `plan.Rotation`, after an RMS norm if the source has a gain.

A block laid out as a matrix X is rotated by H X H, which is two small products on the tensor cores, each in
three TF32 parts. This is a launch of its own because a vector product would repeat it in every program.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above
from tritwise.backends.cuda.operands import Source, inverse_rms, load_row

MIN_SPAN = 512  # values in the smallest matrix that the tensor cores take; it may hold several blocks


@triton.jit
def _hadamard(SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[SIZE, SIZE], with the signs of order BLOCK along the diagonal."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    common = i & j & BLOCK - 1
    odd = 0x6996 >> ((common ^ common >> 4) & 15) & 1  # the constant lists the parities of 0 to 15
    return tl.where(i // BLOCK == j // BLOCK, 1.0 - 2.0 * odd, 0.0)


@triton.jit
def rotate_kernel(
    source: tl.tuple,
    signs: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    INVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    WHOLE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = 64 if SPAN > 2048 else 32
    ROWS: tl.constexpr = SPAN // COLUMNS
    row = tl.program_id(1)
    k = tl.program_id(0) * SPAN + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    factors = tl.load(signs + k, k < width, 0.0) * BLOCK**-0.5
    if source.gain is not None:
        factors *= tl.load(source.gain + k, k < width, 0.0)
    ptx.wait(HOPPER)
    ptx.release(HOPPER)
    x = load_row(source, row, k, width)
    if source.gain is not None:
        whole = load_row(source, row, tl.arange(0, WHOLE), width)
        factors *= inverse_rms(tl.sum(whole * whole), width, source.eps)
    x = tl.dot(x if INVERSE else x * factors, _hadamard(COLUMNS, COLUMNS), input_precision="tf32x3")
    x = tl.dot(_hadamard(ROWS, BLOCK // COLUMNS), x, input_precision="tf32x3")
    tl.store(out + row * width + k, x * factors if INVERSE else x, k < width)


def rotate(gpu: Gpu, source: Source, signs: torch.Tensor, block: int, inverse: bool) -> torch.Tensor:
    out, (rows, width), span = torch.empty_like(source.x), source.x.shape, max(block, MIN_SPAN)
    arguments = source, signs, out, width, inverse, block, span, power_above(width)
    gpu.launch(rotate_kernel, (ceil_div(width, span), rows), *arguments, num_warps=4)
    return out
