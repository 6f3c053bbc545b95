"""The activations and the result of a product, as the public kernels and the plan both describe them."""

from typing import NamedTuple

import numpy as np

from tritwise.backends.cpu.job import Rows, operand
from tritwise.backends.cpu.kernels import epilogue
from tritwise.backends.cpu.memory import address_of
from tritwise.backends.cpu.simd.floats import KINDS
from tritwise.plan import Gate

GATES = {None: epilogue.NO_GATE, "silu": epilogue.SILU, "relu2": epilogue.RELU2}
X, OUT, BIAS, W = map(operand, range(4))  # of a `Replay`
NOTHING = Rows(0, 0, 0)  # no strides, so that its address stays 0 when it is cut or transposed


class Input(NamedTuple):
    rows: Rows
    count: int  # type: ignore[assignment]
    gain: int = 0  # the address of an RMS norm's, if there is one
    eps: float = 0.0
    signs: int = 0  # likewise, of a rotation
    rotation_block: int = 0

    def part(self, first: int, count: int) -> "Input":
        return self._replace(rows=self.rows.below(first), count=count)


class Output(NamedTuple):
    rows: Rows
    bias: Rows = NOTHING
    accumulate: bool = False
    gate: Gate | None = None

    def below(self, rows: int) -> "Output":
        return self._replace(rows=self.rows.below(rows), bias=self.bias.below(rows))

    def fields(self, count: int, outputs: int) -> tuple[int, ...]:
        """`epilogue.FIELDS`."""
        return *self.rows, *self.bias, self.accumulate, GATES[self.gate], count, outputs


def rows_of(matrix: np.ndarray) -> Rows:
    return Rows(address_of(matrix), matrix.strides[0], matrix.strides[1], KINDS[matrix.dtype])
