"""Which kernel multiplies by a quantised matrix, and in what tiles. Nothing is tuned at run time.

The numbers were measured on an H100, on the layers of Bonsai and BitNet, alone and in whole steps.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from tritwise.backends.cuda.gpu import Gpu, ceil_div, power_above, power_below
from tritwise.backends.cuda.splits import MAX_SPLITS
from tritwise.backends.cuda.weights import Layout
from tritwise.plan import Rule

MAX_VECTOR_ROWS = 4
VECTOR_WORK = 50e6  # bits. Tensor cores take as long as 1.6 rows take alone, and their launches as this much
THREADS = 256  # of a vector program
REGISTERS = 128  # so that two vector programs fit on a processor, of one kernel or of two
MAX_HELD = 60  # of those registers may hold weights; a program that walks has two tiles of up to 40
MAX_STAGED_BYTES = 47 << 10  # of the 48 KiB that a kernel may declare; reductions need the rest
MAX_UNFLUSHED_COLUMNS = 1 << 16  # tensor cores cut their sums short, where float32 additions round
FEW_TILES = 0.2  # to a processor, below which only the time of the longest program counts
ENOUGH_TILES = 0.7  # to a processor, so that up to 16 rows gain nothing from splitting K

Operand = Literal["int8", "float16", "bfloat16"]
Scaling = Literal["weights", "blocks", "rows"]


class Blocking(NamedTuple):
    n: int
    m: int
    k: int
    stages: int


TALL = Blocking(128, 128, 128, 4)

# For many rows: the programs that fit on a processor, and the microseconds they take over 4096 columns.
WAVES: dict[Operand, dict[Blocking, tuple[int, float]]] = {
    "float16": {
        Blocking(64, 128, 128, 4): (1, 17),
        Blocking(64, 128, 128, 3): (2, 28),
        Blocking(128, 128, 128, 3): (2, 50),
    },
    "int8": {
        Blocking(64, 64, 256, 4): (2, 9),
        Blocking(64, 128, 256, 3): (2, 14),
        Blocking(64, 128, 128, 4): (3, 20.5),
        Blocking(64, 256, 128, 3): (2, 27),
        TALL: (2, 25.5),
    },
}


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
    asynchronous: bool  # whether the card has Hopper's `wgmma`
    splits: int
    blocks: int  # in a split
    operand: Operand
    scaling: Scaling
    integer_sums: bool
    pieces: int  # products in a block: more than one where a chunk spans several groups
    groups: int  # scales in a piece


@lru_cache(maxsize=4096)
def choose(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> VectorTile | MatrixTile:
    work = n * w.columns * max(w.bits, 2) * (m - 1.6)
    if m <= MAX_VECTOR_ROWS and work <= (2 if rule == "int8" else 1) * VECTOR_WORK:
        block_n, lanes = _vector_shape(gpu, w, n)
        for phases in 1, 3 if ceil_div(w.chunks, lanes) % 3 == 0 else 2:
            tile = _vector_tile(gpu, w, rule, n, block_n, lanes, phases)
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


def _arithmetic(w: Layout, fits_float16: bool, rule: Rule, short: bool) -> tuple[Operand, Scaling]:
    """A `short` product has so few rows and columns that scaling sums costs less than scaling weights."""
    if rule == "float":
        return "bfloat16", "blocks"
    if rule == "int8_per_token":
        return "int8" if w.bits <= 4 and w.group != 16 else "float16", "blocks" if w.group else "rows"
    if w.columns > MAX_UNFLUSHED_COLUMNS:
        return "float16", "blocks"
    if not w.group:
        return "float16", "rows"
    return "float16", "weights" if fits_float16 and not (short and w.group >= 128) else "blocks"


def _matrix_tile(gpu: Gpu, w: Layout, fits_float16: bool, rule: Rule, m: int, n: int) -> MatrixTile:
    spread = ceil_div(n, 64) / gpu.processors  # tiles of the least height to a processor
    operand, scaling = _arithmetic(w, fits_float16, rule, m <= 16 and spread < ENOUGH_TILES)
    if scaling == "blocks":
        blocking, splits = _scaled_blocks(gpu, w, rule, m, n)
    elif (sparse := spread * ceil_div(m, 32)) < FEW_TILES and m > 16:
        blocking, splits = Blocking(64, 32, 256, 4), min(int(2 / sparse), w.columns // 256)
    elif m <= 64:
        blocking, splits = _few_rows(operand, m, w.columns, spread)
    else:
        blocking, splits = _many_rows(gpu, operand, m, n, w.columns)
    block_n, block_m, block_k, stages = blocking
    pieces, chunk = _pieces(w), 16 * w.fields
    block_k = chunk if pieces > 1 else max(block_k, chunk)
    blocks = ceil_div(w.columns, block_k * max(1, min(splits, MAX_SPLITS)))
    groups = max(1, block_k // pieces // (w.group or block_k))
    shape = block_n, block_m, block_k, stages - (gpu.shared_bytes < 128 << 10), gpu.generation == 9
    work = ceil_div(w.columns, block_k * blocks), blocks, operand, scaling
    return MatrixTile(*shape, *work, (operand, scaling) == ("int8", "rows"), pieces, groups)


def _scaled_blocks(gpu: Gpu, w: Layout, rule: Rule, m: int, n: int) -> tuple[Blocking, int]:
    """The blocking and the splits where each block has sums of its own, which take registers."""
    block_m = min(max(power_above(m), 16), 32 if rule == "float" else 128)
    block_k, m_tiles = min(w.group or 128, 128), ceil_div(m, block_m)
    tall = block_m <= 32 and ceil_div(n, 128) * m_tiles >= (1 if rule == "float" else 4) * gpu.processors
    block_n, stages = 128 if tall else 64, 4 if block_m * block_k <= 8192 and rule != "float" else 3
    programs = (4 if m <= 32 else 3 if m <= 64 else 2) * gpu.processors
    tiles = ceil_div(n, block_n) * m_tiles
    most = w.columns // 128 if tiles < FEW_TILES * gpu.processors else min(w.columns // 512, 8)
    splits = min(programs // tiles, most)
    return Blocking(block_n, block_m, block_k, stages), splits


def _few_rows(operand: Operand, m: int, k: int, spread: float) -> tuple[Blocking, int]:
    """Each round of a program's loop has a fixed cost, so blocks are long and splits few."""
    if m <= 16 and spread >= ENOUGH_TILES:
        return Blocking(64, 16, 512, 3), 1
    block_m = max(power_above(m), 16)
    if operand == "int8":
        return Blocking(64, block_m, 256, 3 if m > 32 else 4), min(int(1.5 / spread), k // 1024)
    if m <= 32:
        return Blocking(64, block_m, 256, 4), min(int(3 / spread), k // 512)
    if spread > 2 or (spread < 1 and k % 1024):  # three programs fit on a processor, not two
        return Blocking(64, 64, 128, 4), min(int(3 / spread), k // 512)
    return Blocking(64, 64, 256, 3), min(int(2 / spread), k // 512)


def _many_rows(gpu: Gpu, operand: Operand, m: int, n: int, k: int) -> tuple[Blocking, int]:
    """Programs run in waves, and a wave takes as long whether or not it is full."""
    if operand == "int8" and ceil_div(n, TALL.n) * ceil_div(m, TALL.m) >= 4 * gpu.processors:
        return TALL, 1  # over many waves, lower tiles wait for L2

    def microseconds(choice: tuple[Blocking, int]) -> float:
        blocking, splits = choice
        resident, wave = WAVES[operand][blocking]
        programs = ceil_div(n, blocking.n) * ceil_div(m, blocking.m) * splits
        adding = 2 + splits * m * n * 1.6e-6 if splits > 1 else 0
        return ceil_div(programs, resident * gpu.processors) * (2 + wave * k / 4096 / splits) + adding

    return min(product(WAVES[operand], range(1, 1 + max(1, min(k // 1024, 4)))), key=microseconds)
