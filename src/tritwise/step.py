"""What changes from one replay of a plan to the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PAGE_TOKENS = 64  # position p of a sequence lies at p % PAGE_TOKENS of page pages[p // PAGE_TOKENS]
MAX_ROWS = 512  # tokens in a step
MAX_OUTPUTS = 64  # rows of a step that need logits
MAX_SLOTS = 64  # sequences that are live at once
PREVIOUS = -1  # as a token: the one last sampled for this slot, which the host may not have seen yet
EMPTY = -1  # as a recurrent state: all zeros, which is how a sequence starts


@dataclass(slots=True)  # not frozen, nor is `Segment`: one is made for each token, and freezing is slow
class Sampling:
    """How one row's token is drawn; `backends/reference/sampling.py` is the definition.

    Sets of tokens are uint32 [ceil(vocabulary / 32)], with token t at bit t % 32 of word t // 32.
    """

    temperature: float = 0.0  # 0 takes the largest logit
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # 32 random bits, new for each token
    penalty: float = 1.0  # applies to `seen` and to the row's own input token
    seen: np.ndarray | None = None
    allowed: np.ndarray | None = None  # never empty


def token_set(tokens: Sequence[int], vocabulary: int) -> np.ndarray:
    """As `Sampling` has them."""
    words, ids = np.zeros(-(-vocabulary // 32), np.uint32), np.array(tokens, np.uint32)
    np.bitwise_or.at(words, ids >> 5, np.uint32(1) << (ids & 31))
    return words


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence. A step has at most one segment per slot.

    A recurrent plan continues from state `state_in`, and leaves the state after the last token in
    `state_out`. Usually they are the same. If not, `state_in` stays as it is, so it serves as a snapshot
    for any number of later segments. No other segment of the step names this one's `state_out`.
    """

    slot: int
    start: int  # position of the first token
    tokens: Sequence[int]
    pages: Sequence[int]  # covers every position up to the last token's; sequences may share full pages
    outputs: int = 1  # how many of the last tokens need logits
    sampling: Sampling | list[Sampling] | None = None  # one for each output; PREVIOUS may not follow several
    state_in: int = EMPTY
    state_out: int = 0  # what it held before may be anything, NaN included

    @property
    def samplings(self) -> list[Sampling]:
        return [self.sampling] if isinstance(self.sampling, Sampling) else self.sampling or []


class Rows(NamedTuple):
    """A step's segments spelled out, as int32 arrays."""

    tokens: np.ndarray  # [T]
    positions: np.ndarray  # [T]
    slots: np.ndarray  # [T]
    outputs: np.ndarray  # [S], ascending indices of the rows that need logits


@dataclass(frozen=True)
class Step:
    """One replay. Either every segment with outputs has `sampling`, or none has."""

    segments: Sequence[Segment]
    logits: bool = False  # bring the logits to the host
    logprobs: bool = False  # and the log-softmax of the raw logits at each sampled token

    @property
    def samplings(self) -> list[Sampling]:
        return [each for segment in self.segments for each in segment.samplings]

    def rows(self) -> Rows:
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        outputs: list[int] = []
        for segment in self.segments:
            count = len(segment.tokens)
            tokens.extend(segment.tokens)
            positions.extend(range(segment.start, segment.start + count))
            slots.extend([segment.slot] * count)
            outputs.extend(range(len(tokens) - segment.outputs, len(tokens)))
        return Rows(*(np.array(column, np.int32) for column in (tokens, positions, slots, outputs)))


@dataclass(frozen=True)
class Result:
    """One entry for each row that needed logits, where the step asked for it. The caller owns them."""

    tokens: list[int]  # -1 where the row's logits held a NaN or +inf
    logits: np.ndarray | None = None  # float32 [S, vocabulary], before penalties and masks
    logprobs: list[float] | None = None
