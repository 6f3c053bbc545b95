"""The one form of a quantised matrix: file formats decode to it and back ends repack from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd

import numpy as np

MIN_GROUP = 16


@dataclass(frozen=True)
class Coding:
    """How to read a matrix: weight = scale * (stride * code - zero) - minimum.

    Ternary is `bits=2, zero=1`, where code 3 is +2. 1-bit is `bits=1, zero=1`.
    """

    shape: tuple[int, int]  # N, K
    bits: int  # 1, 2, 4 or 8
    zero: int  # 0 <= zero < 2**bits
    group_size: int  # K, or a smaller multiple of MIN_GROUP; a row's last group may be short
    scale_dtype: np.dtype  # float16 or float32, of the minimums too
    has_minimums: bool = False

    @property
    def stride(self) -> int:
        """The distance between levels: 1-bit codes stand for -1 and +1."""
        return 2 if self.bits == 1 else 1

    @property
    def groups(self) -> int:
        return -(-self.shape[1] // self.group_size)

    @property
    def row_bytes(self) -> int:
        return -(-self.shape[1] * self.bits // 8)


@dataclass(frozen=True, eq=False)
class CodedMatrix:
    """Codes and scales in host memory. The arrays may be strided or read-only views.

    Codes run along K from the low bits of each byte up. Spare bits in a row's last byte mean nothing.
    """

    codes: np.ndarray  # uint8 [N, row_bytes]
    scales: np.ndarray  # float16 or float32 [N, groups], finite
    columns: int  # K
    bits: int
    zero: int
    group_size: int
    minimums: np.ndarray | None = None  # like scales

    def __post_init__(self) -> None:
        coding = self.coding
        assert self.group_size == self.columns or (
            self.group_size < self.columns and self.group_size % MIN_GROUP == 0
        ), coding
        assert self.codes.dtype == np.uint8 and self.codes.shape[1] == coding.row_bytes, coding
        assert self.scales.shape == (len(self.codes), coding.groups), coding

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def coding(self) -> Coding:
        has_minimums = self.minimums is not None
        return Coding(self.shape, self.bits, self.zero, self.group_size, self.scales.dtype, has_minimums)

    def __getitem__(self, rows: slice | np.ndarray) -> "CodedMatrix":
        minimums = None if self.minimums is None else self.minimums[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], minimums=minimums)

    def levels(self) -> np.ndarray:
        """The integers that the scales multiply, as int16 [N, K]."""
        return _looked_up(self._byte_levels(), self.codes)[:, : self.columns]

    def _byte_levels(self) -> np.ndarray:
        """The levels in each value of a byte."""
        codes = unpack_codes(np.arange(256, dtype=np.uint8)[:, None], self.bits)
        return codes.astype(np.int16) * self.coding.stride - self.zero

    def dequantize(self, dtype: type = np.float32) -> np.ndarray:
        weights: np.ndarray = np.empty(self.shape, dtype)
        step = max(1, (1 << 16) // self.columns)  # temporaries stay in cache
        table: np.ndarray = self._byte_levels().astype(dtype)
        for first in range(0, len(weights), step):
            part, out = self[first : first + step], weights[first : first + step]
            levels = _looked_up(table, part.codes)[:, : self.columns]
            np.multiply(levels, part._per_weight(part.scales.astype(dtype)), out=out)
            if part.minimums is not None:
                out -= part._per_weight(part.minimums.astype(dtype))
        return weights

    def _per_weight(self, values: np.ndarray) -> np.ndarray:
        whole = self.group_size == self.columns
        return values if whole else np.repeat(values, self.group_size, axis=1)[:, : self.columns]

    def regroup(self, group_size: int) -> "CodedMatrix":
        """The same weights in smaller groups, each of which must lie inside a present one."""
        group_size = min(group_size, self.columns)
        if group_size == self.group_size:
            return self
        assert self.group_size == self.columns or self.group_size % group_size == 0
        owner = np.arange(0, self.columns, group_size) // self.group_size
        minimums = None if self.minimums is None else self.minimums[:, owner]
        return replace(self, scales=self.scales[:, owner], minimums=minimums, group_size=group_size)

    def widen(self, bits: int, zero: int) -> "CodedMatrix":
        """The same weights in codes of at least as many bits, which must have room for every level."""
        if (bits, zero) == (self.bits, self.zero):
            return self
        codes = _looked_up(pack_codes((self._byte_levels() + zero).astype(np.uint8), bits), self.codes)
        return replace(self, codes=codes[:, : -(-self.columns * bits // 8)], bits=bits, zero=zero)


HostMatrix = CodedMatrix | np.ndarray  # the array is float32, float16 or bfloat16 [N, K]


def _looked_up(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each byte's row of `table`, side by side. In runs, since NumPy makes indices eight times as wide."""
    found = np.empty((*codes.shape, table.shape[1]), table.dtype)
    step = max(1, (1 << 15) // codes.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(codes), step)):
        table.take(codes[rows], 0, found[rows], "wrap")
    return found.reshape(len(codes), codes.shape[1] * table.shape[1])


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """uint8 codes [N, K] to bytes [N, ceil(K * bits / 8)], low bits first."""
    if bits == 1:
        return np.packbits(codes, axis=1, bitorder="little")
    per_byte = 8 // bits
    if spare := -codes.shape[1] % per_byte:
        codes = np.pad(codes, ((0, 0), (0, spare)))
    words = np.ascontiguousarray(codes).view(f"<u{per_byte}")
    packed = words
    for field in range(1, per_byte):
        packed = packed | words >> field * (8 - bits)
    return packed.astype(np.uint8)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `pack_codes`, spare codes included."""
    if bits == 1:
        return np.unpackbits(packed, axis=1, bitorder="little")
    per_byte = 8 // bits
    words = packed.astype(f"<u{per_byte}", order="C")
    for fields in (2, 1):  # move the upper fields of each run apart, until each has a byte
        if fields < per_byte:
            words |= words << fields * (8 - bits)
    words &= int.from_bytes(bytes([(1 << bits) - 1] * per_byte), "little")
    return words.view(np.uint8)


def stack(parts: Sequence[HostMatrix], interleave: bool = False) -> HostMatrix:
    """Join matrices of one K without loss: one below the other, or row by row in turn."""

    def join(arrays: list[np.ndarray]) -> np.ndarray:
        if interleave:
            return np.stack(arrays, axis=1).reshape(-1, arrays[0].shape[1])
        return np.concatenate(arrays)

    if len(parts) == 1:
        return parts[0]
    coded = [part for part in parts if isinstance(part, CodedMatrix)]
    if len(coded) < len(parts):
        dense = [part.dequantize() if isinstance(part, CodedMatrix) else part for part in parts]
        alike = len({array.dtype for array in dense}) == 1
        return join(dense if alike else [array.astype(np.float32) for array in dense])

    coded = _common_coding(coded)
    scales, minimums = join([part.scales for part in coded]), None
    if any(part.minimums is not None for part in coded):
        each = [np.zeros_like(part.scales) if part.minimums is None else part.minimums for part in coded]
        minimums = join(each).astype(scales.dtype)
    return replace(coded[0], codes=join([part.codes for part in coded]), scales=scales, minimums=minimums)


def _common_coding(parts: list[CodedMatrix]) -> list[CodedMatrix]:
    columns = parts[0].columns
    group_size = gcd(*(part.group_size for part in parts if part.group_size < columns)) or columns
    if len({(part.bits, part.zero) for part in parts}) > 1:
        zero = max(part.zero for part in parts)
        top = zero + max(part.coding.stride * ((1 << part.bits) - 1) - part.zero for part in parts)
        bits = next(bits for bits in (2, 4, 8) if top < 1 << bits)
        parts = [part.widen(bits, zero) for part in parts]
    return [part.regroup(group_size) for part in parts]
