"""Quantised matrices in the CPU's layout.

16 rows form a panel. A panel is one record for each group: the 16 scales, the 16 minimums if there are
any, then the codes as 32-bit words, the 16 rows' words side by side. Bits keep their places inside a
word; the activations are permuted to match instead. Where the processor can undo it quickly, the
words of a ternary matrix are then squeezed to five trits a byte.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd

import numpy as np

from tritwise.backends.base import Packed
from tritwise.backends.cpu.compiler import compiled
from tritwise.backends.cpu.job import Job, operand
from tritwise.backends.cpu.kernels.recode import Records, recode
from tritwise.backends.cpu.memory import Buffer, address_of, round_up
from tritwise.backends.cpu.simd import fives
from tritwise.backends.cpu.simd.isa import HAS_FIVES
from tritwise.backends.cpu.simd.tile import PANEL, RUN
from tritwise.backends.cpu.tiles import MAX_PANELS
from tritwise.coded import CodedMatrix, Coding, pack_codes, unpack_codes
from tritwise.machine import get_threads

MAX_BLOCK = 128
SLAB_BYTES = 1 << 19  # repacked at a time, so that temporaries stay in cache


class Layout:
    """Sizes that follow from a coding. There is one object for each, so they compare quickly."""

    def __init__(self, coding: Coding, has_code_3: bool) -> None:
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
        self.record_bytes = self.plain_bytes = self.header_bytes + PANEL * self.group_columns * self.bits // 8
        self.fives = HAS_FIVES and self.signs and self.bits == 2 and self.block == fives.COLUMNS
        if self.fives:
            self.record_bytes = self.header_bytes + self.group_columns // self.block * fives.BLOCK_BYTES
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

    def slabs(self, writing: bool) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Rows, and views of their words [panel, row, group, word] and scales [kind, panel, row, group]."""
        layout = self.layout
        records = self.buffer.array.reshape(layout.panels, layout.groups, layout.record_bytes)
        step = max(1, SLAB_BYTES // layout.panel_bytes)
        for first in range(0, layout.panels, step):
            slab = stored = records[first : first + step]
            if layout.fives:
                slab = np.empty((*stored.shape[:2], layout.plain_bytes), np.uint8)
                if not writing:
                    _recode(layout, slab, stored, squeezing=False)
            shape = (len(slab), layout.groups, -1, PANEL)
            words = slab[..., layout.header_bytes :].view(np.uint32).reshape(shape)
            scales = slab[..., : layout.header_bytes].view(layout.scale_dtype).reshape(shape)
            rows = slice(first * PANEL, (first + len(slab)) * PANEL)
            yield rows, words.transpose(0, 3, 1, 2), scales.transpose(2, 0, 3, 1)
            if layout.fives and writing:
                _recode(layout, slab, stored, squeezing=True)


layout_of = lru_cache(256)(Layout)


def pack(matrix: CodedMatrix, allocate: Callable[[int], Buffer] = Buffer) -> Panels:
    coding = matrix.coding
    layout = layout_of(coding, _has_code_3(matrix))
    nbytes = layout.panels * layout.panel_bytes
    panels = Panels(coding, nbytes, layout, allocate(nbytes))
    for rows, words, scales in panels.slabs(writing=True):
        part, count = matrix[rows], rows.stop - rows.start
        codes = part.codes if layout.bits == part.bits else pack_codes(2 * unpack_codes(part.codes, 1), 2)
        codes = _padded(codes, count, layout.padded_columns * layout.bits // 8)
        words[...] = codes.view(np.uint32).reshape(words.shape)
        for target, values in zip(scales, (part.scales, part.minimums), strict=False):
            assert values is not None
            target[...] = _padded(values, count, layout.groups).reshape(target.shape)
    return panels


def unpack(panels: Panels) -> CodedMatrix:
    layout, coding = panels.layout, panels.coding
    codes = np.empty((layout.panels * PANEL, coding.row_bytes), np.uint8)
    header = np.empty((1 + coding.has_minimums, len(codes), layout.groups), layout.scale_dtype)
    for rows, words, scales in panels.slabs(writing=False):
        part = np.ascontiguousarray(words).reshape(rows.stop - rows.start, -1).view(np.uint8)
        part = part if layout.bits == coding.bits else pack_codes(unpack_codes(part, 2) >> 1, 1)
        codes[rows], header[:, rows] = part[:, : coding.row_bytes], scales.reshape(len(header), len(part), -1)
    minimums = header[1] if coding.has_minimums else None
    whole = CodedMatrix(
        codes, header[0], layout.columns, coding.bits, coding.zero, coding.group_size, minimums
    )
    return whole[: layout.rows]


def _has_code_3(matrix: CodedMatrix) -> bool:
    step = max(1, SLAB_BYTES // max(1, matrix.codes.shape[1]))
    parts = (matrix.codes[first : first + step] for first in range(0, len(matrix.codes), step))
    return matrix.bits == 2 and any(np.bitwise_or.reduce(part & part + part, None) & 0xAA for part in parts)


def add_recoding(
    job: Job, layout: Layout, plain: int, stored: int, records: int, squeezing: bool, cost: int
) -> None:
    """A stage that turns plain records into five trits a byte, or back."""
    arguments = Records(plain, stored, layout.header_bytes, layout.group_columns // layout.block)
    job.add(compiled(recode, squeezing), arguments, records, cost)


def _recode(layout: Layout, plain: np.ndarray, stored: np.ndarray, squeezing: bool) -> None:
    job = _recoding(layout, len(plain) * layout.groups, squeezing, get_threads())
    job.run(address_of(plain), address_of(stored))


@lru_cache(256)
def _recoding(layout: Layout, records: int, squeezing: bool, threads: int) -> Job:
    job = Job(threads)  # at no cost, it stays on the thread whose cache holds the slab
    add_recoding(job, layout, operand(0), operand(1), records, squeezing, cost=1)
    return job.finish()


def _padded(array: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if array.shape == (rows, columns):
        return np.ascontiguousarray(array)
    padded = np.zeros((rows, columns), array.dtype)
    padded[: len(array), : array.shape[1]] = array
    return padded
