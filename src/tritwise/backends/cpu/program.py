"""A plan on the CPU. Each size of step becomes one job, which the pool walks with no Python in between."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from tritwise.backends.base import Program
from tritwise.backends.cpu import panels, shortlist
from tritwise.backends.cpu.attention import Cache, Tiling
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.delta import States
from tritwise.backends.cpu.dense import add_dense
from tritwise.backends.cpu.job import Job, Rows, operand
from tritwise.backends.cpu.kernels import matrix
from tritwise.backends.cpu.kernels.rotation import Rotated, rotate_back
from tritwise.backends.cpu.kernels.rows import Gather, gather_rows
from tritwise.backends.cpu.memory import Arena, Constants, address_of, round_up
from tritwise.backends.cpu.operands import Input, Output, rows_of
from tritwise.backends.cpu.packed import add_packed, matrix_fields
from tritwise.backends.cpu.simd.floats import WIDTH
from tritwise.backends.loading import load_weights
from tritwise.backends.reference.sampling import log_probability, sample
from tritwise.coded import CodedMatrix, HostMatrix
from tritwise.machine import get_threads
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
    sources,
)
from tritwise.step import MAX_OUTPUTS, PREVIOUS, Result, Step

TOKENS, OUTPUTS, RESULT = map(operand, range(3))
MAX_JOBS = 64
REAL_MODEL_BYTES = 32 << 20
Tilings = tuple[tuple[int, Tiling], ...]


class CpuProgram(Program):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._constants = plan, Constants()
        self._cache, self._states = Cache(plan, self._constants), States(plan, self._constants)
        self._weights = load_weights(plan, partial(_place, Arena()))
        self._last_reader: dict[Op, Op] = {each: op for op in plan.ops for each in sources(op)}
        self._jobs: dict[tuple, Job] = {}
        self._sample = partial(sample, ids=np.arange(plan.logits.width))
        self._sampled: dict[int, int] = {}
        self._shortlist: shortlist.Shortlist | None = None
        if sum(matrix.nbytes for matrix in self._weights.values()) > REAL_MODEL_BYTES:
            self._compile_all()

    def _compile_all(self) -> None:
        """Meet every kernel that a step may need now, so that no later reply stalls for one."""
        for rows in 1, 2, 3, 4, MAX_OUTPUTS:
            self._build(rows, rows, self._cache.sample_tilings(rows), 1, False, 1)

    def reserve(self, pages: int) -> None:
        self._cache.reserve(pages)

    def reserve_states(self, states: int) -> None:
        self._states.reserve(states)

    def submit(self, step: Step) -> Callable[[], Result]:
        rows, head = step.rows(), self._plan.logits
        for row in np.flatnonzero(rows.tokens == PREVIOUS):
            rows.tokens[row] = self._sampled[rows.slots[row]]
        if not 0 <= rows.tokens.min() <= rows.tokens.max() < head.width:
            raise IndexError("A token lies outside the vocabulary.")
        weights = self._weights[head.weight]
        short = isinstance(weights, np.ndarray) and shortlist.applies(step)
        tilings, segments = self._cache.begin(step, rows), self._states.begin(step)
        key = len(rows.tokens), len(rows.outputs), tilings, segments, short, get_threads()
        if key not in self._jobs:
            if len(self._jobs) == MAX_JOBS:
                del self._jobs[next(iter(self._jobs))]
            self._jobs[key] = self._build(*key)
        found = np.empty((len(rows.outputs), _row_bytes(head.x) // 4 if short else head.width), np.float32)
        self._jobs[key].run(address_of(rows.tokens), address_of(rows.outputs), address_of(found))

        draw: Callable = self._sample
        if short and isinstance(weights, np.ndarray):
            norm = head.x.norm
            self._shortlist = self._shortlist or shortlist.Shortlist(
                weights, norm, self._constants.preparation(head.x)
            )
            found, draw = found[:, : head.x.width], self._shortlist.sample
        tokens = list(map(draw, found, step.samplings, rows.tokens[rows.outputs]))
        self._sampled.update(zip(rows.slots[rows.outputs], tokens, strict=False))
        logprobs = list(map(log_probability, found, tokens)) if step.logprobs else None
        return lambda: Result(tokens, found if step.logits else None, logprobs)

    def _build(
        self, rows: int, outputs: int, tilings: Tilings, segments: int, short: bool, threads: int
    ) -> Job:
        """With `short`, the result is the head's input instead of its output."""
        job, head = Job(threads), self._plan.logits
        values: dict[Op, Input] = {}
        free: dict[int, list[Rows]] = defaultdict(list)

        def allocate(op: Value) -> Rows:
            stride = _row_bytes(op)
            return free[stride].pop() if free[stride] else Rows(job.workspace(op, rows * stride), stride)

        for op in self._plan.ops:
            if not isinstance(op, Value):
                continue
            x, *_ = [values[each] for each in sources(op)] or [Input(Rows(0, 0), rows)]
            count, handed_on = outputs if isinstance(op, Select) else x.count, None
            if isinstance(op, Linear) and op.residual:
                handed_on = op.residual
            elif isinstance(op, Select) and outputs == rows and self._last_reader[op.x] is op:
                handed_on = op.x
            if handed_on:
                out = values[handed_on].rows
            else:
                out = Rows(RESULT, 4 * op.width) if op is head else allocate(op)

            if op is head and short:
                _add_gather(
                    job, x.rows, op.x.width, address_of(_EVERY_ROW), Rows(RESULT, _row_bytes(op.x)), count
                )
            elif isinstance(op, Linear):
                self._add_linear(job, op, x, out)
            elif isinstance(op, Embed):
                self._add_embed(job, op, out, count)
            elif isinstance(op, Attention):
                self._cache.add_stages(job, op, x.rows, out, count, dict(tilings)[op.heads // op.kv_heads])
            elif isinstance(op, DeltaNet):
                self._states.add_stage(job, op, x.rows, values[op.rates].rows, out, count, segments)
            elif not handed_on:
                _add_gather(job, x.rows, op.width, OUTPUTS, out, count)
            values[op] = Input(out, count)
            for each in set(sources(op)):
                if self._last_reader[each] is op and each is not handed_on:
                    free[_row_bytes(each)].append(values[each].rows)
        return job.finish()

    def _add_linear(self, job: Job, op: Linear, x: Input, out: Rows) -> None:
        if not x.count:
            return
        x, w = Input(x.rows, x.count, *self._constants.preparation(op.x)), self._weights[op.weight]
        output = Output(out, accumulate=op.residual is not None, gate=op.gate)
        if isinstance(w, np.ndarray):
            add_dense(job, x, rows_of(w), op.weight.shape, output)
        else:
            add_packed(job, x, w.buffer.address, w.layout, op.x.rule, output)

    def _add_embed(self, job: Job, op: Embed, out: Rows, count: int) -> None:
        table = self._weights[op.table]
        if isinstance(table, np.ndarray):
            _add_gather(job, rows_of(table), op.width, TOKENS, out, count)
        else:
            lookup = matrix.Lookup(
                *matrix_fields(table.buffer.address, table.layout), op.width, TOKENS, *out[:2]
            )
            job.add(compiled(matrix.packed_rows), lookup, count, 16 * op.width, matrix.SCRATCH_BYTES)
        if op.rotation:
            rotated = Rotated(*out[:2], op.width, *self._constants.rotation(op.rotation))
            job.add(compiled(rotate_back), rotated, count, 8 * op.width)


_EVERY_ROW = np.arange(MAX_OUTPUTS, dtype=np.int32)


def _place(arena: Arena, host: HostMatrix) -> panels.Panels | np.ndarray:
    return panels.pack(host, arena.take) if isinstance(host, CodedMatrix) else np.ascontiguousarray(host)


def _row_bytes(op: Value | Prepare) -> int:
    """An odd number of cache lines, so that a column of rows does not crowd into one cache set."""
    return 4 * (round_up(op.width, WIDTH) | WIDTH)


def _add_gather(job: Job, source: Rows, columns: int, indices: int, out: Rows, count: int) -> None:
    job.add(compiled(gather_rows), Gather(*source, columns, indices, *out[:2]), count, 8 * columns)
