"""One attention op: its paged cache, and the dispatches that fill and read it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tritwise.backends.webgpu import tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.banks import Bank, Banks
from tritwise.backends.webgpu.gpu import Buffer
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.rows import StepBuffers
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.backends.webgpu.tuning import power_of_two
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
    gated: bool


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


def page_bytes(op: Attention) -> int:
    """Of one key head and its value head."""
    return 2 * PAGE_TOKENS * op.head_dim * 2


class AttentionLayer:
    def __init__(self, shaders: Shaders, op: Attention, step: StepBuffers) -> None:
        self.shaders, self.gpu, self.op, self.step = shaders, shaders.gpu, op, step
        norms = op.q_norm, op.k_norm
        gains = [np.ones(op.head_dim) if norm is None else norm.gain for norm in norms]
        self.gains = self.gpu.upload(np.array(gains, np.float32))
        sizes = op.heads, op.kv_heads, op.head_dim, len(op.rope.frequencies)
        self.shape = Shape(*sizes, bool(op.q_norm), bool(op.k_norm), op.gated)
        name = f"pages of {PAGE_TOKENS} tokens"
        self.memory = Banks(self.gpu, op.kv_heads, page_bytes(op), name, PAGES_AT_ONCE)

    def dispatches(self, qkv: WebGpuArray, out: WebGpuArray, schedule: Schedule) -> Iterator[Dispatch]:
        op, count, splits = self.op, len(qkv), schedule.splits
        sharing, quads = op.heads // op.kv_heads, op.head_dim // 4
        tile = tuning.attention(self.gpu, sharing, op.head_dim, count, *schedule)
        parts = min(power_of_two(tile.threads // quads + 1) // 2, tile.span, PAGE_TOKENS)
        result = out.buffer
        if splits > 1:
            result = self.shaders.scratch("partials", count * op.heads * splits * (quads + 1) * 16)
        for bank in self.memory.banks:
            if count > 1:
                yield self._dispatch(bank, qkv, None, 1, True, threads=64, heads=sharing, rows=1)
            yield self._dispatch(bank, qkv, result, splits, count == 1, parts=parts, **tile._asdict())
        if splits > 1:
            operands = {"partials": result, "qkv": qkv.buffer}, {"out": out.buffer}, {"splits": splits}
            yield self.shaders.dispatch("merge", count * op.heads, *operands, threads=256, shape=self.shape)

    def _dispatch(
        self, bank: Bank, qkv: WebGpuArray, result: Buffer | None, splits: int, store: bool, **tile: Any
    ) -> Dispatch:
        op, step = self.op, self.step
        reads = {"qkv": qkv.buffer, "gains": self.gains, "entries": step.entries, "tables": step.tables}
        writes = {"out": result}
        (writes if store else reads)["cache"] = bank.buffer
        params = {
            **bank.params,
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
