"""The door: who may call, and what is counted and logged about it."""

import time
from contextlib import suppress
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritwise.server.errors import ApiError, api_error, log
from tritwise.server.metrics import Metrics
from tritwise.server.settings import API_KEY_VARIABLE, Settings, is_loopback

CLIENT_LEFT = 499  # nginx's status for a request that got no answer


class Guard:
    """ASGI middleware. It also turns whatever is raised into a reply in OpenAI's form."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics
        self.key = settings.api_key
        self.hosts = {"localhost", *(name.lower() for name in settings.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        status, started = CLIENT_LEFT, time.perf_counter()

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope)
            await self.app(scope, receive, noting_status)
        except Exception as error:
            refusal = api_error(error)
            if status == CLIENT_LEFT:
                await refusal.response()(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")  # the client's own path could hold anything
            self.metrics.requests.labels(route, status).inc()
            if route not in ("/health", "/metrics"):
                log.info("%s %d %.3f s", route, status, time.perf_counter() - started)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            raise ApiError(
                403, f"This server does not answer to {host!r:.80}. Start it with --allow-host for that name."
            )
        if origin is not None and origin.lower().partition("://")[2] != host.lower():
            raise ApiError(403, "Calls from web pages of another origin are not allowed.")
        if self.key is None:
            if (client := scope.get("client")) and not is_loopback(client[0]):
                raise ApiError(
                    403, f"Other machines are served only if {API_KEY_VARIABLE} is set on this one."
                )
        elif scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.encode(), self.key.encode()):
                raise ApiError(
                    401,
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _is_ours(self, host: str) -> bool:
        """A web page can point its own name at this machine, but it cannot do that with an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in self.hosts or is_loopback(name):
                return True
            ip_address(name)
            return self.key is not None
        return False
