"""A reply while it is being written."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from tritwise.runtime.engine import Engine
from tritwise.runtime.request import Request
from tritwise.step import MAX_SLOTS
from tritwise.text.reader import ReplyReader
from tritwise.text.reply import Delta, Reply


class Stream:
    """Yields the answer in pieces of whole characters. Tokens are computed as they are asked for.

    Close it, or just drop it, to stop. `reply` holds what has been read so far.
    """

    def __init__(self, engine: Engine, request: Request, reader: ReplyReader) -> None:
        self.request, self._engine, self._reader = request, engine, reader
        self.finish_reason: str | None = None
        self._tokens: list[int] = []
        self._deltas: list[Delta] = []
        engine.add(request)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while delta := self._next_delta():
            if delta.text:
                return delta.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """The same stream with its reasoning and its tool calls."""
        return iter(self._next_delta, None)

    def poll(self) -> Delta:
        """Read one token, or the end, without running the engine. Needs `request.ready()`."""
        request = self.request
        if request.output:
            self._tokens.append(token := request.output.popleft().id)
            delta = self._reader.read(token)
        else:
            self.finish_reason = request.finish
            if request.error:
                raise request.error
            delta = self._reader.flush()
        if self._reader.stopped:
            self.finish_reason = "stop"
            request.cancel()
        self._deltas.append(delta)
        return delta

    @property
    def reply(self) -> Reply:
        reply = Reply("".join(delta.text for delta in self._deltas))
        reply.reasoning = "".join(delta.reasoning for delta in self._deltas)
        reply.tool_calls = [call for delta in self._deltas for call in delta.tool_calls]
        called = reply.tool_calls and self.finish_reason == "stop"
        reply.finish_reason = "tool_calls" if called else self.finish_reason
        reply.tokens = list(self._tokens)
        reply.prompt_tokens, reply.cached_tokens = self.request.prompt_tokens, self.request.cached_tokens
        return reply

    def close(self) -> None:
        self.request.cancel()
        self.finish_reason = self.finish_reason or "cancelled"

    __del__ = close

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def _next_delta(self) -> Delta | None:
        try:
            while not self.finish_reason:
                self._engine.wait(self.request.ready)
                if any(delta := self.poll()):
                    return delta
        except BaseException:
            self.close()
            raise
        return None


def read_all(engine: Engine, streams: Iterable[Stream]) -> list[Reply]:
    """Run streams side by side to their ends. Only as many are started as can keep the slots full."""
    queued = iter(streams)
    started: deque[Stream] = deque()
    live: list[Stream] = []
    replies: list[Reply] = []

    def ready() -> bool:
        return any(stream.request.ready() for stream in live)

    try:
        while True:
            fresh = list(islice(queued, 2 * MAX_SLOTS - len(live)))
            started += fresh
            live += fresh
            if not live:
                return replies
            engine.wait(ready)
            for stream in live:
                while not stream.finish_reason and stream.request.ready():
                    stream.poll()
            live[:] = [stream for stream in live if not stream.finish_reason]
            while started and started[0].finish_reason:
                replies.append(started.popleft().reply)
    finally:
        for stream in live:
            stream.close()
