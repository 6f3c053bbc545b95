"""Quantised matrices on the device.

Rows go in fours, so that one vector load serves four outputs. Codes are 32-bit words
[row quad, run, plane, chunk, 4 rows], where a chunk is 64 columns, a plane is one word of it, and a run
is the chunks of a few neighbouring threads. Scales are [row quad, group, scale or minimum, 4 rows].
No bit moves within a word. A matrix that is too large for one binding is cut into shards of rows.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np

from tritwise.backends.base import Packed
from tritwise.backends.webgpu.gpu import Buffer, Gpu, round_up
from tritwise.coded import CodedMatrix, Coding

CHUNK = 64
RUN = 8
BAND_BYTES = 16 << 20  # repacked at a time


class Layout(NamedTuple):
    """What `packed.wgsl` needs to know of a coding. The number of rows is not part of it."""

    columns: int
    chunks: int
    bits: int
    zero: int
    group_size: int
    groups: int
    wide_scales: bool
    minimums: bool
    run: int  # chunks whose words of one plane lie together
    spans: int  # parts of a chunk that may each have their own scale

    @classmethod
    def of(cls, coding: Coding) -> "Layout":
        columns, size = coding.shape[1], coding.group_size
        spans = 1 if coding.groups == 1 or size % 64 == 0 else 2 if size % 32 == 0 else 4
        wide = coding.scale_dtype == np.float32
        shape = columns, -(-columns // CHUNK), coding.bits, coding.zero, size, coding.groups
        return cls(*shape, wide, coding.has_minimums, gcd(shape[1], RUN), spans)

    @property
    def paired(self) -> bool:
        """Whether every 32 columns share a scale."""
        return self.spans < 4

    @property
    def code_bytes(self) -> int:
        """Of a row, like `scale_bytes`."""
        return self.chunks * CHUNK * self.bits // 8

    @property
    def scale_bytes(self) -> int:
        return self.groups * (4 if self.wide_scales else 2) * (1 + self.minimums)


class Shard(NamedTuple):
    rows: range
    codes: Buffer
    scales: Buffer


@dataclass(eq=False)
class GpuMatrix(Packed):
    layout: Layout
    shards: list[Shard]


def pack(gpu: Gpu, matrix: CodedMatrix) -> GpuMatrix:
    layout, count = Layout.of(matrix.coding), matrix.shape[0]
    widest = max(layout.code_bytes, layout.scale_bytes)
    shard_rows, band_rows = (max(size // widest // 4, 1) * 4 for size in (gpu.binding_limit, BAND_BYTES))
    shards = []
    for first in range(0, count, shard_rows):
        rows = range(first, min(first + shard_rows, count))
        padded = round_up(len(rows), 4)
        codes, scales = gpu.allocate(padded * layout.code_bytes), gpu.allocate(padded * layout.scale_bytes)
        for start in range(0, len(rows), band_rows):
            band = matrix[first + start : min(first + start + band_rows, rows.stop)]
            gpu.write(codes, _interleave_codes(band, layout), start * layout.code_bytes)
            gpu.write(scales, _interleave_scales(band), start * layout.scale_bytes)
        shards.append(Shard(rows, codes, scales))
    nbytes = sum(shard.codes.size + shard.scales.size for shard in shards)
    return GpuMatrix(matrix.coding, nbytes, layout, shards)


def unpack(gpu: Gpu, matrix: GpuMatrix) -> CodedMatrix:
    coding, layout = matrix.coding, matrix.layout
    codes = np.empty((coding.shape[0], coding.row_bytes), np.uint8)
    factors = np.empty((1 + layout.minimums, coding.shape[0], layout.groups), coding.scale_dtype)
    for rows, code_buffer, scale_buffer in matrix.shards:
        padded, place = round_up(len(rows), 4), slice(rows.start, rows.stop)
        words = (
            gpu.download(code_buffer).view(np.uint32).reshape(padded // 4, -1, 2 * layout.bits, layout.run, 4)
        )
        plain = np.ascontiguousarray(words.transpose(0, 4, 1, 3, 2)).reshape(padded, -1).view(np.uint8)
        codes[place] = plain[: len(rows), : coding.row_bytes]
        stored = gpu.download(scale_buffer, 0, padded * layout.scale_bytes).view(coding.scale_dtype)
        stored = stored.reshape(-1, layout.groups, len(factors), 4).transpose(2, 0, 3, 1)
        factors[:, place] = stored.reshape(len(factors), padded, -1)[:, : len(rows)]
    minimums = factors[1] if layout.minimums else None
    return CodedMatrix(
        codes, factors[0], layout.columns, coding.bits, coding.zero, coding.group_size, minimums
    )


def _interleave_codes(band: CodedMatrix, layout: Layout) -> np.ndarray:
    count, width = band.codes.shape
    padded = np.zeros((round_up(count, 4), layout.code_bytes), np.uint8)
    padded[:count, :width] = band.codes
    words = padded.view(np.uint32).reshape(len(padded) // 4, 4, -1, layout.run, 2 * layout.bits)
    return _rows_last(words.swapaxes(-1, -2))


def _interleave_scales(band: CodedMatrix) -> np.ndarray:
    count, groups = band.scales.shape
    each = [band.scales] if band.minimums is None else [band.scales, band.minimums]
    padded = np.zeros((round_up(count, 4), groups, len(each)), band.scales.dtype)
    for index, values in enumerate(each):
        padded[:count, :, index] = values
    return _rows_last(padded.reshape(-1, 4, groups * len(each)))


def _rows_last(quads: np.ndarray) -> np.ndarray:
    """[quad, 4, ...] to [quad, ..., 4]. Four long copies are much faster than one with an inner loop of 4."""
    return np.stack(
        [quads[:, row] for row in range(4)],
        axis=-1,
        out=np.empty((len(quads), *quads.shape[2:], 4), quads.dtype),
    )
