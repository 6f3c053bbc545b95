"""The definition of every kernel and op, in NumPy and float64. Slow, and meant to be read."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tritwise.backends.base import Packed, Program
from tritwise.backends.host import HostBackend
from tritwise.backends.reference import kernels
from tritwise.backends.reference.program import ReferenceProgram
from tritwise.coded import CodedMatrix
from tritwise.plan import Extension, Plan, Rule


@dataclass(eq=False)
class Unchanged(Packed):
    matrix: CodedMatrix


class ReferenceBackend(HostBackend):
    name = "reference"
    extensions = frozenset(get_args(Extension))

    def describe(self) -> str:
        return "NumPy, float64"

    def pack(self, matrix: CodedMatrix) -> Unchanged:
        return Unchanged(matrix.coding, matrix.codes.nbytes + matrix.scales.nbytes, matrix)

    def unpack(self, packed: Unchanged) -> CodedMatrix:
        return packed.matrix

    def packed_linear(self, x: np.ndarray, w: Unchanged, bias: Any, rule: Rule, out: np.ndarray) -> None:
        out[...] = kernels.linear(x, w.matrix, bias, rule)

    def dense_linear(self, x: np.ndarray, w: np.ndarray, bias: Any, out: np.ndarray) -> None:
        out[...] = kernels.linear(x, w, bias)

    def matmul(self, a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
        out[...] = kernels.linear(a, b.T, out if accumulate else None)

    def norm(self, x: np.ndarray, weight: Any, bias: Any, eps: float, center: bool, out: np.ndarray) -> None:
        out[...] = kernels.norm(x, weight, bias, eps, center)

    def compile(self, plan: Plan) -> Program:
        return ReferenceProgram(plan)


def connect(which: str) -> ReferenceBackend:
    return ReferenceBackend()
