"""Stores outcomes in the background, so that a slow disk or S3 never keeps a worker waiting."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.outcomes import Outcome, Result
from evoseed_ray.core.specs import Attack

from .manifest import Manifest
from .run_folder import RunFolder
from .schemas import TABLE_OF, row

FLUSH_SECONDS = 1.0  # the finished work that a kill can lose
MAX_UNWRITTEN = 32 << 20  # bytes; past this the driver waits, so that its memory stays bounded
RETRY_AFTER = (1, 4)  # seconds


def _bytes(outcome: Outcome) -> int:
    return 1000 + (2 * (outcome.seed.nbytes + outcome.pixels.nbytes) if isinstance(outcome, Result) else 0)


class Writer:
    """Collects outcomes, and merges them into their blocks once a second. Leaving it writes the rest."""

    def __init__(self, store: RunFolder, manifest: Manifest) -> None:
        self.store, self.manifest = store, manifest
        self._rows: dict[tuple[str, str], list[tuple[Attack, Outcome]]] = defaultdict(list)
        self._unwritten, self._closed = 0, False
        self._changed = threading.Condition()
        self._threads = ThreadPoolExecutor(9, "writer")
        self._loop = self._threads.submit(self._keep_flushing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        try:
            self._loop.result()
        finally:
            self._threads.shutdown()

    def add(self, outcomes: list[tuple[Attack, Outcome]]) -> None:
        """Raises the error of an earlier write, if there was one."""
        with self._changed:
            for attack, outcome in outcomes:
                self._rows[TABLE_OF[type(outcome)], self.manifest.block_name(attack.cell.id, attack.index)].append(
                    (attack, outcome)
                )
            self._unwritten += sum(_bytes(outcome) for _, outcome in outcomes)
            while self._unwritten >= MAX_UNWRITTEN and not self._loop.done():
                self._changed.notify_all()
                self._changed.wait(0.1)
        if self._loop.done():
            self._loop.result()

    def in_background(self, task: Callable[[], object]) -> None:
        self._threads.submit(task)

    def _keep_flushing(self) -> None:
        last = False
        while not last:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._unwritten >= MAX_UNWRITTEN, FLUSH_SECONDS)
                rows, self._rows, self._unwritten, last = self._rows, defaultdict(list), 0, self._closed
                self._changed.notify_all()
            list(self._threads.map(self._write, rows.keys(), rows.values()))

    def _write(self, place: tuple[str, str], outcomes: list[tuple[Attack, Outcome]]) -> None:
        rows = [row(*pair) for pair in outcomes]
        for seconds in RETRY_AFTER:
            try:
                return self.store.add(*place, rows)
            except EvoSeedError:
                time.sleep(seconds)
        return self.store.add(*place, rows)
