"""Waits for a Ray cluster's address to answer. `ray.init` has no timeout, and would keep trying for a long time."""

import os
import socket
import time
from urllib.parse import urlsplit

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log

ATTEMPT_SECONDS = 10.0
# Ray's servers speak gRPC. A client opens with this greeting and an empty SETTINGS frame, which has the type 4.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def _greet(host: str, port: int, seconds: float) -> None:
    with socket.create_connection((host, port), seconds) as connection:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):  # such a server says nothing in plain text
            return
        connection.sendall(_HTTP2_GREETING)
        with connection.makefile("rb") as answer:
            if answer.read(4)[3:] != b"\4":
                raise OSError("what listens there is not the port of a Ray head, which is usually 6379")


def wait_for_address(address: str, seconds: float) -> None:
    """Returns when HOST:PORT or ray://HOST:PORT answers. Any other form, such as `auto`, is left to Ray."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError as error:
        raise EvoSeedError(f"{address} is not the address of a Ray cluster ({error}); write HOST:PORT") from error
    if not (host and port and parts.scheme in ("", "ray")):
        return
    deadline, announced = time.monotonic() + seconds, False
    while True:
        try:
            return _greet(host, port, min(ATTEMPT_SECONDS, max(0.1, deadline - time.monotonic())))
        except OSError as error:
            cause = error.strerror or str(error)
        if (left := deadline - time.monotonic()) <= 0:
            raise EvoSeedError(
                f"the Ray cluster at {address} did not answer in {seconds:g} s ({cause}); "
                "check runtime.address and RAY_ADDRESS, or raise runtime.wait"
            )
        if not announced:
            log.info(f"Waiting up to {seconds:g} s for the Ray cluster at {address} ({cause})")
        announced = True
        time.sleep(min(1, left))
