"""One sequence that the engine is to continue."""

import secrets
from collections import deque
from collections.abc import Collection
from hashlib import blake2b
from typing import Literal, NamedTuple, Protocol

import numpy as np

from tritwise.errors import ModelError, TritwiseError
from tritwise.runtime.cache import Lease, Turns
from tritwise.runtime.options import Options
from tritwise.step import Sampling, token_set

Finish = Literal["stop", "length", "cancelled", "error"]

MAX_UNREAD = 64  # a request whose reader is this far behind gives way to the others
COLDEST = 1e-6  # a lower temperature is 0, so that dividing by it cannot overflow float32


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    logits: np.ndarray | None = None


class Constraint(Protocol):
    """Narrows each draw, given the tokens drawn so far."""

    allowed: np.ndarray  # for the next draw, as in `Sampling`

    def accept(self, token: int) -> None:
        """Replace `allowed`. A TritwiseError ends this request alone."""


class Request:
    """The engine appends to `output`, then sets `finish`. Any thread may read them, or `cancel`."""

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        options: Options,
        vocabulary: int,
        stop_tokens: Collection[int] = (),
        *,
        reasoning_token: int | None = None,
        logits: bool = False,
        logprobs: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        self.tokens = list(prompt)  # grows by each token that is drawn
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0  # of the prompt, found in the cache
        self.turns = Turns(stop_tokens, reasoning_token)
        self.limit = len(prompt) + max_tokens
        self.wants_logits, self.wants_logprobs = logits, logprobs
        self.constraint = constraint
        self.output: deque[Token] = deque()
        self.finish: Finish | None = None if max_tokens else "length"
        self.error: Exception | None = None

        self.slot = -1  # these three are the engine's
        self.lease = Lease()
        self.in_flight = 0  # draws that have been submitted and not yet collected

        self._stop_tokens = () if options.ignore_eos else stop_tokens
        self._seed = (secrets.randbits(64) if options.seed is None else int(options.seed)) % 2**64
        self._filters = (
            float(options.temperature) if options.temperature >= COLDEST else 0.0,
            int(options.top_k) if options.top_k < vocabulary else 0,
            float(options.top_p),
            float(options.min_p),
        )
        self._penalty = float(options.repetition_penalty)
        self._seen = None if self._penalty == 1 else token_set(prompt, vocabulary)

    def ready(self) -> bool:
        """Whether there is something new for the reader."""
        return bool(self.output) or self.finish is not None

    def stalled(self) -> bool:
        return len(self.output) >= MAX_UNREAD

    def cancel(self) -> None:
        """The engine lets go of it at its next step. Takes no lock, so a finaliser may call it."""
        self.finish = self.finish or "cancelled"

    def fail(self, error: Exception) -> None:
        if self.finish is None:
            self.error, self.finish = error, "error"

    def sampling(self, position: int) -> Sampling:
        """How to draw the token at `position`. The noise depends on nothing but that and the seed."""
        draw = position - self.prompt_tokens
        key = blake2b((self._seed << 32 | draw).to_bytes(12, "little"), digest_size=4).digest()
        allowed = self.constraint.allowed if self.constraint else None
        return Sampling(*self._filters, int.from_bytes(key, "little"), self._penalty, self._seen, allowed)

    def accept(self, token: Token) -> None:
        if self.finish:
            return
        if token.id < 0:
            self.fail(ModelError("The model's logits are not finite, so its weights are probably damaged."))
            return
        self.tokens.append(token.id)
        if token.id in self._stop_tokens:
            self.finish = "stop"
            return
        if self.constraint:
            try:
                self.constraint.accept(token.id)
            except TritwiseError as error:
                self.fail(error)
                return
        if self._seen is not None:
            self._seen[token.id >> 5] |= 1 << (token.id & 31)
        self.output.append(token)
        if len(self.tokens) >= self.limit:
            self.finish = "length"
