"""Every call of a classifier's model passes through here. It is counted and timed, and tried again if it fails."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.log import log

from .service_errors import may_pass, never_arrived, retry_after

BACKOFF_SECONDS: tuple[float, ...] = (0.5, 1, 2, 4, 8, 16, 30)  # the wait before each further try
PATIENCE_SECONDS = 120.0  # a call that has failed twice, and for this long, is not tried again
SLOW_FAILURE_SECONDS, REST_FACTOR = 1.0, 10  # a service that is down and slow to fail rests for so many times as long
LEAST_WAIT_SECONDS, MOST_CPU_SHARE = 0.002, 0.15  # a call that is longer, and computes less, was mostly a wait


class ServiceDown(EvoSeedError):
    """A classifier kept failing in a way that might have passed."""


class QueryCount:
    """A number of images that one thread can add to while another reads it."""

    def __init__(self) -> None:
        self.total = self._taken = 0

    def take(self) -> int:
        """Returns how many were added since the last `take`."""
        before, self._taken = self._taken, self.total
        return self._taken - before


class Queries:
    """Calls a model, never from two threads at once. `count` has every image that the model was given.

    When a call has used up its tries, the service counts as down. Until it answers again, a call gets only one try.
    """

    def __init__(self, model: Callable[[Tensor], Any], name: str) -> None:
        self.count = QueryCount()
        self.latency = math.inf  # the seconds of the quickest call
        self.progress = threading.Event()  # is set whenever a try ends, and during the waits between tries
        self._model, self._name, self._lock = model, name, threading.RLock()
        self._calls = self._waiting_calls = 0
        self._down: Exception | None = None
        self._rest_until = -math.inf
        self._refusal_expected = self._has_warned = False

    @property
    def mostly_wait(self) -> bool:
        """Whether most calls so far have spent their time waiting, and not computing."""
        return 2 * self._waiting_calls > self._calls

    @contextmanager
    def expecting_refusal(self) -> Iterator[None]:
        """For odd inputs, to which a sound service may answer with HTTP 500. They get few tries and no warning."""
        self._refusal_expected = True
        try:
            yield
        finally:
            self._refusal_expected = False

    def __call__(self, inputs: Tensor) -> Any:
        with self._lock:
            began = time.monotonic()
            if self._down and began < self._rest_until:
                raise self._failure(self._down) from self._down
            waits = [] if self._down else list(BACKOFF_SECONDS[: 2 if self._refusal_expected else None])
            tries = 0
            while True:
                tried_at, tries = time.monotonic(), tries + 1
                try:
                    return self._try(inputs)
                except Exception as error:
                    if not may_pass(error):
                        raise
                    now = time.monotonic()
                    if not waits or (tries > 1 and now - began > PATIENCE_SECONDS):
                        self._give_up(error, now - tried_at)
                        raise self._failure(error) from error
                    self._warn(error, len(waits))
                    asked = min(retry_after(error), PATIENCE_SECONDS / 2)
                # The random part keeps many workers from coming back at the same moment.
                until = now + max(asked, waits.pop(0) * random.SystemRandom().uniform(1, 1.25))
                while time.monotonic() < until:
                    self._pause(until)

    def _try(self, inputs: Tensor) -> Any:
        began, computed, arrived = time.perf_counter(), time.thread_time(), True
        try:
            output = self._model(inputs.clone())  # the model may write on its input before it fails
        except Exception as error:
            arrived = not never_arrived(error)
            raise
        finally:
            self.count.total += len(inputs) * arrived
            self.progress.set()
        seconds, computed = time.perf_counter() - began, time.thread_time() - computed
        self._calls += 1
        self._waiting_calls += seconds > LEAST_WAIT_SECONDS and computed < MOST_CPU_SHARE * seconds
        self.latency, self._down = min(self.latency, seconds), None
        return output

    def _pause(self, until: float) -> None:
        """Sleeps only briefly. A worker's monitor takes each new call as progress, so a long wait is not a hang."""
        time.sleep(min(0.5, max(0, until - time.monotonic())))
        self.progress.set()

    def _give_up(self, error: Exception, seconds: float) -> None:
        if not self._refusal_expected:
            self._down = error
            self._rest_until = time.monotonic() + REST_FACTOR * seconds * (seconds > SLOW_FAILURE_SECONDS)

    def _warn(self, error: Exception, tries: int) -> None:
        if not (self._has_warned or self._refusal_expected):
            self._has_warned = True
            log.warning(f"a call of {self._name} failed, and is tried again up to {tries} times: {one_line(error)}")

    def _failure(self, error: Exception) -> ServiceDown:
        return ServiceDown(f"the classifier keeps failing, also when it is tried again: {one_line(error)}")
