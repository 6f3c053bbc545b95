"""Work for the thread pool, described once and run many times."""

import ctypes
import struct
from collections import defaultdict
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tritwise.backends.base import Replay
from tritwise.backends.cpu import compiler
from tritwise.backends.cpu.kernels import brief
from tritwise.backends.cpu.memory import ALIGNMENT, Buffer, address_of, round_up
from tritwise.backends.cpu.pool import MAX_UNITS, STAGE_BYTES, Pool
from tritwise.backends.cpu.simd.language import field_is_float
from tritwise.errors import ShapeError

# Costs are in bytes of memory traffic, or in arithmetic that takes as long: about 0.05 ns each.
CLAIM_COST = 1 << 15  # the least that is worth claiming
SHARED_COST = 1 << 17  # a smaller job stays on the calling thread
INTERRUPT_COST = 1 << 31  # Python gets to see Ctrl-C after about this much
BRIEF_BYTES = 1 << 17  # the most memory that a small job keeps for itself, to do without the pool

_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 5)
_TAG = 56  # addresses of operands are written as offsets from a high tag until they are known

lent_pool: ContextVar[Pool | None] = ContextVar("lent_pool", default=None)  # serves in place of our own


def operand(index: int) -> int:
    """Stands for the address that `Job.run` gets as its argument `index`. Offsets may be added."""
    return index + 2 << _TAG


class Rows(NamedTuple):
    """A matrix of floats in memory. Strides are in bytes."""

    address: int
    row_stride: int
    stride: int = 4
    kind: int = 0  # as in simd.floats

    def below(self, rows: int) -> "Rows":
        return self._replace(address=self.address + rows * self.row_stride)

    def transposed(self) -> "Rows":
        return self._replace(row_stride=self.stride, stride=self.row_stride)


class Job:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._stages: list[tuple[int, Any, int, int]] = []
        self._costs: list[int] = []
        self._scratch_bytes = self._workspace_bytes = 0
        self._regions: dict[Any, tuple[int, int]] = {}

    def workspace(self, purpose: Any, nbytes: int) -> int:
        """Memory for passing data between stages. Asking again gives the same, if it is large enough."""
        if nbytes > self._regions.get(purpose, (0, -1))[1]:
            self._regions[purpose] = operand(-1) + self._workspace_bytes, nbytes
            self._workspace_bytes += round_up(nbytes, ALIGNMENT)
        return self._regions[purpose][0]

    def add(self, kernel: int, arguments: Any, units: int, unit_cost: int, scratch_bytes: int = 0) -> None:
        """A stage: `kernel` runs on ranges of `units`, when the stage before has finished."""
        if units >= MAX_UNITS:
            raise ShapeError(f"{units} rows are too many for one call; the limit is {MAX_UNITS - 1}.")
        self._stages.append((kernel, arguments, units, -(-CLAIM_COST // max(1, unit_cost))))
        self._costs.append(units * unit_cost)
        self._scratch_bytes = max(self._scratch_bytes, scratch_bytes)

    def finish(self) -> "Job":
        """Lay the stages and their arguments out in memory."""
        table = len(self._stages) * STAGE_BYTES
        self._memory = np.empty(table // 8 + sum(len(stage[1]) for stage in self._stages), np.int64)
        self._words, start, at = self._memory.data.cast("B").cast("q"), address_of(self._memory), table
        self._blanks: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._alone = sum(self._costs) < SHARED_COST or all(stage[2] == 1 for stage in self._stages)
        for index, (kernel, arguments, units, least) in enumerate(self._stages):
            grain = MAX_UNITS if self._alone else least
            struct.pack_into("4q", self._words, index * STAGE_BYTES, kernel, start + at, units, grain)
            struct.pack_into(_layout(arguments.__class__), self._words, at, *arguments)
            for word, value in enumerate(arguments, at // 8):
                if value > 1 << _TAG - 1 and isinstance(value, int | np.integer):
                    which = (value + (1 << _TAG - 1) >> _TAG) - 2
                    self._blanks[which].append((word, value - operand(which)))
            at += 8 * len(arguments)
        self._workspace_blanks = self._blanks.pop(-1, [])
        self._fitted: object = None
        self._operand_blanks = [(which, *blank) for which, each in self._blanks.items() for blank in each]
        parts = np.cumsum(self._costs) // INTERRUPT_COST
        cuts = [start + STAGE_BYTES * int(stage + 1) for stage in np.flatnonzero(np.diff(parts))]
        self._parts = list(zip([start, *cuts], [*cuts, start + table], strict=True))
        self._pool = _pool()
        return self

    def run(self, *addresses: int) -> None:
        """The memory at `addresses` must stay alive until this returns."""
        pool, words = lent_pool.get() or self._pool, self._words
        with pool.lock:
            for which, word, offset in self._operand_blanks:
                words[word] = addresses[which] + offset
            if self._fitted is not pool.arrangement:
                self._fit(pool)
            for first, end in self._parts:
                if not self._alone:
                    pool.wake()
                pool.run(first, end)

    def replay(self) -> Replay:
        """Like `run`, on four addresses. It takes the job over, so ask once and do not use `run`."""
        if sum(self._costs) >= SHARED_COST or self._workspace_bytes + self._scratch_bytes > BRIEF_BYTES:
            return self.run
        own, start = Buffer(self._workspace_bytes + self._scratch_bytes), address_of(self._memory)
        for word, offset in self._workspace_blanks:
            self._words[word] = own.address + offset
        blanks = [
            brief.Blank(which, start + 8 * word, offset) for which, word, offset in self._operand_blanks
        ]
        fields = [
            *brief.Brief(0, *self._parts[0], own.address + self._workspace_bytes, len(blanks)),
            *chain(*blanks),
        ]
        record: Any = (ctypes.c_int64 * len(fields))(*fields)
        record.owners = own, self._memory
        return partial(_HOLDING_THE_GIL(compiler.compiled(brief.run_brief)), record)

    def _fit(self, pool: Pool) -> None:
        pool.arrange(self.threads, self._scratch_bytes, self._workspace_bytes)
        for word, offset in self._workspace_blanks:
            self._words[word] = pool.workspace.address + offset
        self._fitted = pool.arrangement


@cache
def _layout(record: type) -> str:
    return "".join("d" if real else "q" for real in field_is_float(record))


_only_pool = cache(Pool)


def _pool() -> Pool:
    with compiler.lock:
        return _only_pool()
