"""Runs the application on uvicorn."""

import socket
import sys
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from tritwise.errors import ArgumentError
from tritwise.server.settings import API_KEY_VARIABLE, Settings, is_loopback

MAX_HEADER_BYTES = 64 << 10
SPARE_FILES = 1024  # for idle connections, the model's files and the libraries


def bind(host: str, port: int, settings: Settings) -> socket.socket:
    """Take the port, but accept nothing yet. Port 0 takes any that is free."""
    if not 0 <= port <= 65535:
        raise ArgumentError(f"The port is {port}, but must be from 0 to 65535.")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"Cannot listen on {host!r}: {error}.") from None
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    if settings.api_key is None and not is_loopback(str(address[0])):
        raise ArgumentError(
            f"Other machines can reach {host}, so listening there needs an API key. Set {API_KEY_VARIABLE}."
        )
    listener = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only if it sees the protocol
    if sys.platform != "win32":  # where this would let two servers share a port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise ArgumentError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another.") from None
    return listener


def allow_connections(settings: Settings) -> None:
    """macOS starts a process with room for 256 open files, which a full queue would overrun."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = settings.slots + settings.queue + SPARE_FILES
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard > 0 else wanted, hard))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: ASGIApp, drain_seconds: int) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C it stops listening, and gives the requests under way that long to end."""
    config = uvicorn.Config(
        app,
        http="h11",  # httptools would take headers of any size, before a key has been checked
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        ws="none",
        log_level="warning",
        access_log=False,  # it would hold query strings
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=drain_seconds,
    )
    return uvicorn.Server(config)
