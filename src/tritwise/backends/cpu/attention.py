"""The host's side of attention: the paged cache, each step's tables, and the stages of a layer."""

from typing import NamedTuple

import numpy as np

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import attention as kernels
from tritwise.backends.cpu.memory import Buffer, Constants, address_of, round_up
from tritwise.backends.cpu.simd.floats import WIDTH
from tritwise.backends.cpu.simd.isa import LANES
from tritwise.backends.cpu.tiles import TILES, outer_tokens
from tritwise.errors import DeviceError
from tritwise.machine import available_memory
from tritwise.plan import Attention, Plan
from tritwise.step import MAX_ROWS, PAGE_TOKENS, Step
from tritwise.step import Rows as StepRows

UNITS_PER_THREAD = 4  # the fewest that keep the threads evenly busy
MIN_SPLIT_PAGES = 2
DIMENSION_TILE = max(WIDTH, LANES * max(TILES.outer.values()))


class Tiling(NamedTuple):
    """What a job must know of a step's attention."""

    queries: int  # in a tile
    tiles: int
    pages: int  # a power of two that no sequence exceeds


class Cache:
    """Each page is one piece of memory for all layers. Growing adds pages and moves none."""

    def __init__(self, plan: Plan, constants: Constants) -> None:
        layers = [op for op in plan.ops if isinstance(op, Attention)]
        self._constants, self._offsets, self._page_bytes = constants, {}, 0
        for op in layers:
            self._offsets[op] = self._page_bytes
            self._page_bytes += op.kv_heads * kernels.KEY_ROW * (op.head_dim + _padded(op))
        self._slabs: list[Buffer] = []
        self._addresses = np.empty(0, np.int64)
        self._tables: list[np.ndarray] = []  # the step's page tables, which its tiles point into
        self._positions, self._row_pages = np.zeros(MAX_ROWS, np.int32), np.zeros(MAX_ROWS, np.int64)
        self._turns = {
            op.rope: np.zeros((MAX_ROWS, 2, len(op.rope.frequencies)), np.float32) for op in layers
        }
        groups = {op.heads // op.kv_heads for op in layers}
        self._tiles = {group: np.zeros((MAX_ROWS * group, 3), np.int64) for group in groups}

    def reserve(self, pages: int) -> None:
        if (more := pages - len(self._addresses)) <= 0:
            return
        if (nbytes := more * self._page_bytes) > (free := available_memory()):
            raise DeviceError(f"The cache needs {nbytes >> 20} MiB more, but only {free >> 20} MiB are free.")
        slab = Buffer(nbytes, zeroed=True)
        self._slabs.append(slab)
        self._addresses = np.append(self._addresses, slab.address + self._page_bytes * np.arange(more))

    def begin(self, step: Step, rows: StepRows) -> tuple[tuple[int, Tiling], ...]:
        """Fill the tables for a step, and give the tiling for each size of group."""
        count = len(rows.positions)
        self._positions[:count] = rows.positions
        for rope, turns in self._turns.items():
            angles = rows.positions.astype(np.float32)[:, None] * rope.frequencies
            turns[:count, 0], turns[:count, 1] = (
                rope.magnitude * np.cos(angles),
                rope.magnitude * np.sin(angles),
            )
        self._tables = [self._addresses[list(segment.pages)] for segment in step.segments]
        ends = np.cumsum([len(segment.tokens) for segment in step.segments]).tolist()
        spans = list(zip([0, *ends], ends, self._tables, strict=False))
        for first, end, table in spans:
            self._row_pages[first:end] = table[rows.positions[first:end] // PAGE_TOKENS]
        longest = max(end - first for first, end, _ in spans)
        pages = 1 << (int(rows.positions.max()) // PAGE_TOKENS).bit_length()

        tilings = []
        for group, entries in self._tiles.items():
            width = outer_tokens(longest * group)
            tiles = [
                (query, min(width, end * group - query), address_of(table))
                for first, end, table in spans
                for query in range(first * group, end * group, width)
            ]
            entries[: len(tiles)] = tiles
            tilings.append((group, Tiling(width, len(tiles), pages)))
        return tuple(tilings)

    def sample_tilings(self, rows: int) -> tuple[tuple[int, Tiling], ...]:
        """Like `begin`'s, for a job that is not meant to run."""
        return tuple((group, Tiling(outer_tokens(rows * group), 1, 1)) for group in self._tiles)

    def add_stages(self, job: Job, op: Attention, qkv: Rows, out: Rows, rows: int, tiling: Tiling) -> None:
        group, padded, units = op.heads // op.kv_heads, _padded(op), tiling.tiles * op.kv_heads
        wanted = -(-UNITS_PER_THREAD * job.threads // units) if job.threads > 1 else 1
        splits = max(1, min(wanted, tiling.pages // MIN_SPLIT_PAGES))
        tokens = -(-tiling.pages // splits) * PAGE_TOKENS  # the most that a unit sees
        result_bytes = 4 * padded + kernels.FOOTER
        queries = job.workspace("queries", 4 * (rows * op.heads + tiling.queries) * padded)
        partials = job.workspace("partials", rows * op.heads * splits * result_bytes)
        heads = kernels.Heads(
            *qkv[:2], *out[:2], rows, op.kv_heads, group, op.head_dim, padded, self._offsets[op],
            *self._constants.norm(op.q_norm), *self._constants.norm(op.k_norm),
            len(op.rope.frequencies), address_of(self._turns[op.rope]),
            address_of(self._positions), address_of(self._row_pages), queries, partials,
            address_of(self._tiles[group]), tiling.tiles, splits,
            4 * (op.qkv.width - op.width) if op.gated else 0,
        )  # fmt: skip
        job.add(compiled(kernels.place_heads), heads, rows * op.kv_heads, 64 * group * padded, 4 * padded)
        tile = kernels.QueryTile(tiling.queries, TILES.outer[tiling.queries], op.head_dim, padded)
        scratch = tiling.queries * (result_bytes + 4 * tokens)
        job.add(
            compiled(kernels.attend, tile), heads, units * splits, tiling.queries * tokens * padded, scratch
        )
        job.add(compiled(kernels.merge_heads), heads, rows * op.heads, 8 * splits * padded, 4 * splits)


def _padded(op: Attention) -> int:
    return round_up(op.head_dim, DIMENSION_TILE)
