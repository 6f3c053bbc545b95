"""How each program of `gemv` norms and rounds the whole of x into its own shared memory.

There is about one program a processor, so that costs less than a launch of its own would. A row of floats
that does not fit goes in phases.

A rotation is too much work to repeat in every program. So one launch norms, rotates and rounds the row into
an image of that shared memory, which each program copies.
"""

# Kernels grow tuples.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants
from tritwise.backends.cuda.operands import Source, inverse_rms, load_row
from tritwise.backends.cuda.rotation import Signs, butterflies
from tritwise.backends.cuda.rounding import round_to_int, token_scale
from tritwise.backends.cuda.tiles import THREADS, VectorTile
from tritwise.backends.cuda.weights import Layout

SUMS = tl.constexpr(32)  # of squares, one for each span, follow an image; shared memory holds fewer spans


@triton.jit
def _stage_floats(
    x: tl.tensor, first: tl.constexpr, shared: tl.tensor, W: tl.constexpr, T: tl.constexpr
) -> None:
    """In the order of a chunk's codes, as [quads of a chunk, chunk, 4]: lanes read neighbouring banks."""
    k = first + tl.arange(0, T.span)
    place, chunk = k % 16 * W.fields + k // 16 % W.fields, k // (16 * W.fields)
    ptx.store_shared(shared + (place // 4 * T.pitch + chunk) * 16 + place % 4 * 4, x)


@triton.jit
def _as_bytes(x: tl.tensor, scale: tl.tensor, first: tl.tensor, W: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """As int8 [field, chunk, 16], followed by [field, chunk] pairs of step and sum, as offsets and words.

    `scale` is that of the whole row, or None for one per 16 values.
    """
    x = tl.reshape(x, (x.numel // 16, 4, 4))
    block = first // 16 + tl.arange(0, x.shape[0])[:, None]
    field, word = block % W.fields, tl.arange(0, 4)[None, :]
    slot = field * T.pitch + block // W.fields
    if scale is None:
        peak = tl.reduce(tl.reduce(tl.abs(x), 2, ptx.larger), 1, ptx.larger, keep_dims=True)
        step = ptx.larger(peak, 1e-35) * (1 / 127)
        q = round_to_int(x * ptx.reciprocal(step)[:, :, None])
    else:
        q = round_to_int(ptx.multiply(x, scale))
    packed = tl.sum((q & 255) << 8 * tl.arange(0, 4)[None, None, :], 2)
    ones = tl.full((), 0x01010101, tl.int32)
    total = tl.sum(ptx.dot4(ones, packed, tl.zeros_like(packed)), 1, keep_dims=True)
    if scale is None:
        unshift = (127 + W.stride - 1 - W.bits * field << 23).to(tl.float32, bitcast=True)
        total = tl.where(word % 2 == 0, step * unshift, step * total)
    return (slot * 16 + word * 4, packed), (W.fields * T.pitch * 16 + slot * 8 + word % 2 * 4, total)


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
            values, steps = _as_bytes(parts[part], scale, part * T.span, W, T)
            ptx.store_shared(shared + values[0], values[1])
            ptx.store_shared(shared + steps[0], steps[1])
    if RULE != "int8_per_token" and source.gain is not None:
        squares = tl.sum(squares)
        factor += 0 * squares  # a weight of 0 skips its x, even one that is not finite
    elif RULE == "float":
        factor += 0 * tl.reduce(peak, 0, ptx.larger)
    tl.debug_barrier()
    return factor, squares


@triton.jit
def image_kernel(
    source: tl.tuple,
    signs: tl.tensor,
    images: tl.tensor,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    ptx.release(HOPPER)
    row, first = tl.program_id(1), tl.program_id(0) * SPAN
    k, image = first + tl.arange(0, SPAN), images + row * (T.shared_bytes // 4 + SUMS)
    factors = tl.load(signs + k, k < W.columns, 0.0) * BLOCK**-0.5
    if source.gain is not None:
        factors *= tl.load(source.gain + k, k < W.columns, 0.0)
    ptx.wait(HOPPER)
    x = load_row(source, row, k, W.columns)
    rounded = _as_bytes(butterflies(x * factors, BLOCK, BLOCK), None, first, W, T)
    live = first + 16 * tl.arange(0, SPAN // 16)[:, None] < T.parts * T.span
    for i in tl.static_range(2):
        ptx.store(image + rounded[i][0] // 4, rounded[i][1].to(tl.float32, bitcast=True), live, False)
    if source.gain is not None:
        squares = tl.sum(tl.reshape(x * x, (SPAN // T.span, T.span)), 1)
        part = first // T.span + tl.arange(0, SPAN // T.span)
        tl.store(image + T.shared_bytes // 4 + part, squares, part < T.parts)


def rotated_images(gpu: Gpu, source: Source, signs: Signs, w: Layout, tile: VectorTile) -> torch.Tensor:
    """What `stage` would make of each rotated row under the "int8" rule, and the row's squares."""
    rows, span = len(source.x), max(signs.block, tile.span)
    images = gpu.empty(rows, tile.shared_bytes // 4 + SUMS.value)
    arguments = source, signs.values, images, signs.block, span, constants(w), constants(tile)
    gpu.launch(
        image_kernel, (ceil_div(tile.parts * tile.span, span), rows), *arguments, num_warps=THREADS // 32
    )
    return images


@triton.jit
def copy_image(source: tl.tuple, images: tl.tensor, shared: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """In place of `stage`."""
    image, squares = images + tl.program_id(1) * (T.shared_bytes // 4 + SUMS), 0.0
    for first in tl.static_range(0, T.shared_bytes // 4, T.span):
        word = tl.minimum(first + 4 * tl.arange(0, T.span // 4), T.shared_bytes // 4 - 4)
        ptx.start_copy(shared + 4 * word, image + word)
    if source.gain is not None:
        part = tl.arange(0, SUMS)
        squares = tl.sum(tl.load(image + T.shared_bytes // 4 + part, part < T.parts, 0.0))
    ptx.finish_copies()
    tl.debug_barrier()
    return 1 + 0 * squares, squares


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
