"""Errors in OpenAI's form."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from tritwise.errors import DeviceError, TritwiseError
from tritwise.runtime.model import ContextError

log = logging.getLogger("tritwise.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(TritwiseError):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def api_error(error: Exception) -> ApiError:
    """How to tell the client. What tritwise raises on purpose is a fault of the request."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, DeviceError):
        return ApiError(503, str(error))
    if isinstance(error, ContextError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, TritwiseError):
        return ApiError(400, str(error))
    log_failure(error)
    return ApiError(500, "The server failed. Its log says where.")


def log_failure(error: Exception) -> None:
    """The error's message is left out, since it may quote a prompt."""
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
