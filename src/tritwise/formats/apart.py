"""Formats whose scales lie apart from their codes, and come as float16 or float32 arrays."""

from dataclasses import dataclass, replace

import numpy as np

from tritwise.coded import MIN_GROUP, CodedMatrix, pack_codes, unpack_codes
from tritwise.errors import ShapeError
from tritwise.formats.orders import pieces, plane
from tritwise.formats.record import Format, Shape, ternary
from tritwise.scales import narrowest


def _per_row(name: str, scales: np.ndarray, rows: int) -> np.ndarray:
    if scales.size != 1 and scales.shape not in ((rows,), (rows, 1)):
        raise ShapeError(
            f"scales has shape {scales.shape}, but {name} takes one scale or {rows}, one per row."
        )
    return scales


def _recode(codes: np.ndarray, new_codes: list[int]) -> np.ndarray:
    every_byte = np.arange(256, dtype=np.uint8)[None]
    return pack_codes(np.array(new_codes, np.uint8)[unpack_codes(every_byte, 2)], 2)[0][codes]


@dataclass(frozen=True)
class TernaryRows(Format):
    """Sequential codes 0, 1, 2, 3 for 0, +1, -1, 0. Each row starts on a 32-bit word."""

    apart = ("scales",)

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * 4 * -(-shape[1] // 16)

    def unpack(self, data: np.ndarray, shape: Shape, **apart: np.ndarray) -> CodedMatrix:
        rows, columns = shape
        codes = _recode(data.reshape(rows, -1)[:, : -(-columns // 4)], [1, 2, 0, 1])
        return ternary(codes, _per_row(self.name, apart["scales"], rows), columns)

    def pack(self, matrix: CodedMatrix) -> tuple[bytes, np.ndarray]:
        codes = _recode(matrix.codes, [2, 0, 1, 0])
        codes[:, -1] &= 255 >> 2 * (-matrix.columns % 4)
        return np.pad(codes, ((0, 0), (0, -codes.shape[1] % 4))).tobytes(), matrix.scales[:, 0].copy()


@dataclass(frozen=True)
class HFBitNet(Format):
    """Bytes [R, K] with R = ceil(N / 4): byte [r, k] holds column k of rows r, r + R, r + 2R and r + 3R."""

    apart = ("scales",)

    def nbytes(self, shape: Shape) -> int:
        return -(-shape[0] // 4) * shape[1]

    def unpack(self, data: np.ndarray, shape: Shape, **apart: np.ndarray) -> CodedMatrix:
        rows, columns = shape
        stored = data.reshape(-1, columns)
        if columns % 4:
            stored = np.pad(stored, ((0, 0), (0, -columns % 4)))
        codes = np.empty((4, len(stored), stored.shape[1] // 4), np.uint8)
        for part in pieces(*stored.shape):
            for field in range(4):
                codes[field, part] = plane(stored[part], 2, field)
        scales = _per_row(self.name, apart["scales"], rows)
        return ternary(codes.reshape(4 * len(stored), -1)[:rows], scales, columns)

    def pack(self, matrix: CodedMatrix) -> tuple[bytes, np.ndarray]:
        rows, columns = matrix.shape
        stored = np.zeros((-(-rows // 4), columns), np.uint8)
        for field, first in enumerate(range(0, rows, len(stored))):
            codes = unpack_codes(matrix.codes[first : first + len(stored)], 2)[:, :columns]
            stored[: len(codes)] |= codes * np.uint8(4**field)
        return stored.tobytes(), matrix.scales[0].copy()


@dataclass(frozen=True, kw_only=True)
class MLX(Format):
    """Sequential codes in 32-bit words; weight = code * scale + bias, with a scale and bias per group."""

    bits: int = 2

    apart = ("scales", "biases")
    widths = (1, 2, 4, 8)
    groups = (128, 64, 32)  # what MLX's own kernels take
    multiple = 32

    def nbytes(self, shape: Shape) -> int:
        return shape[0] * shape[1] * self.bits // 8

    def unpack(self, data: np.ndarray, shape: Shape, **apart: np.ndarray) -> CodedMatrix:
        rows, columns = shape
        scales, biases = apart["scales"], apart["biases"]
        groups = scales.size // rows
        shaped = scales.shape == (rows, groups) or (scales.ndim < 2 and scales.size == rows * groups)
        if not groups or not shaped or columns % (groups * MIN_GROUP) or biases.shape != scales.shape:
            raise ShapeError(
                f"scales and biases have shapes {scales.shape} and {biases.shape}, but mlx needs both to be "
                f"[{rows}, {columns} / group size], where the group size is a multiple of {MIN_GROUP}."
            )
        common = np.result_type(scales, biases)
        scales, biases = (array.astype(common, copy=False).reshape(rows, -1) for array in (scales, biases))
        matrix = CodedMatrix(data.reshape(rows, -1), scales, columns, self.bits, 1, columns // groups)
        if self.bits == 1:  # a 1-bit code counts twice
            matrix = replace(matrix, scales=scales.astype(np.float32) / 2)
        if self.bits <= 2 and np.array_equal(matrix.scales, -biases):
            return replace(matrix, scales=-biases)
        return replace(matrix, zero=0, minimums=-biases.astype(matrix.scales.dtype))

    def pack(self, matrix: CodedMatrix) -> tuple[bytes, np.ndarray, np.ndarray]:
        """Takes any matrix that has either a zero or minimums."""
        scales = matrix.scales.astype(np.float32)
        biases = -scales * matrix.zero if matrix.minimums is None else -matrix.minimums
        both = np.stack([scales * matrix.coding.stride, biases])
        scales, biases = narrowest(both) if matrix.scales.dtype == np.float16 else both
        return matrix.codes.tobytes(), scales, biases
