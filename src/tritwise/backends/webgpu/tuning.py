"""Which kernel and tile to use for a shape. The numbers were measured on an H100, through Vulkan."""

from typing import NamedTuple

from tritwise.backends.webgpu.gpu import Gpu
from tritwise.backends.webgpu.matrix import Layout

GEMV_ROWS = 16  # with more tokens than this, a product is a GEMM
GEMV_TOKENS = 4  # share one pass over the weights
BUSY_GROUPS = 128  # workgroups that keep a large GPU busy


class Gemv(NamedTuple):
    """See `gemv.wgsl`."""

    threads: int
    lanes: int
    ahead: int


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


FLOAT_TILES = Gemm(256, 16, 2, 8), Gemm(128, 16, 1, 8), Gemm(64, 8, 1, 4)  # largest first
INT8_TILES = Gemm(128, 16, 2, 8), Gemm(128, 16, 1, 8), Gemm(64, 8, 1, 4)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def packed_gemv(gpu: Gpu, outputs: int, layout: Layout, rule: str, tokens: int) -> Gemv:
    if gpu.adapter.software:
        return Gemv(64, min(power_of_two(layout.chunks), 8 if layout.chunks < 1024 else 64), 1)
    threads = 256
    lanes = max(power_of_two(4 * threads * BUSY_GROUPS // outputs), 8)
    lanes = min(lanes, power_of_two(layout.chunks), threads)
    turns = -(-layout.chunks // lanes)
    return Gemv(threads, lanes, min(turns, 2 if layout.bits <= 2 and tokens == 1 else 1))


def dense_gemv(gpu: Gpu, outputs: int, columns: int) -> Gemv:
    """The number of tokens has no say, so that it cannot change the order of a sum."""
    if gpu.adapter.software:
        return Gemv(64, 8 if columns < 65536 else 64, 1)
    lanes = 32 if outputs >= 16384 else 128
    return Gemv(128, min(lanes, power_of_two(columns // 16)), 4)


def gemm(gpu: Gpu, tiles: tuple[Gemm, ...], rows: int, outputs: int, batches: int = 1) -> Gemm:
    """The largest tile that the tokens fill and that still gives enough workgroups."""
    for tile in () if gpu.adapter.software else tiles:
        groups = batches * -(-rows // tile.rows) * -(-outputs // tile.outputs)
        if groups >= 2 * BUSY_GROUPS and rows > tile.rows // 2:
            return tile
    return tiles[-1]


def norm(gpu: Gpu, columns: int) -> tuple[int, int]:
    """Threads to a row, and the quads that each holds: 0 if there are too many."""
    quads = -(-columns // 4)
    threads = min(max(power_of_two(quads // 4), 32), 256)
    held = -(-quads // threads)
    return threads, held if held <= 8 else 0
