"""Opens a pool of workers: Ray actors, or with `runtime.workers: 0` this process."""

import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.fingerprint import Fingerprints
from evoseed_ray.core.log import log
from evoseed_ray.core.references import Reference

from .messages import Heartbeat, Item, Reply, Setup
from .notices import NoticeLog
from .pool import Backend, Pool


def _done(reply: Reply) -> Future[Reply]:
    future: Future[Reply] = Future()
    future.set_result(reply)
    return future


class InProcess:
    """A backend whose only worker is this process. A call returns when its work is done."""

    elastic, needs = False, "this process"

    def __init__(self, runtime: Runtime, setup: Setup) -> None:
        from evoseed_ray.models.backends.gpu_check import has_gpu, require_usable_gpu

        from .worker import Worker

        if runtime.timeout:
            log.warning("runtime.timeout has no effect with runtime.workers=0, since this process cannot be replaced")
        self.on_gpu = runtime.device == "cuda" or (runtime.device == "auto" and has_gpu())
        if self.on_gpu:
            require_usable_gpu()
        self.worker, self._notices = Worker(setup, "cuda" if self.on_gpu else "cpu"), NoticeLog()

    def capacity(self) -> int:
        return 1

    def start(self) -> InProcess:
        return self

    def setup(self) -> Future[Reply]:
        return _done(self.worker.get_ready_message())

    def advance(self, items: list[Item], known: Fingerprints | None) -> Future[Reply]:
        with self._notices.capturing():
            return _done(self.worker.advance(items, known))

    def take_heartbeats(self) -> list[Heartbeat]:
        return []

    def record(self, outcomes: Iterable[str], images: int, workers: int) -> None:
        """Only Ray exports metrics."""

    def stop(self) -> None:
        """The worker is freed together with this object."""


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """Makes SIGTERM act like Ctrl-C. `ray.init` installs a handler of its own, so this must come after it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


@contextmanager
def open_pool(runtime: Runtime, refs: Iterable[Reference]) -> Iterator[Pool]:
    """Opens a pool. The files of `refs` are sent to every worker that does not have the same ones."""
    setup = Setup(runtime.batch, runtime.compile, runtime.in_flight)
    opening: AbstractContextManager[Backend]
    if runtime.workers == 0:
        opening = nullcontext(InProcess(runtime, setup))
    else:
        from .ray_backend import cluster

        opening = cluster(runtime, setup, refs)
    with (
        opening as backend,
        _sigterm_interrupts(),
        closing(Pool(backend, runtime)) as pool,
    ):
        yield pool
