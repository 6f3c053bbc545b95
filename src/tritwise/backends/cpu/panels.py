"""Quantised matrices in the CPU's layout.

16 rows form a panel. A panel is one record for each group: the 16 scales, the 16 minimums if there are
any, then the codes as 32-bit words, the 16 rows' words side by side. Bits keep their places inside a
word; the activations are permuted to match instead.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd

import numpy as np

from tritwise.backends.base import Packed
from tritwise.backends.cpu.memory import Buffer, round_up
from tritwise.backends.cpu.simd.tile import PANEL, RUN
from tritwise.backends.cpu.tiles import MAX_PANELS
from tritwise.coded import CodedMatrix, Coding, pack_codes, unpack_codes

MAX_BLOCK = 128
SLAB_BYTES = 1 << 19  # repacked at a time, so that temporaries stay in cache


class Layout:
    """Sizes that follow from a coding. There is one object for each, so they compare quickly."""

    def __init__(self, coding: Coding, has_code_3: bool = False) -> None:
        # Whether every weight is its scale times -1, 0 or +1, which the fastest kernels count on.
        self.signs = coding.bits <= 2 and coding.zero == 1 and not (coding.has_minimums or has_code_3)
        self.rows, self.columns = coding.shape
        self.groups, self.scale_dtype = coding.groups, coding.scale_dtype
        self.block = MAX_BLOCK if coding.bits <= 2 else RUN  # columns that share an activation step
        if self.groups > 1:
            self.block = gcd(self.block, coding.group_size)
        # A block must be whole words, so 1-bit codes in groups of 16 are kept as 0 and 2 in two bits.
        self.bits, self.zero = max(coding.bits, 32 // self.block), coding.zero
        self.group_columns = round_up(coding.group_size, self.block)
        self.padded_columns = self.groups * self.group_columns
        self.scale_bytes = PANEL * coding.scale_dtype.itemsize
        self.header_bytes = self.scale_bytes * (1 + coding.has_minimums)
        self.record_bytes = self.header_bytes + PANEL * self.group_columns * self.bits // 8
        self.panel_bytes = self.groups * self.record_bytes
        self.panels = round_up(-(-self.rows // PANEL), MAX_PANELS)


@dataclass(eq=False)
class Panels(Packed):
    layout: Layout
    buffer: Buffer

    def __post_init__(self) -> None:
        self.tensor = None  # the same memory, since torch.compile fails on arrays in inference mode
        if torch := sys.modules.get("torch"):
            with torch.inference_mode(False):
                self.tensor = torch.from_numpy(self.buffer.array)

    @cached_property
    def form(self) -> tuple[Layout, int]:
        return self.layout, self.buffer.address

    def slabs(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Rows, and views of their words [panel, row, group, word] and scales [kind, panel, row, group]."""
        layout = self.layout
        records = self.buffer.array.reshape(layout.panels, layout.groups, layout.record_bytes)
        step = max(1, SLAB_BYTES // layout.panel_bytes)
        for first in range(0, layout.panels, step):
            slab = records[first : first + step]
            shape = (len(slab), layout.groups, -1, PANEL)
            words = slab[..., layout.header_bytes :].view(np.uint32).reshape(shape)
            scales = slab[..., : layout.header_bytes].view(layout.scale_dtype).reshape(shape)
            rows = slice(first * PANEL, (first + len(slab)) * PANEL)
            yield rows, words.transpose(0, 3, 1, 2), scales.transpose(2, 0, 3, 1)


layout_of = lru_cache(256)(Layout)


def pack(matrix: CodedMatrix, allocate: Callable[[int], Buffer] = Buffer) -> Panels:
    return pack_rows(matrix.coding, matrix.__getitem__, allocate)


def pack_rows(
    coding: Coding, read: Callable[[slice], CodedMatrix], allocate: Callable[[int], Buffer] = Buffer
) -> Panels:
    """Pack a matrix that is read a few rows at a time."""
    layout = layout_of(coding)
    nbytes = layout.panels * layout.panel_bytes
    panels = Panels(coding, nbytes, layout, allocate(nbytes))
    for rows, words, scales in panels.slabs():
        part, count = read(rows), rows.stop - rows.start
        codes = part.codes if layout.bits == part.bits else pack_codes(2 * unpack_codes(part.codes, 1), 2)
        codes = _padded(codes, count, layout.padded_columns * layout.bits // 8)
        words[...] = (flat := codes.view(np.uint32)).reshape(words.shape)
        if (
            coding.bits == 2
            and panels.layout.signs
            and np.bitwise_or.reduce(flat & flat >> 1, None) & 0x55555555
        ):
            panels.layout = layout_of(coding, True)
        for target, values in zip(scales, (part.scales, part.minimums), strict=False):
            assert values is not None
            target[...] = _padded(values, count, layout.groups).reshape(target.shape)
    return panels


def unpack(panels: Panels) -> CodedMatrix:
    layout, coding = panels.layout, panels.coding
    codes = np.empty((layout.panels * PANEL, coding.row_bytes), np.uint8)
    header = np.empty((1 + coding.has_minimums, len(codes), layout.groups), layout.scale_dtype)
    for rows, words, scales in panels.slabs():
        part = np.ascontiguousarray(words).reshape(rows.stop - rows.start, -1).view(np.uint8)
        part = part if layout.bits == coding.bits else pack_codes(unpack_codes(part, 2) >> 1, 1)
        codes[rows], header[:, rows] = part[:, : coding.row_bytes], scales.reshape(len(header), len(part), -1)
    minimums = header[1] if coding.has_minimums else None
    whole = CodedMatrix(
        codes, header[0], layout.columns, coding.bits, coding.zero, coding.group_size, minimums
    )
    return whole[: layout.rows]


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if array.shape == (rows, columns):
        return np.ascontiguousarray(array)
    padded = np.zeros((rows, columns), array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
