"""A plan as prebuilt dispatches.

Everything that changes from step to step lies in buffers, so a step only re-encodes a list. Steps are
padded to a few sizes, each with its own list, and a product prepares its own input: decoding one
sequence takes five dispatches a layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tritwise.backends.base import Backend, Program
from tritwise.backends.loading import load_weights
from tritwise.backends.webgpu import linear, matrix, tuning
from tritwise.backends.webgpu.array import WebGpuArray
from tritwise.backends.webgpu.attention import AttentionLayer, Schedule, page_bytes
from tritwise.backends.webgpu.delta import DeltaLayer
from tritwise.backends.webgpu.gpu import round_up
from tritwise.backends.webgpu.matrix import GpuMatrix
from tritwise.backends.webgpu.native import Dispatch
from tritwise.backends.webgpu.pieces import copy
from tritwise.backends.webgpu.prepare import Transform, rotate
from tritwise.backends.webgpu.rows import StepBuffers
from tritwise.backends.webgpu.sampling import DRAWN, Sampler
from tritwise.backends.webgpu.shaders import Shaders
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.plan import (
    Attention,
    DeltaNet,
    Embed,
    Linear,
    Op,
    Plan,
    Prepare,
    Select,
    Value,
    inputs,
    sources,
)
from tritwise.step import MAX_OUTPUTS, MAX_ROWS, PAGE_TOKENS, Result, Step

GATHER_THREADS = 64
PROMPT_DISPATCHES = 16  # to a submission: on a slow GPU, a whole prompt could trip the driver's watchdog

DenseShards = list[tuple[range, WebGpuArray]]


class Size(NamedTuple):
    """All that a step's dispatches depend on."""

    rows: int
    outputs: int
    schedule: Schedule
    draws: int


def padded(rows: int) -> int:
    """Rows beyond those of the step are computed and ignored."""
    return rows if rows <= 2 else round_up(rows, tuning.GEMV_TOKENS if rows <= tuning.GEMV_ROWS else 64)


class WebGpuProgram(Program):
    queues = True

    def __init__(self, backend: Backend, shaders: Shaders, plan: Plan) -> None:
        self.backend, self.shaders, self.gpu, self.logits = backend, shaders, shaders.gpu, plan.logits
        self.ops = [op for op in plan.ops if isinstance(op, Value)]
        attending = [op for op in self.ops if isinstance(op, Attention)]
        most_pages = [self.gpu.binding_limit // page_bytes(op) for op in attending]
        table_length = min([-(-plan.context // PAGE_TOKENS), *most_pages])
        self.step = StepBuffers(self.gpu, (op.rope for op in attending), table_length)
        self.layers = {op: AttentionLayer(shaders, op, self.step) for op in attending}
        self.recurrent = {
            op: DeltaLayer(shaders, op, self.step) for op in self.ops if isinstance(op, DeltaNet)
        }
        self.sampler = Sampler(shaders, self.step, plan.logits.width)

        self.weights = load_weights(plan, self._place)
        transform = cache(partial(Transform.of, backend))
        self.transforms: dict[Op, Transform] = {
            op: transform(op.norm if isinstance(op, Prepare) else None, op.rotation)
            for op in plan.ops
            if isinstance(op, Prepare | Embed)
        }
        self.selected: set[Op] = set()  # ops whose rows are the step's outputs
        for op in plan.ops:
            if isinstance(op, Select) or not self.selected.isdisjoint(inputs(op)):
                self.selected.add(op)
        self.values = self._allocate()
        self._recorded: dict[tuple[Value, int, Schedule | None], list[Dispatch]] = {}
        self._lists: dict[Size, list[Dispatch]] = {}
        self._spare: dict[Size, Callable[[], Any]] = {}

    def reserve(self, pages: int) -> None:
        self._grow(self.layers, pages)

    def reserve_states(self, states: int) -> None:
        self._grow(self.recurrent, states)

    def _grow(self, layers: Mapping[Any, AttentionLayer | DeltaLayer], units: int) -> None:
        if any(layer.memory.units < units for layer in layers.values()):
            self._recorded = {key: kept for key, kept in self._recorded.items() if key[0] not in layers}
            self._lists.clear()
            self._spare.clear()
            for layer in layers.values():
                layer.memory.reserve(units)

    def submit(self, step: Step) -> Callable[[], Result]:
        rows = padded(sum(len(segment.tokens) for segment in step.segments))
        outputs, samplings = sum(segment.outputs for segment in step.segments), step.samplings
        size = Size(rows, padded(outputs), Schedule.of(step, rows), len(samplings))
        self.step.write(step, rows)
        self.sampler.write(samplings)
        listed = self.dispatches(size)
        while rows > tuning.GEMV_ROWS and len(listed) > PROMPT_DISPATCHES:
            self.gpu.run(listed[:PROMPT_DISPATCHES])
            listed = listed[PROMPT_DISPATCHES:]
        commands = self._spare.pop(size)() if size in self._spare else self.gpu.encode(listed)

        drawn_bytes, vocabulary = len(samplings) * DRAWN.itemsize, self.logits.width
        logit_bytes = 4 * outputs * vocabulary * step.logits
        reads = [(self.sampler.results, 0, drawn_bytes), (self.values[self.logits].buffer, 0, logit_bytes)]
        collect = self.gpu.submit([commands], [read for read in reads if read[2]])
        if size.outputs == rows <= tuning.GEMV_ROWS:  # this is decoding, so the next step will be like it
            self._spare = {size: self.gpu.encode_ahead(listed)}

        @cache
        def wait() -> Result:
            raw = np.empty(drawn_bytes + logit_bytes, np.uint8)
            collect(raw)
            drawn = raw[:drawn_bytes].view(DRAWN)
            logits = raw[drawn_bytes:].view(np.float32).reshape(outputs, vocabulary) if step.logits else None
            logprobs = drawn["log_probability"].tolist() if step.logprobs else None
            return Result(drawn["token"].tolist(), logits, logprobs)

        return wait

    def dispatches(self, size: Size) -> list[Dispatch]:
        if size not in self._lists:
            listed = []
            for op in self.ops:
                if isinstance(op, Select) and size.rows == 1 and self.values[op] is self.values[op.x]:
                    continue
                count = size.outputs if op in self.selected else size.rows
                key = op, count, size.schedule if isinstance(op, Attention | DeltaNet) else None
                if count and key not in self._recorded:
                    self._recorded[key] = list(self._record(op, count, size.schedule))
                listed += self._recorded.get(key, [])
            if size.draws:
                listed += self.sampler.dispatches(self.values[self.logits][: size.draws])
            self._lists[size] = listed
        return self._lists[size]

    def _place(self, host: HostMatrix) -> GpuMatrix | DenseShards:
        if isinstance(host, CodedMatrix):
            return matrix.pack(self.gpu, host)
        every, most = range(len(host)), max(self.gpu.binding_limit // host[0].nbytes // 8, 1) * 8
        return [(every[i : i + most], self.backend.upload(host[i : i + most])) for i in every[::most]]

    def _allocate(self) -> dict[Op, WebGpuArray]:
        """An array for each value, shared with those that are never live at the same time."""

        last_reader = {source: op for op in self.ops for source in sources(op)}
        values: dict[Op, WebGpuArray] = {}
        free: dict[tuple[int, ...], list[WebGpuArray]] = defaultdict(list)
        for op in self.ops:
            shape = MAX_OUTPUTS if op in self.selected else MAX_ROWS, op.width
            updated = op.residual if isinstance(op, Linear) else op.x if isinstance(op, Select) else None
            if updated and last_reader[updated] is op:
                values[op] = values[updated]
            else:
                values[op] = free[shape].pop() if free[shape] else self.backend.empty(shape, np.float32)
            for source in dict.fromkeys(sources(op)):
                if last_reader[source] is op and values[source] is not values[op]:
                    free[values[source].shape].append(values[source])
        return values

    def _record(self, op: Value, count: int, schedule: Schedule) -> Iterator[Dispatch]:
        out = self.values[op][:count]
        match op:
            case Embed():
                yield from self._embed(op, out)
            case Select():
                chosen = self.shaders.scratch_like("selected", out)
                yield self._gather({"x": self.values[op.x]}, range(MAX_ROWS), chosen)
                yield from copy(self.shaders, chosen, out)
            case Attention():
                yield from self.layers[op].dispatches(self.values[op.qkv][:count], out, schedule)
            case DeltaNet():
                operands = self.values[op.qkvz], self.values[op.rates], out
                yield from self.recurrent[op].dispatches(*operands, schedule.in_runs)
            case Linear():
                yield from self._linear(op, self.values[op.x.x][:count], out)

    def _embed(self, op: Embed, out: WebGpuArray) -> Iterator[Dispatch]:
        table, tokens, (signs, _, block) = (
            self.weights[op.table],
            {"sampled": self.step.sampled},
            self.transforms[op],
        )
        found = self.shaders.scratch_like("embedded", out) if block else out
        if isinstance(table, GpuMatrix):
            for rows, codes, scales in table.shards:
                yield self._gather({**tokens, "codes": codes, "scales": scales}, rows, found, table.layout)
        else:
            yield from (self._gather({**tokens, "x": shard}, rows, found) for rows, shard in table)
        if block:
            yield rotate(self.shaders, {"x": found, "after": signs}, block, out)

    def _gather(self, reads: dict[str, Any], rows: range, out: WebGpuArray, coding: Any = None) -> Dispatch:
        per_row = -(-out.shape[1] // (4 * GATHER_THREADS))
        params = {"groups_per_row": per_row, "first": rows.start, "count": len(rows)}
        reads["entries"] = self.step.entries
        constants = {"threads": GATHER_THREADS, "coding": coding, "turns": self.step.turns}
        return self.shaders.dispatch("gather", len(out) * per_row, reads, {"out": out}, params, **constants)

    def _linear(self, op: Linear, x: WebGpuArray, out: WebGpuArray) -> Iterator[Dispatch]:
        w, shaders = self.weights[op.weight], self.shaders.baking(len(out) == 1)
        fusion = linear.Fusion(self.transforms[op.x], op.residual is not None, op.gate)
        if op.residual and self.values[op.residual] is not self.values[op]:
            yield from copy(self.shaders, self.values[op.residual][: len(out)], out)
        if isinstance(w, GpuMatrix):
            yield from linear.packed_linear(shaders, x, w, None, op.x.rule, out, fusion)
        else:
            yield from linear.sharded_dense_linear(shaders, x, w, out, fusion)
