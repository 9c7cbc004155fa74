"""What runs in a Ray actor around the worker: its start, its heartbeats, and its line to the driver's files."""

import os
import secrets
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import Fingerprints
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.models import downloads
from evoseed_ray.models.backends.malloc import keep_freed_memory

from .file_transfer import FileReceiver
from .messages import Fatal, FetchFailed, Heartbeat, Item, Reply, Setup
from .monitor import Monitor
from .notices import NoticeCollector, NoticeLog
from .ray_mailbox import Report


@dataclass(frozen=True)
class ActorSettings:
    """What every actor of a pool is told when it is created."""

    setup: Setup
    on_gpu: bool
    threads: int
    home: Path | None  # a local Ray runs with a temporary home folder, but the caches are in the user's
    shares_files: bool  # the actor is known to see the driver's disk
    log_level: int
    heartbeat_seconds: float


class Actor:
    """Holds one worker. The work runs in the main thread, as CUDA graphs require, and another thread observes it."""

    def __init__(self, name: str, settings: ActorSettings, mailbox: Any) -> None:
        self._name, self._settings, self._mailbox = name, settings, mailbox
        self._inbox = Path(tempfile.gettempdir(), f"evoseed-{secrets.token_hex(8)}")  # made only if a file is sent
        self._notices, self._collector = NoticeLog(), NoticeCollector()
        log.addHandler(self._collector)
        log.setLevel(settings.log_level)
        self._monitor, self._working = Monitor(), threading.Event()
        mailbox.report.remote(Report(name, Heartbeat(progress=True, activity=True)))
        threading.Thread(target=self._send_heartbeats, name="heartbeats", daemon=True).start()

    def _send_heartbeats(self) -> None:
        sent = 0
        while self._working.wait():
            time.sleep(self._settings.heartbeat_seconds)
            notices = tuple(self._collector.notices[sent:])
            sent += len(notices)
            self._mailbox.report.remote(Report(self._name, replace(self._monitor.heartbeat(), notices=notices)))

    def _observed(self, work: Callable[[], Reply]) -> Reply:
        """The reply repeats the call's notices, because the pool may close before the last heartbeat arrives."""
        earlier = len(self._collector.notices)
        self._working.set()
        try:
            with self._notices.capturing():
                reply = work()
        finally:
            self._working.clear()
        return replace(reply, notices=tuple(self._collector.notices[earlier:]))

    def _ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        answer = self._mailbox.ask.remote(lambda server: method(server, *args, **kwargs))
        while not ray.wait([answer], timeout=self._settings.heartbeat_seconds / 2)[0]:
            self._monitor.mark_progress()  # the driver's download has a timeout of its own
        self._monitor.mark_progress()
        try:
            value = ray.get(answer)
        except RayError as error:
            raise downloads.DownloadFailed(f"a worker could not reach the driver: {one_line(error)}") from error
        if isinstance(value, EvoSeedError):
            raise value
        return value

    def setup(self) -> Reply:
        return self._observed(self._start_worker)

    def _start_worker(self) -> Reply:
        settings = self._settings
        if settings.home:
            os.environ["HOME"] = str(settings.home)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
        os.environ.setdefault("TRITON_CACHE_DIR", str(cache_folder() / "triton"))
        import torch

        from evoseed_ray.models.backends.gpu_check import require_usable_gpu

        from .worker import Worker

        torch.set_num_threads(settings.threads)
        keep_freed_memory()
        downloads.relay = receiver = FileReceiver(self._ask, self._inbox)
        try:
            if settings.on_gpu:
                require_usable_gpu()
            copies = None if settings.shares_files else receiver.receive()
        except EvoSeedError as error:
            return (FetchFailed if isinstance(error, downloads.DownloadFailed) else Fatal)(Error.of(error))
        self._worker = Worker(settings.setup, "cuda" if settings.on_gpu else "cpu", copies)
        return self._worker.get_ready_message()

    def advance(self, items: list[Item], known: Fingerprints | None) -> Reply:
        return self._observed(lambda: self._worker.advance(items, known))

    def cleanup(self) -> None:
        shutil.rmtree(self._inbox, ignore_errors=True)
