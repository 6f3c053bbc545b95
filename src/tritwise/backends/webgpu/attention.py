"""One attention op: its paged cache, and the dispatches that fill and read it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.gpu import Buffer, Gpu, round_up
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.rows import StepBuffers
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.backends.webgpu.tuning import power_of_two
from tritwise.errors import DeviceError
from tritwise.plan import Attention
from tritwise.step import PAGE_TOKENS, Step

UNSPLIT_CONTEXT = 256  # a second dispatch to join splits costs about as much as reading this many positions
MAX_SPLITS = 32  # of all rows together
PAGES_AT_ONCE = 8  # growing the cache rebinds it, which takes as long as several steps


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    turned: int
    q_norm: bool
    k_norm: bool


class Schedule(NamedTuple):
    """How a step's attention is shared out."""

    in_runs: bool  # a workgroup takes several rows of a segment
    splits: int  # workgroups along the context

    @classmethod
    def of(cls, step: Step, rows: int) -> "Schedule":
        context = max(segment.start + len(segment.tokens) for segment in step.segments)
        splits = min(power_of_two(context // PAGE_TOKENS), MAX_SPLITS // power_of_two(rows))
        in_runs = rows > 16 and rows > 4 * len(step.segments)
        return cls(in_runs, max(splits, 1) if context > UNSPLIT_CONTEXT else 1)


class Bank(NamedTuple):
    """The cache of some key heads, as [head, page]. Several banks let a cache outgrow one binding."""

    heads: range
    buffer: Buffer


def page_bytes(op: Attention) -> int:
    """Of one key head and its value head."""
    return 2 * PAGE_TOKENS * op.head_dim * 2


def most_pages(gpu: Gpu, op: Attention) -> int:
    return gpu.binding_limit // page_bytes(op)


class AttentionLayer:
    def __init__(self, shaders: Shaders, op: Attention, step: StepBuffers) -> None:
        self.shaders, self.gpu, self.op, self.step = shaders, shaders.gpu, op, step
        norms = op.q_norm, op.k_norm
        gains = [np.ones(op.head_dim) if norm is None else norm.gain for norm in norms]
        self.gains = self.gpu.upload(np.array(gains, np.float32))
        self.shape = Shape(op.heads, op.kv_heads, op.head_dim, len(op.rope.frequencies), *map(bool, norms))
        self.pages = 0
        self.banks: list[Bank] = []

    def reserve(self, pages: int) -> None:
        if pages <= self.pages:
            return
        most, size, heads = most_pages(self.gpu, self.op), page_bytes(self.op), range(self.op.kv_heads)
        if pages > most:
            raise DeviceError(
                f"A cache of {pages * PAGE_TOKENS:,} tokens exceeds the {most * PAGE_TOKENS:,} that "
                f"{self.gpu.adapter} can bind. Use a shorter context, or another device."
            )
        pages = min(round_up(pages, PAGES_AT_ONCE), most)
        runs = [heads[first : first + most // pages] for first in heads[:: most // pages]]
        banks = [Bank(run, self.gpu.allocate(len(run) * pages * size)) for run in runs]

        def starts(banks: list[Bank], pages: int) -> list[tuple[Buffer, int]]:
            return [(buffer, index * pages * size) for run, buffer in banks for index in range(len(run))]

        if self.pages:
            places = zip(starts(self.banks, self.pages), starts(banks, pages), strict=True)
            self.gpu.copy((*old, *new, self.pages * size) for old, new in places)
            self.gpu.synchronize()  # frees the old cache before the next layer's grows
        self.banks, self.pages = banks, pages

    def dispatches(self, qkv: WebGpuArray, out: WebGpuArray, schedule: Schedule) -> Iterator[Dispatch]:
        op, count, splits = self.op, len(qkv), schedule.splits
        sharing, quads = op.heads // op.kv_heads, op.head_dim // 4
        tile = tuning.attention(self.gpu, sharing, op.head_dim, count, *schedule)
        parts = min(power_of_two(tile.threads // quads + 1) // 2, tile.span, PAGE_TOKENS)
        result = out.buffer
        if splits > 1:
            result = self.shaders.scratch("partials", count * op.heads * splits * (quads + 1) * 16)
        for bank in self.banks:
            if count > 1:
                yield self._dispatch(bank, qkv, None, 1, True, threads=64, heads=sharing, rows=1)
            yield self._dispatch(bank, qkv, result, splits, count == 1, parts=parts, **tile._asdict())
        if splits > 1:
            operands = {"partials": result}, {"out": out.buffer}, {"splits": splits}
            yield self.shaders.dispatch("merge", count * op.heads, *operands, threads=256, quads=quads)

    def _dispatch(
        self, bank: Bank, qkv: WebGpuArray, result: Buffer | None, splits: int, store: bool, **tile: Any
    ) -> Dispatch:
        op, step = self.op, self.step
        reads = {"qkv": qkv.buffer, "gains": self.gains, "entries": step.entries, "tables": step.tables}
        writes = {"out": result}
        (writes if store else reads)["cache"] = bank.buffer
        params = {
            "first_head": bank.heads.start,
            "head_count": len(bank.heads),
            "table_length": step.table_length,
            "first_turn": step.first_turn(op.rope),
            "splits": splits,
            "q_eps": float(op.q_norm.eps if op.q_norm else 0),
            "k_eps": float(op.k_norm.eps if op.k_norm else 0),
        }
        groups = len(qkv) * len(bank.heads) * op.heads // op.kv_heads // tile["heads"] * splits
        stages = {"store": store, "attend": result is not None, "split": splits > 1}
        constants = {"shape": self.shape, "turns": step.turns, "page_tokens": PAGE_TOKENS}
        return self.shaders.baking(len(qkv) == splits == 1).dispatch(
            "attention", groups, reads, writes, params, **constants, **stages, **tile
        )
