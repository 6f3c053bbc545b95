"""A step as one array of int64, which is all that the host sends to replay a graph.

    rows      token, position, slot, where the row's page table starts, and its segment
    segments  only for recurrent plans: first row, count, whether it starts afresh, and the states in and out
    outputs   row, temperature, top_k, top_p, min_p, key, penalty, and where `seen` and `allowed` start (or 0)
    tiles     first row and count: runs of one sequence, for the attention of prompts
    tail      page tables and sets of tokens

Floats go as their bits. All but the tail are padded to the lengths of a `Shape`, so that few graphs serve
every step: a spare row has position -1, a spare output has key -1, and a spare tile or segment counts 0.
"""

import struct
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np
import triton.language as tl

from tritwise.backends.cuda.gpu import ceil_div, power_above
from tritwise.step import EMPTY, MAX_OUTPUTS, MAX_ROWS, MAX_SLOTS, PAGE_TOKENS, Sampling, Segment, Step

TOKEN, POSITION, SLOT, TABLE, SEGMENT, ROW_WORDS = map(tl.constexpr, range(6))
FIRST_ROW, COUNT, FRESH, STATE_IN, STATE_OUT, SEGMENT_WORDS = map(tl.constexpr, range(6))
ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, KEY, PENALTY, SEEN, ALLOWED, OUTPUT_WORDS = map(
    tl.constexpr, range(10)
)

_OUTPUT = struct.Struct("=qdqddqdqq")
_WORD = np.dtype(np.int64)


class Shape(NamedTuple):
    """All that a graph depends on."""

    rows: int
    segments: int
    outputs: int
    tiles: int  # 0 when every row is a sequence of its own, and reads nothing that another writes
    long: bool  # whether such a row has more positions before it than attention takes at once
    selects: bool  # whether some row needs no logits
    samples: bool

    @property
    def starts(self) -> tuple[int, ...]:
        """Of the segments, the outputs, the tiles and the tail."""
        words = ROW_WORDS.value, SEGMENT_WORDS.value, OUTPUT_WORDS.value, 2
        return tuple(accumulate(map(mul, (self.rows, self.segments, self.outputs, self.tiles), words)))


class Limits(NamedTuple):
    """What a plan's ops ask of its messages."""

    tile_tokens: int
    short_context: int
    recurrent: bool


def capacity(context: int, vocabulary: int) -> int:
    """Words in the longest message."""
    head = Shape(MAX_ROWS, MAX_SLOTS, MAX_OUTPUTS, MAX_ROWS + MAX_SLOTS, True, True, True).starts[-1]
    return head + MAX_SLOTS * ceil_div(context, PAGE_TOKENS) + 2 * MAX_OUTPUTS * ceil_div(vocabulary, 64)


def shape_of(step: Step, limits: Limits) -> Shape:
    segments, most = step.segments, power_above(len(step.segments))
    count, wanted = sum(len(each.tokens) for each in segments), sum(each.outputs for each in segments)
    rows = power_above(count) if count <= 64 else ceil_div(count, 64) * 64
    decodes = count == len(segments) and not _reads_own_writes(step)
    return Shape(
        rows=rows,
        segments=most if limits.recurrent else 0,
        outputs=power_above(wanted) if wanted else 0,
        tiles=0 if decodes else ceil_div(rows, limits.tile_tokens) + most - 1,
        long=decodes and any(each.start > limits.short_context for each in segments),
        selects=wanted < count,
        samples=bool(step.samplings),
    )


def _reads_own_writes(step: Step) -> bool:
    """Whether one-token segments fill a page that two of them share. Only full pages are shared."""
    filled = [each for each in step.segments if (each.start + 1) % PAGE_TOKENS == 0]
    return any(
        writer.pages[writer.start // PAGE_TOKENS] in reader.pages
        for writer in filled
        for reader in step.segments
        if reader is not writer
    )


def encode(step: Step, shape: Shape, tile_tokens: int, pages: np.ndarray, states: np.ndarray) -> np.ndarray:
    """`pages` and `states` hold the distance of each, as `slabs.Slabs` has them."""
    rows: list[int] = []
    segments: list[int] = []
    tiles: list[int] = []
    outputs, tail = bytearray(), bytearray()
    tail_start = shape.starts[-1]

    def append(words: np.ndarray | None) -> int:
        if words is None:
            return 0
        start = tail_start + len(tail) // 8
        tail.extend(words.tobytes() + bytes(-words.nbytes % 8))
        return start

    end = 0
    for index, segment in enumerate(step.segments):
        first, end = end, end + len(segment.tokens)
        table = append(pages.take(_pages_in_use(segment)))
        for position, token in enumerate(segment.tokens, segment.start):
            rows += token, position, segment.slot, table, index
        if shape.segments:
            ends = states[max(segment.state_in, 0)], states[segment.state_out]
            segments += first, end - first, segment.state_in == EMPTY, *ends
        for row in range(first, end if shape.tiles else first, tile_tokens):
            tiles += row, min(tile_tokens, end - row)
        draws = segment.samplings or [Sampling()] * segment.outputs
        for row, draw in zip(range(end - segment.outputs, end), draws, strict=False):
            settings = (
                draw.temperature,
                min(draw.top_k, 1 << 30),
                draw.top_p,
                draw.min_p,
                draw.key,
                draw.penalty,
            )
            outputs += _OUTPUT.pack(row, *settings, append(draw.seen), append(draw.allowed))
    rows += (0, -1, 0, 0, 0) * (shape.rows - end)
    segments += (0, 0, 0, 0, 0) * (shape.segments - len(step.segments))
    outputs += _OUTPUT.pack(0, 0, 0, 1, 0, -1, 1, 0, 0) * (shape.outputs - len(outputs) // _OUTPUT.size)
    tiles += (0, 0) * (shape.tiles - len(tiles) // 2)
    parts = np.array(rows + segments, _WORD).tobytes(), outputs, np.array(tiles, _WORD).tobytes(), tail
    return np.frombuffer(b"".join(parts), _WORD)


def _pages_in_use(segment: Segment) -> list[int]:
    return list(segment.pages[: ceil_div(segment.start + len(segment.tokens), PAGE_TOKENS)])
