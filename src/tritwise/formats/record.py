"""What a format is: the matrices that it can hold, and how they lie in bytes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from tritwise.coded import CodedMatrix
from tritwise.errors import FormatError

BINARY = (-1, 1)
TERNARY = (-1, 0, 1)
TERNARY_AND_TWO = (-1, 0, 1, 2)  # code 3 is +2

Shape = tuple[int, int]
Encoded = bytes | tuple[bytes, np.ndarray] | tuple[bytes, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Format(ABC):
    name: str
    group: int | Literal["row", "tensor"]  # the weights that share a scale
    levels: tuple[int, ...] = ()  # the multiples of a scale that can be written; none if it is only read
    scale_type: type = np.float16

    apart: ClassVar[tuple[str, ...]] = ()  # arguments of `unpack` that do not lie in the data

    @property
    def multiple(self) -> int:
        """K must be a multiple of this."""
        return self.group if isinstance(self.group, int) else 1

    def misfit(self, shape: Shape) -> str | None:
        """The rule that `shape` breaks, if any."""
        if shape[1] % self.multiple:
            return f"K is {shape[1]}, but {self.name} needs a multiple of {self.multiple}"
        return None

    @abstractmethod
    def nbytes(self, shape: Shape) -> int: ...

    @abstractmethod
    def unpack(self, data: np.ndarray, shape: Shape) -> CodedMatrix:
        """`data` is contiguous uint8 [nbytes(shape)]."""

    def pack(self, matrix: CodedMatrix) -> Encoded:
        """`matrix` has this format's levels, groups and type of scale."""
        raise FormatError(f"{self.name} can be read but not written")


def ternary(codes: np.ndarray, scales: np.ndarray, columns: int) -> CodedMatrix:
    """2-bit codes [N, ceil(K / 4)] with one scale for each row, or one for all."""
    per_row = np.broadcast_to(scales.reshape(-1, 1), (len(codes), 1)).copy()
    return CodedMatrix(codes, per_row, columns, bits=2, zero=1, group_size=columns)
