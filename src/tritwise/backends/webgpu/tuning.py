"""Which kernel and tile to use for a shape. The numbers were measured on an H100, through Vulkan.

A software adapter gets the smallest tiles, since it spends most of its time compiling.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tritwise.backends.webgpu.gpu import Gpu
from tritwise.backends.webgpu.matrix import Layout

GEMV_ROWS = 32  # with more tokens than this, a product is a GEMM
GEMV_SUMS = 1 << 17  # unless it has so few results that tiles would leave most cores idle
FLOAT_GEMV_ROWS = 48  # the float GEMM is the slower one
GEMV_TOKENS = 4  # share one pass over the weights
CORES = 132  # workgroups that a large GPU runs side by side


class Gemv(NamedTuple):
    """See `gemv.wgsl` and the two kernels that extend it."""

    threads: int
    lanes: int
    batch: int
    ahead: int = 1


class Gemm(NamedTuple):
    """See `gemm.wgsl`."""

    threads: int
    across: int
    quads: int
    tokens: int

    @property
    def rows(self) -> int:
        return self.threads // self.across * self.tokens

    @property
    def outputs(self) -> int:
        return 4 * self.across * self.quads


class Attend(NamedTuple):
    """See `attention.wgsl`."""

    threads: int
    span: int
    heads: int
    rows: int


# Each tile, and its time for a multiplication relative to the best.
SMALL_TILE = Gemm(64, 8, 1, 4)
FLOAT_TILES = {Gemm(256, 16, 2, 8): 1.0, Gemm(128, 8, 2, 8): 1.02, Gemm(128, 16, 1, 8): 1.2, SMALL_TILE: 1.55}
INT8_TILES = {Gemm(128, 32, 1, 16): 1.0, Gemm(128, 16, 1, 8): 1.09, SMALL_TILE: 1.25}


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def is_gemv(gpu: Gpu, rows: int, outputs: int, floats: bool) -> bool:
    if gpu.adapter.software:
        return rows <= GEMV_ROWS
    return rows <= (FLOAT_GEMV_ROWS if floats else GEMV_ROWS) or rows * outputs <= GEMV_SUMS


def packed_gemv(gpu: Gpu, outputs: int, layout: Layout, rule: str, tokens: int) -> Gemv:
    chunks = layout.chunks
    if gpu.adapter.software:
        return Gemv(64, min(power_of_two(chunks), 8 if chunks < 1024 else 64), 1)
    # Every workgroup prepares a lone token for itself, so a long one is best left to one on each core.
    costly = tokens == 1 and chunks > 64 and (layout.bits == 1 or rule == "int8_per_token")
    long = costly and _roomy(gpu) and gpu.thread_limit >= 512
    threads, groups = (512, CORES) if long else (256 if chunks > 32 else 128, 3 * CORES)
    lanes = max(power_of_two(4 * threads * groups // outputs + 1) // 2, min(8 * layout.bits, 32))
    lanes = min(lanes, power_of_two(chunks), threads)
    rounds = -(-chunks // lanes)
    unrolled = tokens == 1 and layout.bits <= 2 and rounds <= (4 if rule == "float" else 8)
    return Gemv(threads, lanes, rounds, min(rounds, 1 + long)) if unrolled else Gemv(threads, lanes, 1)


def dense_gemv(gpu: Gpu, outputs: int, columns: int, transposed: bool) -> Gemv:
    """The number of tokens has no say, so that it cannot change the order of a sum."""
    if gpu.adapter.software:
        return Gemv(64, 8 if columns < 65536 else 64, 1)
    if transposed:  # neighbouring threads take neighbouring outputs, if that leaves enough workgroups
        quads = min(max(power_of_two(outputs // (8 * CORES)), 2), 16)
        return Gemv(256, min(power_of_two(columns // 8), 256 // quads), 2)
    return Gemv(128, min(power_of_two(columns // 32), 128), 2)


def gemm(gpu: Gpu, tiles: Mapping[Gemm, float], rows: int, outputs: int, batches: int, lean: bool) -> Gemm:
    """The tile with which the busiest core finishes first. A `lean` kernel has no room for large ones."""

    def time(tile: Gemm) -> float:
        groups = batches * -(-rows // tile.rows) * -(-outputs // tile.outputs)
        return -(-groups // CORES) * tile.rows * tile.outputs * tiles[tile]

    if gpu.adapter.software:
        return SMALL_TILE
    return min((tile for tile in tiles if not lean or tile.quads * tile.tokens <= 8), key=time)


def norm(columns: int) -> tuple[int, int]:
    """Threads to a row, and the quads that each holds: 0 if there are too many."""
    quads = -(-columns // 4)
    threads = min(max(power_of_two(quads // 4), 32), 256)
    held = -(-quads // threads)
    return threads, held if held <= 8 else 0


def attention(gpu: Gpu, sharing: int, head_dim: int, rows: int, in_runs: bool, splits: int) -> Attend:
    """`sharing` query heads read each key head."""
    wide = 1 + (head_dim > 128)
    most_queries = 8 // wide  # what 16 KiB of workgroup memory holds
    heads = max(h for h in range(1, most_queries + 1) if sharing % h == 0)
    run = most_queries // heads if in_runs else 1
    if gpu.adapter.software:
        return Attend(64, 16 // wide, heads, run)
    if in_runs:
        return Attend(128, 32, heads, run)
    if rows == splits == 1:
        return Attend(256, 128 // wide, 1, 1)
    return Attend(256 if _roomy(gpu) else 128, 64 // wide, heads, 1)


def _roomy(gpu: Gpu) -> bool:
    return gpu.shared_limit >= 32 << 10
