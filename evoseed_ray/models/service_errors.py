"""Tells the failures of a service that may pass from those that will not. It imports no HTTP library."""

import socket
from collections.abc import Iterator
from http.client import BadStatusLine, IncompleteRead
from typing import Any

# The classes of requests, urllib3 and httpx that do not derive from Python's own errors for the same thing.
_PASSING_NAMES = {
    "ConnectionError",
    "Timeout",
    "TimeoutError",
    "TimeoutException",
    "NetworkError",
    "ChunkedEncodingError",
    "RemoteProtocolError",
}
_PASSING = (ConnectionError, TimeoutError, socket.gaierror, BadStatusLine, IncompleteRead)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields the error and its causes, because libraries and the user's code wrap what they catch."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _response(error: BaseException) -> Any:
    """urllib's error is itself the response. Those of requests and httpx hold one."""
    return error if getattr(error, "response", None) is None else error.response  # type: ignore[attr-defined]


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status with which the service answered, if it did."""
    for response in map(_response, _chain(error)):
        for status in (getattr(response, "status_code", None), getattr(response, "status", None)):
            if isinstance(status, int) and 100 <= status < 600:
                return status
    return None


def may_pass(error: BaseException) -> bool:
    """Whether the same call may work later: after a lost connection, a timeout, or HTTP 408, 429 or 5xx."""
    if status := status_of(error):
        return status >= 500 or status in (408, 429)
    return any(
        isinstance(cause, _PASSING) or any(kind.__name__ in _PASSING_NAMES for kind in type(cause).__mro__)
        for cause in _chain(error)
    )


def never_arrived(error: BaseException) -> bool:
    """Whether no connection was made, so that the service has certainly not received the images."""
    return any(isinstance(cause, ConnectionRefusedError | socket.gaierror) for cause in _chain(error))


def retry_after(error: BaseException) -> float:
    """Returns the seconds that the service's `Retry-After` header asks for, or 0."""
    for response in map(_response, _chain(error)):
        text = str((getattr(response, "headers", None) or {}).get("Retry-After", "")).strip()
        if text.isdecimal():
            return float(text)
    return 0.0
