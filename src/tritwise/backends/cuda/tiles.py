"""Which kernel multiplies by a quantised matrix, and in what tiles. Nothing is tuned at run time.

The numbers were measured on an H100, on the layers of Bonsai and BitNet, inside whole decoding steps.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above, power_below
from tritwise.backends.cuda.weights import Layout
from tritwise.plan import Rule

MAX_STAGED_BYTES = 47 << 10  # of the 48 KiB that a kernel may declare; reductions need the rest
MAX_VECTOR_ROWS = 2
MAX_UNFLUSHED_COLUMNS = 1 << 16  # tensor cores cut their sums short, where float32 additions round


@dataclass(frozen=True)
class VectorTile:
    block_n: int
    lanes: int  # threads along K
    warps: int
    registers: int  # few enough for the next kernel to fit beside this one
    programs: int = field(repr=False)  # at most; no kernel is compiled for it
    walks: bool  # whether a program has more than one tile
    steps: int  # chunks that a thread has of each of its rows
    pieces: int  # groups in a chunk
    span: int  # values of x that are staged at once
    parts: int  # spans in a row
    pitch: int  # chunks from one field's staged values to the next's; the excess spreads stores over banks
    shared_bytes: int


@dataclass(frozen=True)
class MatrixTile:
    block_n: int
    block_m: int
    block_k: int
    warps: int
    stages: int
    splits: int
    blocks: int  # in a split
    prefetch: bool
    operand: Literal["int8", "float16", "bfloat16"]
    scaling: Literal["weights", "blocks", "rows"]
    integer_sums: bool
    pieces: int  # products in a block: more than one where a chunk spans several groups
    groups: int  # scales in a piece


def vector_tile(
    w: Layout, n: int, rule: Rule, block_n: int, lanes: int, warps: int, programs: int, registers: int
) -> VectorTile:
    """Work out what follows from the free choices."""
    width, span, steps = 16 * w.fields, 128 * warps, ceil_div(w.chunks, lanes)
    parts = ceil_div(steps * lanes * width, span)
    pitch = parts * span // width + (1 if rule == "float" else 8 // w.fields)
    shared_bytes = pitch * w.fields * (64 if rule == "float" else 24)
    walks, pieces = n > block_n * programs, max(1, width // (w.group or width))
    return VectorTile(block_n, lanes, warps, registers, programs, walks, steps, pieces, span, parts, pitch, shared_bytes)


def matrix_tile(
    w: Layout,
    fits_float16: bool,
    rule: Rule,
    block_n: int,
    block_m: int,
    block_k: int,
    warps: int,
    stages: int,
    splits: int,
    prefetch: bool,
) -> MatrixTile:
    """Work out what follows from the free choices; `block_k` shrinks where the scales need that."""
    width, long = 16 * w.fields, w.columns > MAX_UNFLUSHED_COLUMNS
    operand: Literal["int8", "float16", "bfloat16"] = "bfloat16" if rule == "float" else "float16"
    if rule == "int8_per_token" and w.bits <= 4 and w.group != 16:
        operand = "int8"
    scaling: Literal["weights", "blocks", "rows"] = "blocks"
    if not w.group and (operand == "int8" or (rule == "int8" and not long)):
        scaling = "rows"
    elif rule == "int8" and fits_float16 and not long:
        scaling = "weights"
    else:
        block_k = min(w.group or 128, 128)
    pieces = max(1, width // (w.group or width))
    block_k = width if pieces > 1 else max(block_k, width)
    groups = max(1, block_k // pieces // (w.group or block_k))
    blocks = ceil_div(w.columns, block_k * splits)
    shape = block_n, block_m, block_k, warps, stages, ceil_div(w.columns, block_k * blocks), blocks
    return MatrixTile(*shape, prefetch, operand, scaling, (operand, scaling) == ("int8", "rows"), pieces, groups)


@lru_cache(maxsize=4096)
def choose(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> VectorTile | MatrixTile:
    if m <= MAX_VECTOR_ROWS and (tile := _choose_vector(gpu, w, rule, n)):
        return tile
    return _choose_matrix(gpu, w, fits_float16, rule, m, n)


def _choose_vector(gpu: Gpu, w: Layout, rule: Rule, n: int) -> VectorTile | None:
    """One tile to a processor if the registers allow it, else two, else two programs that walk."""
    lanes = 16 if w.chunks <= 48 else 32 if w.chunks <= 192 else power_above(ceil_div(w.chunks, 4))
    held = ceil_div(w.chunks, lanes) * (4 + max(1, 16 * w.fields // (w.group or w.columns + 128)))  # for each row
    across = max(1, 256 // lanes)  # rows that the threads of a program cover at once
    rows = power_above(ceil_div(n, across * gpu.processors))
    if rows > 4 or rows * held > 40:
        rows = max(1, rows // 2)
    if rows > 4 or rows * held > 60:
        rows = min(4, power_below(40 // held))
    block_n = max(rows * across, 2)
    tile = vector_tile(w, n, rule, block_n, min(lanes, 256), 8, 2 * gpu.processors, 128)
    return tile if tile.shared_bytes <= MAX_STAGED_BYTES else None


def _choose_matrix(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> MatrixTile:
    block_m = min(max(power_above(m), 16), 32 if rule == "float" else 128)
    m_tiles = ceil_div(m, block_m)
    tall = ceil_div(n, 128) * m_tiles >= (5 if rule != "float" else 1) * gpu.processors
    block_n, tiles = (128, ceil_div(n, 128) * m_tiles) if tall else (64, ceil_div(n, 64) * m_tiles)
    splits = min(power_below((4 if m <= 32 else 3 if m <= 64 else 2) * gpu.processors // tiles), 8, power_below(w.columns // 512))
    block_k = (256 if m <= 32 else 128) * (2 if rule == "int8_per_token" and not w.group else 1)
    stages = 2 if gpu.shared_bytes < 128 << 10 else 4 if block_m * block_k <= 8192 and rule != "float" else 3
    return matrix_tile(w, fits_float16, rule, block_n, block_m, block_k, 4, stages, splits, False)
