"""The thread that runs the engine, so that the event loop never waits for a step."""

import asyncio
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tritwise.errors import ModelError
from tritwise.runtime import Model
from tritwise.runtime.request import Token
from tritwise.runtime.scoring import log_softmax
from tritwise.runtime.stream import Stream
from tritwise.server.errors import ApiError, api_error, log_failure
from tritwise.server.metrics import Metrics
from tritwise.server.tasks import Task
from tritwise.text.reply import Delta, Reply

# On a GPU, sending each token by itself would cost more than computing it. A reply's first token and its
# end are sent at once; those between go together if they come faster than this.
SEND_SECONDS = 0.02


class Scored(NamedTuple):
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]  # the likeliest first


class Job:
    """A task on its way. The driver appends to `deltas`, then sets `error` if need be, then `reply`."""

    def __init__(self, task: Task, news: asyncio.Event) -> None:
        self.task, self.news, self.loop = task, news, asyncio.get_running_loop()
        self.deltas: deque[tuple[Delta, Scored | None]] = deque()
        self.reply: Reply | None = None
        self.error: ApiError | None = None
        self.cancelled = False
        self.stream: Stream | None = None
        self.queued = time.perf_counter()
        self.begun = False

    def cancel(self) -> None:
        self.cancelled = True
        if stream := self.stream:
            stream.request.cancel()


class Driver:
    def __init__(self, model: Model, slots: int, metrics: Metrics) -> None:
        self.model, self.slots, self.metrics = model, slots, metrics
        self._arrivals: deque[Job] = deque()  # the one thing here that the event loop touches
        self._waiting: list[Job] = []
        self._running: dict[Job, Stream] = {}
        self._unsent: set[Job] = set()
        self._sent = 0.0
        self._work = threading.Event()
        self._closed = False
        metrics.running.set_function(lambda: len(self._running))
        metrics.waiting.set_function(lambda: len(self._waiting) + len(self._arrivals))
        metrics.cache_pages.set_function(lambda: model.engine.cache.pages_in_use)
        self._thread = threading.Thread(target=self._run, name="tritwise-driver", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, jobs: list[Job]) -> None:
        self._arrivals.extend(jobs)
        self._work.set()

    def close(self) -> None:
        """Stop after the step that is running."""
        self._closed = True
        self._work.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            self._work.clear()
            try:
                self._admit()
                if self._running or not self._ready():
                    self.model.engine.wait(self._ready)
                    self._read()
                elif not self._closed:
                    self._work.wait()
            except Exception as error:  # a step failed, or we did: the server goes on without these replies
                log_failure(error)
                for job in list(self._running):
                    self._end(job, ApiError(500, "The model failed in a step. The server's log says where."))
                self._send()

    def _ready(self) -> bool:
        """Whether there is more to do than to run a step. It takes one to let go of the last request."""
        if self._closed or (self._arrivals and len(self._running) < self.slots):
            return True
        if self._running:
            return any(stream.request.ready() for stream in self._running.values())
        scheduler = self.model.engine.scheduler
        return not (scheduler.running or scheduler.arrivals)

    def _admit(self) -> None:
        while self._arrivals:
            self._waiting.append(self._arrivals.popleft())
        self._waiting = [job for job in self._waiting if not job.cancelled]
        while self._waiting and len(self._running) < self.slots:
            job = self._waiting.pop(0)
            task = job.task
            job.stream = self._running[job] = self.model.start(
                task.prompt,
                task.max_tokens,
                task.options,
                task.form,
                logits=bool(task.alternatives),
                logprobs=task.alternatives == 0,
                constraint=task.constraint,
            )
            if job.cancelled:  # just now, before it had a stream
                job.cancel()

    def _read(self) -> None:
        urgent = False
        for job, stream in list(self._running.items()):
            request = stream.request
            if not request.ready():
                continue
            self._unsent.add(job)
            if not job.begun and not job.cancelled:
                job.begun = urgent = True
                self.metrics.first_token.observe(time.perf_counter() - job.queued)
            try:
                while not stream.finish_reason and request.ready():
                    wanted = job.task.alternatives
                    scored = (
                        _scored(request.output[0], wanted) if wanted is not None and request.output else None
                    )
                    job.deltas.append((stream.poll(), scored))
            except Exception as error:
                self._end(
                    job, ApiError(500, str(error)) if isinstance(error, ModelError) else api_error(error)
                )
            else:
                if stream.finish_reason:
                    self._end(job)
            urgent |= job not in self._running
        if urgent or time.perf_counter() - self._sent >= SEND_SECONDS:
            self._send()

    def _end(self, job: Job, error: ApiError | None = None) -> None:
        stream, metrics = self._running[job], self.metrics
        stream.close()
        reply = stream.reply
        metrics.replies.labels("error" if error else reply.finish_reason).inc()
        metrics.prompt_tokens.inc(reply.prompt_tokens)
        metrics.cached_tokens.inc(reply.cached_tokens)
        metrics.generated_tokens.inc(len(reply.tokens))
        metrics.duration.observe(time.perf_counter() - job.queued)
        del self._running[job]
        job.stream, job.error, job.reply = None, error, reply
        self._unsent.add(job)

    def _send(self) -> None:
        """One wake-up for all the replies that an event loop serves."""
        jobs, self._unsent, self._sent = self._unsent, set(), time.perf_counter()
        for loop in {job.loop for job in jobs}:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_wake, [job.news for job in jobs if job.loop is loop])


def _wake(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


def _scored(token: Token, alternatives: int) -> Scored:
    if token.logits is None:
        assert token.logprob is not None
        return Scored(token.id, token.logprob, [])
    logprobs = log_softmax(token.logits)
    top = np.argpartition(logprobs, -min(alternatives, len(logprobs)))[-alternatives:]
    ranked = sorted(((int(each), float(logprobs[each])) for each in top), key=lambda pair: -pair[1])
    return Scored(token.id, float(logprobs[token.id]), ranked)
