"""Activations made ready for the tensor cores, by each rule.

float           Three bfloat16 limbs, which add up to the float32 exactly.
int8            One float16, after a power of two has brought the row's largest value near 2**14. That is
                about 25 times finer than int8 with a scale per 32, and costs the product no rescaling.
                A row to be rotated is scaled first, with room for a whole block to add up.
int8_per_token  BitNet's integers, as int8, or as float16 where the product cannot take int8.

Of each 16 values in 16 bits, the even ones are stored before the odd ones: that is the order in which the
tensor cores meet the weights.
"""

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, power_above
from tritwise.backends.cuda.operands import Source, inverse_rms, load_row, offset
from tritwise.backends.cuda.rotation import Signs, butterflies, dealt_columns
from tritwise.plan import Rule

MAX_BLOCK = 16384
MAX_ROTATED_BLOCK = 8192
WARP_RUN = 256  # neighbouring values that a warp holds, when each thread stores 16 bytes of them


@triton.jit
def round_to_int(x: tl.tensor) -> tl.tensor:
    """To the nearest, ties to even; four times as fast as the conversion instruction."""
    return (x + ptx.ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def token_scale(peak: tl.tensor, norm: tl.tensor) -> tl.tuple:
    """BitNet's rule for the row `x * norm`: what to multiply x by, and what to multiply the sums by."""
    scale = tl.div_rn(127.0, ptx.larger(peak * norm, 1e-5))
    return scale * norm, tl.div_rn(1.0, scale)


@triton.jit
def half_scale(peak: tl.tensor) -> tl.tuple:
    """The power of two that brings `peak` into [2**14, 2**15), and its inverse."""
    exponent = tl.minimum(268 - (peak.to(tl.int32, bitcast=True) >> 23 & 255), 253)
    return (exponent << 23).to(tl.float32, bitcast=True), (254 - exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def top_limb(x: tl.tensor) -> tl.tuple:
    """The first eight bits of a float32 as bfloat16, and the exact remainder. Cutting cannot overflow."""
    top = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return top.to(tl.bfloat16), x - top


@triton.jit
def _load(source: tl.tuple, k: tl.tensor, columns: tl.tensor) -> tl.tuple:
    x = load_row(source, tl.program_id(0), k, columns)
    squares = x * x
    if source.gain is not None:
        x *= tl.load(source.gain + k, k < columns, 0.0)
    return x, squares


@triton.jit
def _store(at: tl.tensor, values: tl.tensor, inside: tl.tensor) -> None:
    if at.dtype.element_ty != tl.int8:
        pairs = tl.reshape(values, (values.numel // 16, 8, 2))
        values = tl.reshape(tl.permute(pairs, (0, 2, 1)), (values.numel,))
    tl.store(at, values, inside)


@triton.jit(do_not_specialize=["padded_rows"])
def round_kernel(
    source: tl.tuple,
    signs: tl.tensor,
    rounded: tl.tensor,
    factors: tl.tensor,
    padded_rows: tl.tensor,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNED: tl.constexpr,
    RUN: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """A program takes a row. With `signs`, it rotates each TURNED columns.

    The product is released only once the GPU is empty, or its programs would crowd the free processors.
    """
    m, lane = tl.program_id(0), dealt_columns(BLOCK, TURNED, RUN)
    ptx.wait(HOPPER)
    ptx.release(HOPPER)
    x, squares = _load(source, lane, K)
    peak = tl.abs(x)
    for first in range(BLOCK, K, BLOCK):
        later, more = _load(source, first + lane, K)
        peak, squares = ptx.larger(peak, tl.abs(later)), squares + more
    factor = 1.0
    if source.gain is not None:
        factor = inverse_rms(tl.sum(squares), K, source.eps)
    if RULE == "int8_per_token":
        scale, factor = token_scale(tl.reduce(peak, 0, ptx.larger), factor)
    elif RULE == "int8":
        scale, inverse = half_scale(tl.max(peak))
        scale, factor = scale / TURNED, factor * inverse * TURNED**0.5
    tl.store(factors + m, factor)

    for first in range(0, PADDED, BLOCK):
        k = first + lane
        if first:
            x, _ = _load(source, k, K)
        at = rounded + offset(m, PADDED) + k
        if RULE == "int8_per_token":
            _store(at, round_to_int(ptx.multiply(x, scale)).to(rounded.dtype.element_ty), k < PADDED)
        elif RULE == "int8":
            x *= scale
            if signs is not None:
                x = butterflies(x * tl.load(signs + k, k < K, 0.0), TURNED, RUN)
            _store(at, x.to(tl.float16), k < PADDED)
        else:
            for limb in tl.static_range(3):
                top, x = top_limb(x)
                _store(at + offset(limb * padded_rows, PADDED), top, k < PADDED)


def round_rows(
    gpu: Gpu, source: Source, rule: Rule, dtype: torch.dtype, padded: tuple[int, int], signs: Signs | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows as [limbs, *padded], and a factor for the sums of each. Only "int8" takes `signs`.

    Spare columns hold 0. Spare rows hold anything, since each row reaches only its own sums.
    """
    m, k = source.x.shape
    rounded = gpu.empty(3 if rule == "float" else 1, *padded, dtype=dtype)
    factors = gpu.empty(padded[0])
    block = min(max(power_above(padded[1]), 512), MAX_BLOCK)
    values, turned, warps = None, 1, block // 512
    if signs:
        values, turned = signs
        block = min(block, MAX_ROTATED_BLOCK)
        warps = block // max(turned, 512)
    arguments = source, values, rounded, factors, padded[0], k, padded[1], rule, block
    gpu.launch(
        round_kernel, (m,), *arguments, turned, min(turned, WARP_RUN), num_warps=min(max(4, warps), 16)
    )
    return rounded, factors
