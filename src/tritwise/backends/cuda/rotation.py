"""The Hadamard rotation of `plan.Rotation`, by butterflies in registers.

Under the "int8" rule, `rounding.py` and `staging.py` rotate values as they round them. The kernel here is for
everything else: it writes floats, after an RMS norm if the source has a gain.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above
from tritwise.backends.cuda.operands import Source, inverse_rms, load_row

MIN_SPAN = 1024


class Signs(NamedTuple):
    """A `plan.Rotation` on the GPU."""

    values: torch.Tensor
    block: int


@triton.jit
def dealt_columns(SPAN: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The columns of a span, with its blocks taking turns, RUN columns at a time.

    If a warp holds a run and there are as many blocks as warps, no butterfly crosses from warp to warp.
    """
    i = tl.arange(0, SPAN)
    BLOCKS: tl.constexpr = SPAN // BLOCK
    return i if RUN == BLOCK else i // RUN % BLOCKS * BLOCK + i // (RUN * BLOCKS) * RUN + i % RUN


@triton.jit
def butterflies(x: tl.tensor, BLOCK: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """sqrt(BLOCK) times H x, for a span in the order of `dealt_columns`."""
    SPAN: tl.constexpr = x.numel
    for bit in tl.static_range(16):
        if 1 << bit < RUN or (1 << bit >= RUN * SPAN // BLOCK and 1 << bit < SPAN):
            pairs = tl.reshape(x, (SPAN >> bit + 1, 2, 1 << bit))
            twice = tl.arange(0, 2)[None, :, None] * -2.0
            x = tl.reshape(tl.sum(pairs, 1, keep_dims=True) + twice * pairs, (SPAN,))
    return x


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
    row, k = tl.program_id(1), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    factors = tl.load(signs + k, k < width, 0.0) * BLOCK**-0.5
    if source.gain is not None:
        factors *= tl.load(source.gain + k, k < width, 0.0)
    ptx.wait(HOPPER)
    ptx.release(HOPPER)
    x = load_row(source, row, k, width)
    if source.gain is not None:
        whole = load_row(source, row, tl.arange(0, WHOLE), width)
        factors *= inverse_rms(tl.sum(whole * whole), width, source.eps)
    x = butterflies(x if INVERSE else x * factors, BLOCK, BLOCK)
    tl.store(out + row * width + k, x * factors if INVERSE else x, k < width)


def rotate(gpu: Gpu, source: Source, signs: Signs, inverse: bool = False) -> torch.Tensor:
    out, (rows, width), span = torch.empty_like(source.x), source.x.shape, max(signs.block, MIN_SPAN)
    arguments = source, signs.values, out, width, inverse, signs.block, span, power_above(width)
    gpu.launch(rotate_kernel, (ceil_div(width, span), rows), *arguments, num_warps=2)
    return out
