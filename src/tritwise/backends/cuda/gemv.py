"""Quantised weights times one row: y[N] = w[N, K] @ x[K], in a single launch unless x is to be rotated.

Tiling    A thread owns one chunk of several rows, and LANES threads lie along K. A program walks its tiles
          of BLOCK_N whole rows with the next one already in registers. The first two are loaded before the
          kernel that makes x has finished.
int8      x has a step per 16 values. Unpacking is one mask for four weights: the shift that it leaves
          undone is folded into the step, and the zero point into the sum of the 16.
float     x is only added, to one sum for each bit in which its code differs from the zero point. So a huge
          x that meets a weight of 0 costs no accuracy.
Overflow  A field's dot product is at most 16 * 255 * 127. Whole rows are summed in int32 only for
          "int8_per_token" on codes of 1 or 2 bits, within `base.MAX_COLUMNS`.
"""

# Kernels grow tuples, and compare types that are constants.
# mypy: disable-error-code="assignment"
# ruff: noqa: SIM300

import triton
import triton.language as tl

from tritwise.backends.cuda import ptx
from tritwise.backends.cuda.gpu import Gpu, ceil_div, constants
from tritwise.backends.cuda.operands import (
    Epilogue,
    Source,
    Target,
    finish_vector,
    offset,
    vector_rows,
)
from tritwise.backends.cuda.rotation import Signs
from tritwise.backends.cuda.staging import copy_image, normed, rotated_images, stage
from tritwise.backends.cuda.tiles import REGISTERS, THREADS, VectorTile
from tritwise.backends.cuda.weights import CudaPacked
from tritwise.plan import Rule


@triton.jit
def _load_tile(
    w: tl.tuple, tile: tl.tensor, n_count: tl.tensor, EPILOGUE: tl.constexpr, W: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """For each step along K, a chunk's four words, and the scale and minimum of each of its groups."""
    n = tl.minimum(tile * T.block_n + vector_rows(T.block_n, EPILOGUE), n_count - 1).to(tl.int64)
    words, scales = (), ()
    for step in tl.static_range(T.phases * T.steps):
        chunk = tl.minimum(step * T.lanes + tl.arange(0, T.lanes)[None, :], W.chunks - 1)
        words += (ptx.load_chunk(w.codes + (n * W.chunks + chunk) * 4),)
        if W.group:
            for piece in tl.static_range(T.pieces):
                at = n * W.groups + chunk * (16 * W.fields) // W.group + piece
                scales += (ptx.load_constant(w.scales + at),)
                if w.minimums is not None:
                    scales += (ptx.load_constant(w.minimums + at),)
    if not W.group:
        scales += (ptx.load_constant(w.scales + n),)
    return words, scales


@triton.jit
def _float_pieces(words: tl.tuple, at: tl.tensor, W: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """For each group of a chunk: its levels times x, and the sum of that x."""
    FIELDS: tl.constexpr = W.fields // T.pieces
    FLIP: tl.constexpr = 0 if W.bits == 1 else W.zero
    planes = (tl.zeros((T.block_n, T.lanes), tl.float32),) * (T.pieces * W.bits)
    totals = (tl.zeros((1, T.lanes), tl.float32),) * T.pieces
    for i in tl.static_range(4):
        word = words[i].to(tl.uint32, bitcast=True) ^ FLIP * (0xFFFFFFFF // ((1 << W.bits) - 1))
        x = ()
        for quad in tl.static_range(W.fields):
            bits = ptx.load_shared4(at + (i * W.fields + quad) * T.pitch * 16)
            for j in tl.static_range(4):
                x += (bits[j].to(tl.float32, bitcast=True),)
        for byte in tl.static_range(4):
            planes = ptx.add_where_set(planes, x[byte * W.fields : (byte + 1) * W.fields], word, byte)
        added = ()
        for piece in tl.static_range(T.pieces):
            total = totals[piece]
            for code in tl.static_range(4 * FIELDS):
                total += x[code // FIELDS * W.fields + piece * FIELDS + code % FIELDS]
            added += (total,)
        totals = added
    pieces = ()
    for piece in tl.static_range(T.pieces):
        part = planes[piece * W.bits] * (W.stride if FLIP % 2 == 0 else -1)
        for bit in tl.static_range(1, W.bits):
            part += planes[piece * W.bits + bit] * ((1 - 2 * (FLIP >> bit & 1)) * 2**bit)
        if W.zero != FLIP:
            part -= totals[piece]
        pieces += ((part, totals[piece]),)
    return pieces


@triton.jit
def _byte_piece(
    words: tl.tuple,
    shared: tl.tensor,
    chunk: tl.tensor,
    FIRST: tl.constexpr,
    SUM: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tuple:
    """One of `_float_pieces`, for x in bytes."""
    part, total = tl.zeros((T.block_n, T.lanes), SUM), tl.zeros((1, T.lanes), SUM)
    for field in tl.static_range(FIRST, FIRST + W.fields // T.pieces):
        slot = field * T.pitch + chunk
        x = ptx.load_shared4(shared + slot * 16)
        step, block_total = ptx.load_shared2(shared + W.fields * T.pitch * 16 + slot * 8)
        dot = tl.zeros(part.shape, tl.int32)
        for i in tl.static_range(4):
            codes = words[i].to(tl.uint32, bitcast=True) & ((1 << W.bits) - 1) * 0x01010101 << W.bits * field
            dot = ptx.dot4(codes, x[i], dot)
        if SUM == tl.int32:
            part += (dot >> W.bits * field) * W.stride
        else:
            part += dot.to(tl.float32) * step.to(tl.float32, bitcast=True)
        total += block_total.to(SUM, bitcast=True)
    return part - W.zero * total, total


@triton.jit
def _multiply(
    held: tl.tuple,
    shared: tl.tensor,
    PHASE: tl.constexpr,
    MINIMUMS: tl.constexpr,
    RULE: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """A tile's sums over a phase, as [BLOCK_N, 1]."""
    words, scales = held
    SUM: tl.constexpr = tl.int32 if RULE == "int8_per_token" else tl.float32
    FIELDS: tl.constexpr = W.fields // T.pieces
    sums = tl.zeros((T.block_n, T.lanes), tl.float32 if W.group else SUM)
    for step in tl.static_range(PHASE * T.steps, (PHASE + 1) * T.steps):
        chunk = step % T.steps * T.lanes + tl.arange(0, T.lanes)[None, :]
        if RULE == "float":
            pieces = _float_pieces(words[step], shared + chunk * 16, W, T)
        for piece in tl.static_range(T.pieces):
            if RULE == "float":
                part, total = pieces[piece]
            else:
                part, total = _byte_piece(words[step], shared, chunk, piece * FIELDS, SUM, W, T)
            if not W.group:
                sums += part
            elif MINIMUMS:
                sums += part.to(tl.float32) * scales[2 * (step * T.pieces + piece)]
                sums -= total.to(tl.float32) * scales[2 * (step * T.pieces + piece) + 1]
            else:
                sums += part.to(tl.float32) * scales[step * T.pieces + piece]
    y = tl.sum(sums, 1, keep_dims=True).to(tl.float32)
    if not W.group:
        y *= scales[0]
    return y


@triton.jit
def gemv_kernel(
    w: tl.tuple,
    source: tl.tuple,
    images: tl.tensor,
    target: tl.tuple,
    n_count: tl.tensor,
    RULE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    base = offset(tl.program_id(1), target.row_stride)
    first, programs, tiles = tl.program_id(0), tl.num_programs(0), tl.cdiv(n_count, T.block_n)
    held = _load_tile(w, first, n_count, EPILOGUE, W, T)
    if T.walks:
        # A program with one tile reads it again: all reading the last row would queue at one part of L2.
        second = tl.where(first + programs < tiles, first + programs, first)
        following = _load_tile(w, second, n_count, EPILOGUE, W, T)
    gains = ()
    if source.gain is not None and images is None:
        for part in tl.static_range(T.phases * T.parts):
            k = part * T.span + tl.arange(0, T.span)
            gains += (tl.load(source.gain + k, k < W.columns, 0.0),)
    shared = ptx.shared_memory(T.shared_bytes)
    ptx.wait(HOPPER)
    ptx.release(HOPPER)  # any sooner, and the next kernel's programs crowd the processors that are free first
    if images is None:
        factor, squares = stage(source, gains, shared, 0, RULE, W, T)
    else:
        factor, squares = copy_image(source, images, shared, T)

    if T.walks:
        factor = normed(factor, squares, source, RULE, W)
        for tile in range(first, tiles, programs):
            y = _multiply(held, shared, 0, w.minimums is not None, RULE, W, T)
            held = following
            if tile + 2 * programs < tiles:
                following = _load_tile(w, tile + 2 * programs, n_count, EPILOGUE, W, T)
            finish_vector(y * factor, target, base, tile * T.block_n, n_count, T.lanes, EPILOGUE)
    else:
        y = _multiply(held, shared, 0, w.minimums is not None, RULE, W, T)
        for phase in tl.static_range(1, T.phases):
            tl.debug_barrier()
            more = stage(source, gains, shared, phase, RULE, W, T)
            factor, squares = factor * more[0], squares + more[1]
            y += _multiply(held, shared, phase, w.minimums is not None, RULE, W, T)
        factor = normed(factor, squares, source, RULE, W)
        finish_vector(y * factor, target, base, first * T.block_n, n_count, T.lanes, EPILOGUE)


def gemv(
    gpu: Gpu,
    source: Source,
    w: CudaPacked,
    rule: Rule,
    target: Target,
    epilogue: Epilogue,
    tile: VectorTile,
    signs: Signs | None,
) -> None:
    """Each row of `source` gets programs of its own. Only "int8" takes `signs`."""
    images = signs and rotated_images(gpu, source, signs, w.layout, tile)
    n = w.shape[0]
    tiles = ceil_div(n, tile.block_n)
    programs = min(tiles, tile.programs)
    if signs:  # no more than it takes to finish as soon, which leaves room for the programs that rotate
        programs = ceil_div(tiles, ceil_div(tiles, programs))
    arguments = w.arrays, source, images, target, n, rule, epilogue, constants(w.layout), constants(tile)
    gpu.launch(
        gemv_kernel, (programs, source.x.shape[0]), *arguments, num_warps=THREADS // 32, maxnreg=REGISTERS
    )
