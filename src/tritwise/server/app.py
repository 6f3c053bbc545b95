"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from tritwise.runtime import Model
from tritwise.server.errors import ApiError
from tritwise.server.guard import Guard
from tritwise.server.protocol import ChatBody, CompletionBody
from tritwise.server.service import Service
from tritwise.server.settings import Settings


class Handover(Response):
    """A response that leaves the whole exchange to an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def create_app(model: Model, settings: Settings | None = None) -> FastAPI:
    """An ASGI application that serves `model` with OpenAI's interface."""
    service = Service(model, settings := settings or Settings())
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "tritwise",
        "max_model_len": model.config.context,
    }

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={404: _no_route, 405: _no_route},
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(Guard, settings=settings, metrics=service.metrics)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Handover(partial(service.answer, ChatBody))

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Handover(partial(service.answer, CompletionBody))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        service.check_name(name)
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        if not service.driver.alive:
            raise ApiError(503, "The engine has stopped.")
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _no_route(request: Request, error: Any) -> Response:
    message = f"There is no route {request.method} {request.scope['path']!r:.80}."
    return ApiError(error.status_code, message, headers=error.headers).response()
