"""Ternary and 1-bit formats whose scales lie in the same buffer as their codes."""

from dataclasses import dataclass, field

import numpy as np

from tritwise.coded import CodedMatrix
from tritwise.formats.orders import Order, Planes, compact, from_sequence, reshape_codes, to_sequence
from tritwise.formats.record import BINARY, Format, Shape, ternary
from tritwise.scales import merge_groups


@dataclass(frozen=True, kw_only=True)
class Blocks(Format):
    """Each group of weights is `code_bytes` of codes and a float16 scale."""

    code_bytes: int
    order: Order = field(default_factory=Order)
    scale: str = "first"  # or "last" in each block, or "ahead" of all blocks

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * shape[1] // self.multiple * (self.code_bytes + 2)

    def parts(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Views of whole blocks' stored codes [blocks, code_bytes] and scales [blocks]."""
        blocks = data.reshape(-1, self.code_bytes + 2)
        if self.scale == "ahead":
            stored, scales = data[2 * len(blocks) :].reshape(len(blocks), -1), data[: 2 * len(blocks)]
        elif self.scale == "first":
            stored, scales = blocks[:, 2:], blocks[:, :2]
        else:
            stored, scales = blocks[:, :-2], blocks[:, -2:]
        return stored, scales.view("<f2").reshape(-1)

    def unpack(self, data: np.ndarray, shape: Shape) -> CodedMatrix:
        rows, columns = shape
        bits = 1 if self.levels == BINARY else 2
        stored, scales = self.parts(data)
        codes = to_sequence(self.order, stored, self.multiple * bits // 8).reshape(rows, -1)
        matrix = CodedMatrix(codes, scales.copy().reshape(rows, -1), columns, bits, 1, self.multiple)
        return merge_groups(matrix)

    def pack(self, matrix: CodedMatrix) -> bytes:
        data = np.empty(self.nbytes(matrix.shape), np.uint8)
        stored, scales = self.parts(data)
        scales[:] = matrix.scales.reshape(-1)
        from_sequence(self.order, matrix.codes, stored)
        return data.tobytes()


@dataclass(frozen=True)
class IQ2BN(Format):
    """Each row is a float32 scale, then blocks of 64 weights."""

    order = Planes(16)
    multiple = 64

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * (4 + shape[1] // 4)

    def unpack(self, data: np.ndarray, shape: Shape) -> CodedMatrix:
        rows = data.reshape(shape[0], -1)
        codes = to_sequence(self.order, rows[:, 4:], shape[1] // 4)
        return ternary(codes, compact(rows[:, :4]).view("<f4"), shape[1])

    def pack(self, matrix: CodedMatrix) -> bytes:
        rows = np.empty(self.nbytes(matrix.shape), np.uint8).reshape(matrix.shape[0], -1)
        rows[:, :4].view("<f4")[:] = matrix.scales
        from_sequence(self.order, matrix.codes, rows[:, 4:])
        return rows.tobytes()


@dataclass(frozen=True)
class I2S(Format):
    """Blocks of 128 weights, which may straddle rows; then one float32 scale and 28 unused bytes."""

    order = Planes(32, high_first=True)

    def misfit(self, shape: Shape) -> str | None:
        if shape[0] * shape[1] % 128:
            return f"N * K is {shape[0] * shape[1]}, but {self.name} needs a multiple of 128"
        return None

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * shape[1] // 4 + 32

    def unpack(self, data: np.ndarray, shape: Shape) -> CodedMatrix:
        blocks = to_sequence(self.order, data[:-32].reshape(-1, 32), 32)
        return ternary(reshape_codes(blocks, 128, shape), data[-32:-28].view("<f4"), shape[1])

    def pack(self, matrix: CodedMatrix) -> bytes:
        data = np.zeros(self.nbytes(matrix.shape), np.uint8)
        stored = data[:-32].reshape(-1, 32)
        from_sequence(self.order, reshape_codes(matrix.codes, matrix.columns, (len(stored), 128)), stored)
        data[-32:-28].view("<f4")[:] = matrix.scales[0]
        return data.tobytes()
