"""How a quantised matrix lies on the GPU. One layout serves the vector and the tensor-core kernels.

Codes    Each row is a run of 16-byte chunks. Field j of byte b of a chunk is its weight 16 * j + b, so one
         mask leaves four neighbouring weights in the bytes of a word, where `dp4a` and `mma` want them.
Scales   [N, groups], for groups whose size is a power of two; or one for each row.
Padding  A row is filled to a whole chunk. Tiles may read on into the next row, or into the slack after
         the last; what they find there is finite, and meets activations of 0.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tritwise.backends.base import Packed
from tritwise.backends.cuda.gpu import Gpu, ceil_div
from tritwise.coded import CodedMatrix, Coding

SLACK = 2048  # elements after each array: more than the tiles of a row can overshoot it by
REPACKED_AT_ONCE = 1 << 24  # weights; bounds the temporaries of packing
FLOAT16_MAX = 65504


@dataclass(frozen=True)
class Layout:
    """What kernels know of a matrix when they are compiled."""

    columns: int  # K
    bits: int
    zero: int
    stride: int
    fields: int  # codes in a byte
    chunks: int  # in a row
    group: int  # columns that share a scale; 0 for a whole row of 1- or 2-bit codes with no minimum
    groups: int  # scales stored for a row

    @classmethod
    def of(cls, coding: Coding) -> "Layout":
        columns, fields = coding.shape[1], 8 // coding.bits
        chunks = ceil_div(columns, 16 * fields)
        if coding.groups > 1:
            group = coding.group_size & -coding.group_size  # the largest power of two that divides it
        else:
            group = 0 if coding.bits <= 2 and not coding.has_minimums else 128
        groups = ceil_div(chunks * 16 * fields, group) if group else 1
        return cls(columns, coding.bits, coding.zero, coding.stride, fields, chunks, group, groups)


class Arrays(NamedTuple):
    codes: torch.Tensor  # int32, flat
    scales: torch.Tensor  # flat
    minimums: torch.Tensor | None  # like scales


@dataclass(eq=False)
class CudaPacked(Packed):
    layout: Layout
    arrays: Arrays
    fits_float16: bool  # scales are float16, and so is every weight's magnitude
    identity: object = field(default_factory=object)  # stands for this matrix in keys, without keeping it

    @property
    def shape(self) -> tuple[int, int]:
        return self.coding.shape

    @property
    def form(self) -> tuple[object, int]:
        return self.identity, 0


def pack(gpu: Gpu, matrix: CodedMatrix) -> CudaPacked:
    coding, rows = matrix.coding, len(matrix.codes)
    layout = Layout.of(coding)
    codes = gpu.zeros(rows * layout.chunks * 4 + SLACK, dtype=torch.int32)
    table = _code_bytes(codes, layout)
    table[:, : coding.row_bytes] = gpu.upload(matrix.codes)
    _transpose_fields(table, layout, 16, layout.fields)

    owner = np.minimum(np.arange(layout.groups) * layout.group // coding.group_size, coding.groups - 1)

    def spread(values: np.ndarray) -> torch.Tensor:
        values = values if layout.groups == coding.groups else values[:, owner]
        return torch.nn.functional.pad(gpu.upload(values).view(-1), (0, SLACK))

    arrays = Arrays(
        codes, spread(matrix.scales), None if matrix.minimums is None else spread(matrix.minimums)
    )
    nbytes = sum(array.nbytes for array in arrays if array is not None)
    largest = float(arrays.scales.abs().max()) * 2**coding.bits  # also waits: kernels read weights early
    fits = coding.scale_dtype == np.float16 and not coding.has_minimums and largest <= FLOAT16_MAX
    return CudaPacked(coding, nbytes, layout, arrays, fits)


def unpack(packed: CudaPacked) -> CodedMatrix:
    coding, layout, arrays = packed.coding, packed.layout, packed.arrays
    table = _code_bytes(arrays.codes, layout).clone()
    _transpose_fields(table, layout, layout.fields, 16)
    first = np.arange(coding.groups) * coding.group_size // max(layout.group, 1)

    def gather(values: torch.Tensor) -> np.ndarray:
        return values[:-SLACK].view(-1, layout.groups).cpu().numpy()[:, first]

    codes = table[:, : coding.row_bytes].contiguous().cpu().numpy()
    minimums = None if arrays.minimums is None else gather(arrays.minimums)
    scales = gather(arrays.scales)
    return CodedMatrix(codes, scales, layout.columns, coding.bits, coding.zero, coding.group_size, minimums)


def _code_bytes(codes: torch.Tensor, layout: Layout) -> torch.Tensor:
    return codes[:-SLACK].view(torch.uint8).view(-1, layout.chunks * 16)


def _transpose_fields(table: torch.Tensor, layout: Layout, new_rows: int, new_columns: int) -> None:
    """In place, take each chunk's codes as a [new_columns, new_rows] matrix, and transpose it."""
    shifts = torch.arange(0, 8, layout.bits, dtype=torch.uint8, device=table.device)
    for part in table.view(-1, 16).split(REPACKED_AT_ONCE // (16 * layout.fields)):
        codes = (part[:, :, None] >> shifts) & ((1 << layout.bits) - 1)
        codes = codes.view(-1, new_columns, new_rows).mT.reshape(-1, 16, layout.fields)
        torch.sum(codes << shifts, 2, dtype=torch.uint8, out=part)
