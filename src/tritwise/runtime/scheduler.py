"""Continuous batching: which rows of which requests make up the next step."""

from collections import deque

from tritwise.errors import DeviceError
from tritwise.runtime.cache import PageCache
from tritwise.runtime.request import Request
from tritwise.step import MAX_ROWS, MAX_SLOTS, PREVIOUS, Segment

Batch = list[tuple[Request, Segment]]


class Scheduler:
    """First come, first served. A request is admitted only into rows that the running ones leave over,
    so those that are decoding always come before the one that is still reading its prompt.
    """

    def __init__(self, cache: PageCache, shared_rows: int) -> None:
        self.cache = cache
        self.max_rows = MAX_ROWS  # the longest step
        self.shared_rows = shared_rows  # and the longest while some request is waiting for its next token
        self.arrivals: deque[Request] = deque()  # the one thing here that any thread may touch
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.restart()

    def restart(self) -> None:
        """Trust nothing but each request's tokens: the running ones will be computed again."""
        self.waiting = list(dict.fromkeys(self.running + self.waiting))
        self.running = []
        for request in self.waiting:
            request.in_flight = 0
        self._free_slots = list(reversed(range(MAX_SLOTS)))
        self._room = MAX_SLOTS  # lowered while memory is short
        self.cache.clear()

    def schedule(self) -> Batch:
        self._retire()
        self.cache.begin_step()
        batch: Batch = []
        rows, index = self.max_rows, 0
        while rows > 0 and (index < len(self.running) or self._admit()):
            request = self.running[index]
            try:
                segment = self._next_segment(request, rows)
            except DeviceError as error:
                self._make_room(error)
                continue
            index += 1
            if segment:
                batch.append((request, segment))
                rows -= len(segment.tokens)
                if segment.start >= request.prompt_tokens:
                    rows = min(rows, self.shared_rows - len(batch))
        return batch

    def suspend_all(self) -> None:
        while self.running:
            self._suspend(self.running[-1])

    def _retire(self) -> None:
        """Take back what finished requests hold, and those whose reader has stopped reading."""
        for request in [request for request in self.running if request.finish or request.stalled()]:
            self._suspend(request)
            self._room = MAX_SLOTS

    def _suspend(self, request: Request) -> None:
        """Its pages stay in the cache, where it is likely to find them again."""
        if not request.finish:
            self.waiting.insert(0, request)
        self.running.remove(request)
        self.cache.release(request.lease, request.tokens)
        self._free_slots.append(request.slot)

    def _admit(self) -> bool:
        while self.arrivals:
            self.waiting.append(self.arrivals[0])
            self.arrivals.popleft()
        if not self.waiting or len(self.running) >= self._room:
            return False
        self.waiting = [request for request in self.waiting if not request.finish]
        request = next((r for r in self.waiting if not r.output and not r.in_flight), None)
        if request is None:
            return False
        prefix = request.tokens[:-1]  # the last token must run, for its logits
        request.lease = self.cache.lease(prefix, request.turns)
        request.slot = self._free_slots.pop()
        if len(request.tokens) == request.prompt_tokens:
            request.cached_tokens = request.lease.length
        self.running.append(request)
        self.waiting.remove(request)
        return True

    def _make_room(self, error: DeviceError) -> None:
        """The newest request waits for another to end. If there is no other, it cannot be served."""
        newest = self.running[-1]
        if len(self.running) == 1:
            newest.fail(error)
        self._suspend(newest)
        self._room = len(self.running) or MAX_SLOTS

    def _next_segment(self, request: Request, rows: int) -> Segment | None:
        lease, known = request.lease, len(request.tokens)
        start = lease.length
        if start < known:
            tokens = request.tokens[start : min([start + rows, *(m for m in lease.marks if m > start)])]
        elif known + 1 < request.limit and not request.constraint:  # whose mask needs the token first
            tokens = [PREVIOUS]  # look ahead: the device has the token that we have yet to see
        else:
            return None
        end = start + len(tokens)
        states = self.cache.advance(lease, request.tokens, end)
        # Later segments of this very step may read a prompt's pages, so a common prefix is computed once.
        self.cache.share(lease, request.tokens, end if len(tokens) > 1 else start)
        if end < known:
            return Segment(request.slot, start, tokens, lease.table, 0, None, *states)
        request.in_flight += 1
        return Segment(request.slot, start, tokens, lease.table, 1, request.sampling(end), *states)
