"""How each program of `gemv` norms and rounds the whole of x into its own shared memory.

There is about one program a processor, so that costs less than a launch of its own would. A row of floats
that does not fit goes in phases.
"""

# Kernels grow tuples.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.operands import inverse_rms, load_row
from tritwise.backends.cuda.rounding import round_to_int, token_scale


@triton.jit
def _stage_floats(
    x: tl.tensor, first: tl.constexpr, shared: tl.tensor, W: tl.constexpr, T: tl.constexpr
) -> None:
    """In the order of a chunk's codes, as [quads of a chunk, chunk, 4]: lanes read neighbouring banks."""
    k = first + tl.arange(0, T.span)
    place, chunk = k % 16 * W.fields + k // 16 % W.fields, k // (16 * W.fields)
    ptx.store_shared(shared + (place // 4 * T.pitch + chunk) * 16 + place % 4 * 4, x)


@triton.jit
def _stage_bytes(
    x: tl.tensor, scale: tl.tensor, first: tl.constexpr, shared: tl.tensor, W: tl.constexpr, T: tl.constexpr
) -> None:
    """As int8 [field, chunk, 16], followed by [field, chunk] pairs of step and sum.

    `scale` is that of the whole row, or None for one per 16 values.
    """
    x = tl.reshape(x, (T.span // 16, 4, 4))
    block = first // 16 + tl.arange(0, T.span // 16)[:, None]
    field, word = block % W.fields, tl.arange(0, 4)[None, :]
    slot = field * T.pitch + block // W.fields
    if scale is None:
        peak = tl.reduce(tl.reduce(tl.abs(x), 2, ptx.larger), 1, ptx.larger, keep_dims=True)
        step = ptx.larger(peak, 1e-35) * (1 / 127)
        q = round_to_int(x * ptx.reciprocal(step)[:, :, None])
    else:
        q = round_to_int(ptx.multiply(x, scale))
    packed = tl.sum((q & 255) << 8 * tl.arange(0, 4)[None, None, :], 2)
    ptx.store_shared(shared + slot * 16 + word * 4, packed)
    ones = tl.full((), 0x01010101, tl.int32)
    total = tl.sum(ptx.dot4(ones, packed, tl.zeros_like(packed)), 1, keep_dims=True)
    if scale is None:
        unshift = (127 + W.stride - 1 - W.bits * field << 23).to(tl.float32, bitcast=True)
        total = tl.where(word % 2 == 0, step * unshift, step * total)
    ptx.store_shared(shared + W.fields * T.pitch * 16 + slot * 8 + word % 2 * 4, total)


@triton.jit
def stage(
    source: tl.tuple,
    gains: tl.tuple,
    shared: tl.tensor,
    PHASE: tl.constexpr,
    RULE: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """Put a phase of this program's row in shared memory.

    Returns a factor for its sums, and the sum of squares if the norm is still to be applied.
    """
    parts, squares, peak = (), tl.zeros((T.span,), tl.float32), tl.zeros((T.span,), tl.float32)
    for part in tl.static_range(T.parts):
        k = (PHASE * T.parts + part) * T.span + tl.arange(0, T.span)
        x = load_row(source, tl.program_id(1), k, W.columns)
        if source.gain is not None:
            squares += x * x
            x *= gains[PHASE * T.parts + part]
        peak = ptx.larger(peak, tl.abs(x))
        parts += (x,)
    factor, scale = 1.0, None
    if RULE == "int8_per_token":
        if source.gain is None:
            peak = tl.reduce(peak, 0, ptx.larger)
        else:
            peak, squares = tl.reduce((peak, squares), 0, _larger_and_sum)
            factor = inverse_rms(squares, W.columns, source.eps)
        scale, factor = token_scale(peak, factor)
    for part in tl.static_range(T.parts):
        if RULE == "float":
            _stage_floats(parts[part], part * T.span, shared, W, T)
        else:
            _stage_bytes(parts[part], scale, part * T.span, shared, W, T)
    if RULE != "int8_per_token" and source.gain is not None:
        squares = tl.sum(squares)
        factor += 0 * squares  # a weight of 0 skips its x, even one that is not finite
    elif RULE == "float":
        factor += 0 * tl.reduce(peak, 0, ptx.larger)
    tl.debug_barrier()
    return factor, squares


@triton.jit
def normed(
    factor: tl.tensor, squares: tl.tensor, source: tl.tuple, RULE: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    if RULE != "int8_per_token" and source.gain is not None:
        factor *= inverse_rms(squares, W.columns, source.eps)
    return factor


@triton.jit
def _larger_and_sum(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return ptx.larger(a, c), b + d
