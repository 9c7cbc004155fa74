"""A process-wide setting that several threads need at the same time."""

import threading
from collections.abc import Callable


class SharedSetting:
    """A context manager. The first thread to enter calls `apply`, and the last to leave calls what that returned."""

    def __init__(self, apply: Callable[[], Callable[[], None]]) -> None:
        self._apply, self._lock = apply, threading.Lock()
        self._restores: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._restores.append((lambda: None) if self._restores else self._apply())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._restores.pop()()
