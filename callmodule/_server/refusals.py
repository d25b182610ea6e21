"""The errors that a client gets. Each has an HTTP status, which also stands for it in the log and the metrics."""

import asyncio

from callmodule.errors import ArgumentError, CallModuleError, NotCompiledError

CLIENT_GONE = 499


class Refusal(CallModuleError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: BaseException) -> int:
    """Whatever is not known to be the request's fault is ours."""
    if isinstance(error, asyncio.CancelledError):
        return CLIENT_GONE
    if isinstance(error, NotCompiledError):
        return 503
    return error.status if isinstance(error, Refusal) else 400 if isinstance(error, ArgumentError) else 500


def message_of(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError):
        return "the client has gone"
    if isinstance(error, MemoryError):
        return "the server ran out of memory"
    return str(error) if isinstance(error, CallModuleError) else "internal error; the server's log has the cause"
