"""Runs requests on a program, many at a time.

The engine has no thread of its own. Whoever is waiting for a token runs the next step, for everyone.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import nan
from typing import NamedTuple

import numpy as np

from tritwise.backends.base import Program
from tritwise.interrupts import HeldInterrupt
from tritwise.plan import Plan
from tritwise.runtime.cache import Lease, PageCache
from tritwise.runtime.request import Request, Token
from tritwise.runtime.scheduler import Scheduler
from tritwise.runtime.snapshots import SnapshotCache
from tritwise.step import MAX_OUTPUTS, MAX_ROWS, Result, Sampling, Segment, Step, token_set

# A CPU takes seconds over MAX_ROWS, which the requests that are streaming would feel.
HOST_SHARED_ROWS = 128


class _Flight(NamedTuple):
    """A submitted step."""

    drawing: list[Request]  # one for each sampled row
    result: Callable[[], Result]


class Engine:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self._vocabulary = program, plan.logits.width
        self.cache = (
            SnapshotCache(program, plan.cache_bytes_per_token, plan.state_bytes)
            if plan.state_bytes
            else PageCache(program, plan.cache_bytes_per_token)
        )
        self.scheduler = Scheduler(self.cache, MAX_ROWS if program.queues else HOST_SHARED_ROWS)
        self._flight: _Flight | None = None
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()
        _engines.add(self)

    def add(self, request: Request) -> Request:
        """The request joins at the next step."""
        self.scheduler.arrivals.append(request)
        return request

    def wait(self, ready: Callable[[], bool]) -> None:
        """Run steps until `ready()`, or let the thread that is running them do so."""
        while not ready():
            with HeldInterrupt():
                if self._turn.acquire(blocking=False):
                    try:
                        self._step()
                    except BaseException as error:
                        self._recover(error)
                        raise
                    finally:
                        self._end_turn()
                    continue
            with self._turn_ended:
                if self._turn.locked() and not ready():
                    self._turn_ended.wait()

    def tokens(self, request: Request) -> Iterator[Token]:
        """Add a request, and yield its tokens."""
        try:
            self.add(request)
            while True:
                self.wait(request.ready)
                if not request.output:
                    break
                yield request.output.popleft()
        finally:
            request.cancel()
        if request.error:
            raise request.error

    def score(
        self, tokens: list[int], first: int, take: Callable[[int, np.ndarray], object], rows: int = MAX_ROWS
    ) -> None:
        """Call `take(position, logits)` for the positions from `first` on, in steps of up to `rows`."""

        def hand_over(position: int, result: Result) -> None:
            assert result.logits is not None
            take(position, result.logits)

        self._read(tokens, first, rows, hand_over)

    def log_probabilities(self, tokens: list[int], first: int) -> list[float]:
        """Of each token after position `first`. It is drawn with all others forbidden, so logits stay put."""
        found: list[float] = []

        def take(position: int, result: Result) -> None:
            drawn = zip(result.tokens, tokens[position + 1 :], result.logprobs or (), strict=False)
            found.extend(logprob if token == wanted else nan for token, wanted, logprob in drawn)

        self._read(tokens[:-1], first, MAX_ROWS, take, tokens[1:])
        return found

    def _read(
        self,
        tokens: list[int],
        first: int,
        rows: int,
        take: Callable[[int, Result], object],
        targets: Sequence[int] = (),
    ) -> None:
        """Nothing is taken from the cache or left in it. Requests pause meanwhile."""
        with self._alone():
            lease = Lease()
            try:
                while (start := lease.length) < len(tokens):
                    end = min(len(tokens), start + rows, max(start, first) + MAX_OUTPUTS)
                    outputs = max(0, end - max(start, first))
                    allowed = (token_set([each], self._vocabulary) for each in targets[end - outputs : end])
                    draws = [Sampling(allowed=each) for each in allowed]
                    with HeldInterrupt():
                        self.cache.begin_step()
                        states = self.cache.advance(lease, [], end)
                        segment = Segment(0, start, tokens[start:end], lease.table, outputs, draws, *states)
                        step = Step([segment], logits=outputs > len(draws), logprobs=bool(draws))
                        result = self.program.submit(step)()
                    if outputs:
                        take(end - outputs, result)
            finally:
                self.cache.release(lease, [])

    def forget(self) -> None:
        """Empty the cache, keeping its memory for reuse."""
        with self._alone(), HeldInterrupt():
            self.scheduler.restart()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Hold the turn, with nothing in flight and every slot free."""
        try:
            with self._turn:
                with HeldInterrupt():
                    try:
                        self._collect(self._flight)
                        self._flight = None
                        self.scheduler.suspend_all()
                    except BaseException as error:
                        self._recover(error)
                        raise
                yield
        finally:
            with self._turn_ended:
                self._turn_ended.notify_all()

    def _end_turn(self) -> None:
        with self._turn_ended:
            self._turn.release()
            self._turn_ended.notify_all()

    def _step(self) -> None:
        """On a program that queues, the step before is collected while this one runs."""
        flight = None
        if batch := self.scheduler.schedule():
            drawing = [request for request, segment in batch if segment.outputs]
            logits = any(request.wants_logits for request in drawing)
            logprobs = any(request.wants_logprobs for request in drawing)
            step = Step([segment for _, segment in batch], logits, logprobs)
            flight = _Flight(drawing, self.program.submit(step))
        if self.program.queues:
            flight, self._flight = self._flight, flight
        self._collect(flight)

    def _collect(self, flight: _Flight | None) -> None:
        if flight is None:
            return
        result = flight.result()
        for row, request in enumerate(flight.drawing):
            request.in_flight -= 1
            logprob = result.logprobs[row] if result.logprobs and request.wants_logprobs else None
            logits = result.logits[row] if result.logits is not None and request.wants_logits else None
            request.accept(Token(result.tokens[row], logprob, logits))

    def _recover(self, error: BaseException) -> None:
        """A step broke off. After an interrupt its requests start again; an error is theirs too."""
        self._flight = None
        if isinstance(error, Exception):
            for request in self.scheduler.running:
                request.fail(error)
        self.scheduler.restart()

    def _after_fork(self) -> None:
        """The thread that was running a step does not exist in a child, so its step never ends."""
        broke_off = self._turn.locked()
        self._turn, self._turn_ended = threading.Lock(), threading.Condition()
        if broke_off:
            self._flight = None
            self.scheduler.restart()


def _mend_engines() -> None:
    for engine in _engines:
        engine._after_fork()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mend_engines)
