"""One request from its body to the end of its reply, however that comes about."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tritwise.runtime import Model
from tritwise.server.driver import Driver, Job
from tritwise.server.errors import ApiError
from tritwise.server.metrics import Metrics
from tritwise.server.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody
from tritwise.server.replies import ChatWriter, CompletionWriter, Writer
from tritwise.server.settings import Settings
from tritwise.server.tasks import Planner

PLANNERS = 4  # threads that tokenise prompts and compile schemas, so that a long one holds up nobody
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # in ASCII, so no client finds a line break in it


class Service:
    """Its coroutines must all run on one event loop."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings, self.tokenizer = model, settings, model.tokenizer
        self.name = settings.name or model.checkpoint.name
        self.metrics = Metrics()
        self.planner = Planner(model)
        self.driver = Driver(model, settings.slots, self.metrics)
        self._threads = ThreadPoolExecutor(PLANNERS, "tritwise-planner")
        self._places = settings.slots + settings.queue

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.driver.close()

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name, self.model.checkpoint.name):
            message = f"This server has the model {self.name!r}, not {name!r:.80}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def answer(self, kind: type[Body], scope: Scope, receive: Receive, send: Send) -> None:
        """Returns as soon as the client leaves, which cancels what was being written for it."""
        with self._holding(1), suppress(ClientDisconnect):
            body = kind.parse(await self._read(scope, receive))
            self.check_name(body.model)
            with self._holding(self._count(body) - 1):
                writing = asyncio.ensure_future(self._write(body, scope, receive, send))
                leaving = asyncio.ensure_future(_until_disconnect(receive))
                try:
                    await asyncio.wait([writing, leaving], return_when=asyncio.FIRST_COMPLETED)
                    if writing.done():
                        writing.result()
                finally:
                    writing.cancel()
                    leaving.cancel()

    @contextmanager
    def _holding(self, places: int) -> Iterator[None]:
        if places > self._places:
            raise ApiError(
                429,
                f"The server is full: it writes {self.settings.slots} replies at once, and "
                f"{self.settings.queue} may wait. Try again soon.",
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._places -= places
        try:
            yield
        finally:
            self._places += places

    def _count(self, body: Body) -> int:
        count = body.n * (len(body.prompts) if isinstance(body, CompletionBody) else 1)
        if count > (most := min(MAX_CHOICES, self.settings.slots + self.settings.queue)):
            raise ApiError(400, f"The request asks for {count} choices, but the limit is {most}.", param="n")
        return count

    async def _read(self, scope: Scope, receive: Receive) -> bytes:
        limit, seconds = self.settings.max_body_bytes, self.settings.client_seconds

        def check(size: int) -> None:
            if size > limit:
                raise ApiError(413, f"The request is larger than the limit of {limit} bytes.")

        check(int(Headers(scope=scope).get("content-length", 0)))
        data = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for part in Request(scope, receive).stream():
                    check(len(data) + len(part))
                    data += part
        except TimeoutError:
            message = f"The request did not arrive within {seconds:g} seconds."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        return bytes(data)

    async def _write(self, body: Body, scope: Scope, receive: Receive, send: Send) -> None:
        chat = isinstance(body, ChatBody)
        plan: Callable[[Any], Any] = self.planner.chat if chat else self.planner.completion
        tasks = await asyncio.get_running_loop().run_in_executor(self._threads, plan, body)
        news = asyncio.Event()
        jobs = [Job(task, news) for task in tasks]
        writer = (ChatWriter if chat else CompletionWriter)(body, jobs, self.name, self.tokenizer)
        self.driver.submit(jobs)
        try:
            if body.stream:
                with suppress(TimeoutError):  # the client has stopped reading
                    await self._stream(writer, news, send)
                return
            while any(job.reply is None for job in jobs):
                await news.wait()
                news.clear()
                for error in filter(None, (job.error for job in jobs)):
                    raise error
            await Response(_to_json(writer.whole()), media_type="application/json")(scope, receive, send)
        finally:
            for job in jobs:
                job.cancel()

    async def _stream(self, writer: Writer, news: asyncio.Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        more = True
        while more:
            await news.wait()
            news.clear()
            events = []
            try:
                for chunk in writer.chunks():
                    events.append(_to_json(chunk))
                more = bool(writer.open)
            except ApiError as error:
                events.append(_to_json(error.body()))
                more = False
            if not more:
                events.append("[DONE]")
            if events:
                data = "".join(f"data: {event}\n\n" for event in events).encode()
                async with asyncio.timeout(self.settings.client_seconds):
                    await send({"type": "http.response.body", "body": data, "more_body": more})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
