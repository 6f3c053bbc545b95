"""The host's side of Gated DeltaNet: the recurrent states, each step's table, and the stage of a layer."""

import numpy as np

from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, Rows
from tritwise.backends.cpu.kernels import delta as kernels
from tritwise.backends.cpu.memory import Buffer, Constants, address_of
from tritwise.errors import DeviceError
from tritwise.machine import available_memory
from tritwise.plan import DeltaNet, Plan
from tritwise.step import EMPTY, MAX_SLOTS, Step


class States:
    """Each state is one piece of memory for all layers."""

    def __init__(self, plan: Plan, constants: Constants) -> None:
        self._constants, self._offsets, self._state_bytes = constants, {}, 0
        for op in plan.ops:
            if isinstance(op, DeltaNet):
                self._offsets[op] = self._state_bytes
                self._state_bytes += op.value_heads * kernels.head_bytes(op.head_dim)
        self._buffers = {
            EMPTY: Buffer(self._state_bytes, zeroed=True)
        }  # never written, so it takes no memory
        self._segments = np.zeros((MAX_SLOTS, len(kernels.SegmentEntry._fields)), np.int64)

    def reserve(self, states: int) -> None:
        new = range(len(self._buffers) - 1, states)
        if (nbytes := len(new) * self._state_bytes) > (free := available_memory()):
            raise DeviceError(
                f"The recurrent state needs {nbytes >> 20} MiB more, but only {free >> 20} MiB are free."
            )
        self._buffers |= {index: Buffer(self._state_bytes) for index in new}

    def begin(self, step: Step) -> int:
        """Fill the table for a step, and give the number of its entries."""
        if not self._offsets:
            return 0
        row = 0
        for entry, segment in zip(self._segments, step.segments, strict=False):
            before, after = self._buffers[segment.state_in], self._buffers[segment.state_out]
            entry[:] = row, (row := row + len(segment.tokens)), before.address, after.address
        return len(step.segments)

    def add_stage(
        self, job: Job, op: DeltaNet, qkvz: Rows, rates: Rows, out: Rows, rows: int, segments: int
    ) -> None:
        arguments = kernels.Recurrence._make((
            *qkvz[:2], *rates[:2], *out[:2], op.key_heads, op.value_heads, op.run, op.head_dim,
            *map(self._constants.floats, (op.taps, op.decay, op.decay_bias)), *self._constants.norm(op.norm),
            self._offsets[op], kernels.head_bytes(op.head_dim), address_of(self._segments), segments,
        ))  # fmt: skip
        cost = 2 * op.head_dim**2 * (3 + rows // segments)
        job.add(
            compiled(kernels.delta_net),
            arguments,
            segments * op.value_heads,
            cost,
            kernels.scratch_bytes(op.head_dim),
        )
