"""What a step tells the device: a record for each row, and each slot's page table."""

from collections.abc import Iterable

import numpy as np

from tritwise.backends.webgpu.gpu import Gpu
from tritwise.plan import Rope
from tritwise.step import MAX_ROWS, MAX_SLOTS, Step

DRAW = np.dtype(
    [
        *(("temperature", "f4"), ("top_k", "u4"), ("top_p", "f4"), ("min_p", "f4")),
        *(("key", "u4"), ("penalty", "f4"), ("has_seen", "u4"), ("has_allowed", "u4")),
    ]
)
COLUMNS = "token", "position", "slot", "followers", "rank", "state_in", "state_out"
ENTRY = [
    ("row", "i4", len(COLUMNS)),
    ("output_row", "i4"),
    ("segment_row", "i4"),
    ("draw", DRAW),
    ("pad", "i4"),
]


class StepBuffers:
    """The host's side of `step.wgsl`.

    The host works out the rotary cosines and sines, since a GPU's are inexact for large angles.
    """

    def __init__(self, gpu: Gpu, ropes: Iterable[Rope], table_length: int) -> None:
        self.gpu, self.table_length = gpu, table_length
        self._first_turns: dict[tuple[bytes, float], int] = {}
        frequencies: list[float] = []
        magnitudes: list[float] = []
        for rope in ropes:
            if self._first_turns.setdefault(_identity(rope), len(frequencies)) == len(frequencies):
                frequencies += rope.frequencies.tolist()
                magnitudes += [rope.magnitude] * len(rope.frequencies)
        self._frequencies = np.array(frequencies or [0], np.float32)
        self._magnitudes = np.array(magnitudes or [1], np.float32)
        self.turns = len(self._frequencies)
        self._entry = np.dtype([*ENTRY, ("turns", "f4", (self.turns, 2))])
        self.entries = gpu.allocate(MAX_ROWS * self._entry.itemsize)
        self.tables = gpu.allocate(MAX_SLOTS * table_length * 4)
        self.sampled = gpu.allocate(MAX_SLOTS * 4)
        self._pages: dict[int, list[int]] = {}

    def first_turn(self, rope: Rope) -> int:
        return self._first_turns[_identity(rope)]

    def write(self, step: Step, padded_rows: int) -> None:
        rows: list[tuple[int, ...]] = []
        outputs: list[int] = []
        starts: list[int] = []
        for segment in step.segments:
            count, slot, pages = len(segment.tokens), segment.slot, list(segment.pages[: self.table_length])
            states = segment.state_in, segment.state_out
            starts.append(len(rows))
            rows += [
                (t, segment.start + i, slot, count - i, i, *states) for i, t in enumerate(segment.tokens)
            ]
            outputs += range(len(rows) - segment.outputs, len(rows))
            if self._pages.get(slot) != pages:
                self.gpu.write(self.tables, np.array(pages, np.uint32), slot * self.table_length * 4)
                self._pages[slot] = pages

        entries = np.zeros(padded_rows, self._entry)
        table, turns = entries["row"], entries["turns"]
        table[: len(rows)] = rows
        entries["output_row"][: len(outputs)] = outputs
        entries["segment_row"] = starts + [-1] * (padded_rows - len(starts))
        angles = table[:, COLUMNS.index("position"), None].astype(np.float32) * self._frequencies
        np.multiply(np.cos(angles), self._magnitudes, out=turns[..., 0])
        np.multiply(np.sin(angles), self._magnitudes, out=turns[..., 1])
        for index, s in enumerate(step.samplings):
            filters = s.temperature, min(s.top_k, 2**31), s.top_p, s.min_p
            entries["draw"][index] = *filters, s.key, s.penalty, s.seen is not None, s.allowed is not None
        self.gpu.write(self.entries, entries)


def _identity(rope: Rope) -> tuple[bytes, float]:
    return rope.frequencies.tobytes(), rope.magnitude
