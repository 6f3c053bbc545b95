"""Which kernel multiplies by a quantised matrix, and in what tiles. Nothing is tuned at run time.

The numbers were measured on an H100, on the layers of Bonsai and BitNet, alone and in whole steps.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above, power_below
from tritwise.backends.cuda.weights import Layout
from tritwise.plan import Rule

MAX_VECTOR_ROWS = 2
THREADS = 256  # of a vector program
REGISTERS = 128  # so that two vector programs fit on a processor, of one kernel or of two
MAX_HELD = 60  # of those registers may hold weights; a program that walks has two tiles of up to 40
MAX_STAGED_BYTES = 47 << 10  # of the 48 KiB that a kernel may declare; reductions need the rest
MAX_UNFLUSHED_COLUMNS = 1 << 16  # tensor cores cut their sums short, where float32 additions round

Operand = Literal["int8", "float16", "bfloat16"]
Scaling = Literal["weights", "blocks", "rows"]


@dataclass(frozen=True)
class VectorTile:
    block_n: int
    lanes: int  # threads along K
    programs: int = field(repr=False)  # at most; no kernel is compiled for it
    walks: bool  # whether a program has more than one tile
    phases: int  # parts of x that are in shared memory one after the other
    steps: int  # chunks that a thread has of each of its rows, in a phase
    pieces: int  # groups in a chunk
    span: int  # values of x that the threads stage at once
    parts: int  # spans in a phase
    pitch: int  # chunks from one field's staged values to the next's; the excess spreads stores over banks
    shared_bytes: int


@dataclass(frozen=True)
class MatrixTile:
    block_n: int
    block_m: int
    block_k: int
    stages: int
    splits: int
    blocks: int  # in a split
    operand: Operand
    scaling: Scaling
    integer_sums: bool
    pieces: int  # products in a block: more than one where a chunk spans several groups
    groups: int  # scales in a piece


@lru_cache(maxsize=4096)
def choose(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> VectorTile | MatrixTile:
    if m <= MAX_VECTOR_ROWS:
        for phases in 1, 2:
            tile = _vector_tile(gpu, w, rule, n, *_vector_shape(gpu, w, n), phases)
            if tile.shared_bytes <= MAX_STAGED_BYTES and (
                phases == 1 or (rule == "float" and not tile.walks)
            ):
                return tile
    return _matrix_tile(gpu, w, fits_float16, rule, m, n)


def _pieces(w: Layout) -> int:
    return max(1, 16 * w.fields // w.group) if w.group else 1


def _vector_shape(gpu: Gpu, w: Layout, n: int) -> tuple[int, int]:
    """Rows and lanes: one tile to a processor if the registers allow it, else two, else tiles to walk."""
    lanes = 16 if w.chunks <= 48 else 32 if w.chunks <= 192 else min(power_above(w.chunks // 6), THREADS)
    for per_processor, most in (1, 40), (2, MAX_HELD):
        rows = power_above(ceil_div(n * lanes, THREADS * per_processor * gpu.processors))  # of a thread
        if rows <= 4 and rows * ceil_div(w.chunks, lanes) * (4 + _pieces(w)) <= most:
            return max(rows * THREADS // lanes, 2), lanes
    lanes = max(lanes, 32) if w.chunks % 32 == 0 else lanes
    rows = min(power_below(40 // (ceil_div(w.chunks, lanes) * (4 + _pieces(w)))), 4)
    return max(rows * THREADS // lanes, 2), lanes


def _vector_tile(
    gpu: Gpu, w: Layout, rule: Rule, n: int, block_n: int, lanes: int, phases: int
) -> VectorTile:
    width, span, steps = 16 * w.fields, 4 * THREADS, ceil_div(w.chunks, lanes * phases)
    parts, programs = ceil_div(steps * lanes * width, span), 2 * gpu.processors
    pitch = parts * span // width + (1 if rule == "float" else 8 // w.fields)
    shared_bytes = pitch * w.fields * (64 if rule == "float" else 24)
    staging = span, parts, pitch, shared_bytes
    return VectorTile(block_n, lanes, programs, n > block_n * programs, phases, steps, _pieces(w), *staging)


def _arithmetic(w: Layout, fits_float16: bool, rule: Rule, m: int) -> tuple[Operand, Scaling]:
    if rule == "float":
        return "bfloat16", "blocks"
    if rule == "int8_per_token":
        return "int8" if w.bits <= 4 and w.group != 16 else "float16", "blocks" if w.group else "rows"
    if w.columns > MAX_UNFLUSHED_COLUMNS:
        return "float16", "blocks"
    if not w.group:
        return "float16", "rows"
    fewer_sums_than_weights = m <= 16 and w.group >= 128
    return "float16", "weights" if fits_float16 and not fewer_sums_than_weights else "blocks"


POLICY = dict(small=4, mid=3, tall16=9999, k64=128, least=512, blocks=True, pow2=False)


def _matrix_tile(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> MatrixTile:
    P = POLICY
    operand, scaling = _arithmetic(w, fits_float16, rule, m if P["blocks"] else 99)
    block_m = min(max(power_above(m), 16), 32 if rule == "float" else 128)
    m_tiles = ceil_div(m, block_m)
    tall_tiles = ceil_div(n, 128) * m_tiles / gpu.processors
    tall = (tall_tiles >= (1 if rule == "float" else 4) and (scaling != "blocks" or block_m <= 32)) or (
        m <= 16 and n >= P["tall16"]
    )
    block_n = 128 if tall else 64
    if scaling == "blocks":
        block_k = min(w.group or 128, 128)
    else:
        block_k = (256 if m <= 32 else P["k64"] if m <= 64 else 128) * (
            2 if operand == "int8" and not tall else 1
        )
    block_k = 16 * w.fields if _pieces(w) > 1 else max(block_k, 16 * w.fields)

    wanted = (
        (P["small"] if m <= 32 else P["mid"] if m <= 64 else 2)
        * gpu.processors
        // (ceil_div(n, block_n) * m_tiles)
    )
    wanted = power_below(wanted) if P["pow2"] else wanted
    blocks = ceil_div(w.columns, block_k * max(1, min(wanted, w.columns // P["least"], 8)))
    deep = block_m * block_k <= 8192 and rule != "float"
    stages = (4 if deep else 3) - (gpu.shared_bytes < 128 << 10)
    groups = max(1, block_k // _pieces(w) // (w.group or block_k))
    shape = block_n, block_m, block_k, stages, ceil_div(w.columns, block_k * blocks), blocks
    return MatrixTile(*shape, operand, scaling, (operand, scaling) == ("int8", "rows"), _pieces(w), groups)
