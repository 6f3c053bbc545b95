"""Tensors as they lie in files, and the steps that turn them into a checkpoint's tensors."""

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from tritwise import formats
from tritwise.checkpoints.checkpoint import Tensor
from tritwise.checkpoints.problems import Problem, blaming, brief
from tritwise.coded import CodedMatrix, HostMatrix, stack
from tritwise.formats.ordinary import Ordinary
from tritwise.quantizer import pack_if_low_bit
from tritwise.scales import all_finite, narrowest

FLOATS = {"f32": np.dtype("<f4"), "f16": np.dtype("<f2"), "bf16": np.dtype(bfloat16)}
PROBE_ROWS = 8
BAND_BYTES = 1 << 25
COMPARE_BYTES = 1 << 22


@dataclass(frozen=True)
class File:
    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> "File":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def map(self, offset: int, length: int) -> np.ndarray:
        """Read-only bytes, whose pages leave the process when the last view of them does."""
        lead = offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise Problem("the file has changed since it was opened. Load it again")
            pages = mmap.mmap(file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
        return np.frombuffer(pages, np.uint8, length, lead)


@dataclass(frozen=True)
class Stored:
    name: str
    format: str  # a key of FLOATS or of formats.FORMATS, or the name of another type of element
    shape: tuple[int, ...]  # outermost first
    file: File
    offset: int
    nbytes: int

    def data(self) -> np.ndarray:
        return self.file.map(self.offset, self.nbytes)

    def rows(self, first: int, most: int) -> "Stored":
        """A band of a float matrix."""
        count, row_bytes = min(most, self.shape[0] - first), self.nbytes // self.shape[0]
        offset = self.offset + first * row_bytes
        return replace(self, shape=(count, *self.shape[1:]), offset=offset, nbytes=count * row_bytes)

    def floats(self) -> np.ndarray:
        if self.format not in FLOATS:
            raise Problem(f"{brief(self.name)} is {self.format}, but must be f32, f16 or bf16")
        return np.require(self.data().view(FLOATS[self.format]), requirements="A").reshape(self.shape)

    def integers(self) -> np.ndarray:
        if self.format != "i64":
            raise Problem(f"{brief(self.name)} is {self.format}, but must be i64")
        return np.require(self.data().view("<i8"), requirements="A").reshape(self.shape)

    def scalar(self) -> np.float32:
        """The value of a tensor that holds one scale."""
        if prod(self.shape) != 1:
            raise Problem(f"{brief(self.name)} has shape {brief(self.shape)}, but must hold one number")
        value = np.float32(self.floats().item())
        if not np.isfinite(value):
            raise Problem(f"{brief(self.name)} is {value}, but scales must be finite")
        return value

    def equals(self, other: "Stored") -> bool:
        if (self.format, self.shape) != (other.format, other.shape):
            return False
        return all(
            self._piece(start) == other._piece(start) for start in range(0, self.nbytes, COMPARE_BYTES)
        )

    def _piece(self, start: int) -> bytes:
        return self.file.map(self.offset + start, min(COMPARE_BYTES, self.nbytes - start)).tobytes()

    def tensor(
        self, shape: tuple[int, ...], label: str, nbytes: int, read: Callable[[], HostMatrix]
    ) -> Tensor:
        """A tensor whose errors name this one."""
        return Tensor(shape, label, nbytes, lambda: self._blamed(read))

    def _blamed(self, read: Callable[[], HostMatrix]) -> HostMatrix:
        with blaming(self.file.path, self.name):
            return read()


def plain(stored: Stored) -> Tensor:
    """A float vector or matrix, or a matrix in a format that holds its own scales."""
    shape, weights = stored.shape, prod(stored.shape)
    if len(shape) == 2 and stored.format in formats.FORMATS:
        record = formats.FORMATS[stored.format]
        nbytes = record.decoded_bytes(weights) if isinstance(record, Ordinary) else stored.nbytes
        return stored.tensor(
            shape, record.name, nbytes, lambda: formats.decode(stored.data(), record.name, shape)
        )
    if len(shape) not in (1, 2) or stored.format not in FLOATS:
        raise Problem(
            f"no supported model has a tensor like {brief(stored.name)}: {stored.format} {brief(shape)}"
        )
    if len(shape) == 1:
        return stored.tensor(shape, stored.format, 4 * weights, lambda: _vector(stored))
    if (sample := low_bit_sample(stored)) is None:
        return stored.tensor(shape, stored.format, stored.nbytes, stored.floats)
    label = f"{stored.format} ({'1-bit' if sample.bits == 1 else 'ternary'})"
    nbytes = (sample.codes.nbytes + sample.scales.nbytes) * shape[0] // sample.shape[0]
    return stored.tensor(shape, label, nbytes, lambda: _packed_if_possible(stored))


def low_bit_sample(stored: Stored) -> CodedMatrix | None:
    """A few rows of a float matrix, if they hold 1-bit or ternary values."""
    rows = stored.data().reshape(stored.shape[0], -1)[:: max(1, stored.shape[0] // PROBE_ROWS)]
    return pack_if_low_bit(rows.copy().view(FLOATS[stored.format]))


def _packed_if_possible(stored: Stored) -> HostMatrix:
    """A band of rows at a time, since an embedding in floats can outweigh the whole packed model."""
    step, bands = max(1, BAND_BYTES * stored.shape[0] // stored.nbytes), []
    for first in range(0, stored.shape[0], step):
        if (band := pack_if_low_bit(stored.rows(first, step).floats())) is None:
            return stored.floats()
        bands.append(band)
    return stack(bands)


def _vector(stored: Stored) -> np.ndarray:
    values = stored.floats().astype(np.float32)
    if not all_finite(values):
        raise Problem("it holds values that are not finite, so the file is damaged")
    return values


def scaled(tensor: Tensor, factor: np.float32, source: Stored) -> Tensor:
    """The matrix times `factor`, which was read from `source`."""

    def times(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            product = values.astype(np.float32) * factor
        if not all_finite(product):
            raise Problem("the weights that it scales are not finite, so the file is damaged")
        return product

    def read() -> HostMatrix:
        matrix = tensor.read()
        if not isinstance(matrix, CodedMatrix):
            return times(matrix)
        if matrix.minimums is None:
            return replace(matrix, scales=narrowest(times(matrix.scales)))
        return replace(matrix, scales=times(matrix.scales), minimums=times(matrix.minimums))

    return source.tensor(tensor.shape, tensor.format, tensor.nbytes, read)
