"""Observes a worker's working thread from another thread, to tell slow work from a hang. Models need not cooperate."""

import re
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

from evoseed_ray.core.redaction import is_library, library_folders

from .messages import Heartbeat

OWN_SHARE, CHILD_SHARE = 0.2, 0.03  # of a core; Ray's background threads, and an idle compiler, use less
_LOGS = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl?|ndjson|wandb|db|sqlite3?)$|tfevents|/logs?(/|$)")


@cache
def _is_ours(filename: str) -> bool:
    return Path(filename).is_relative_to(library_folders()[-1])


@cache
def _is_users(filename: str) -> bool:
    return filename.endswith(".py") and not is_library(filename)


def _stack(thread: int) -> list[FrameType]:
    """Returns the thread's frames, from the outermost frame of this package to the innermost frame of all."""
    frames, frame = [], sys._current_frames().get(thread)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    frames.reverse()
    return frames[next((at for at, frame in enumerate(frames) if _is_ours(frame.f_code.co_filename)), 0) :]


def _made_new_call(frames: list[FrameType]) -> bool:
    """Whether this package has made a new call since the last look, which means that an earlier call has returned.

    What the user's code calls does not count, because an endless loop makes new calls too.
    """
    files = [frame.f_code.co_filename for frame in frames]
    last_ours = max((at for at, file in enumerate(files) if _is_ours(file)), default=0)
    last = next((at for at, file in enumerate(files) if _is_users(file)), last_ours + 1)
    new = any(frame.f_trace_lines for frame in frames[: last + 1])
    # Keeping a frame would keep its tensors, and its id is reused. So it is marked, by a flag that only debuggers read.
    for frame in frames[: last + 1]:
        frame.f_trace_lines = False
    return new


class _Times(NamedTuple):
    """The seconds of CPU time that had been used when the clock showed `clock`."""

    clock: float
    python: float = 0.0
    own: float = 0.0
    children: float = 0.0


class Monitor:
    """Makes the heartbeats of the thread that created it."""

    def __init__(self) -> None:
        self._thread, self._process = threading.get_ident(), psutil.Process()
        self._marked, self._modules = False, len(sys.modules)
        self._times = _Times(time.monotonic())
        self._sizes: dict[str, int] = {}

    def mark_progress(self) -> None:
        """For a wait that has a time limit of its own."""
        self._marked = True

    def heartbeat(self) -> Heartbeat:
        frames = _stack(self._thread)
        # Loading a library imports modules, and so does the compiler, for each kernel that it has built.
        progress = _made_new_call(frames) or self._marked or len(sys.modules) > self._modules
        self._marked, self._modules = False, max(self._modules, len(sys.modules))
        shown = [frame for frame in frames if _is_users(frame.f_code.co_filename)] or frames
        place = f"{Path(shown[-1].f_code.co_filename).name}, line {shown[-1].f_lineno}" if shown else ""
        if progress:  # the usual case, which needs no look at the operating system's tables
            return Heartbeat(True, True, place)
        children = self._process.children(recursive=True)
        return Heartbeat(self._file_grew([self._process, *children]), self._computed(children), place)

    def _file_grew(self, processes: list[psutil.Process]) -> bool:
        """Notices a download that the user's code or a library makes by itself. Log files do not count."""
        sizes = {}
        for process in processes:
            with suppress(psutil.Error, OSError):
                for file in process.open_files():
                    if file.fd > 2 and not _LOGS.search(file.path):
                        sizes[file.path] = Path(file.path).stat().st_size
        grew = any(size > self._sizes.get(path, size) for path, size in sizes.items())
        self._sizes = sizes
        return grew

    def _computed(self, children: list[psutil.Process]) -> bool:
        """A Python thread that waits uses no time at all. Native threads and child processes always use a little."""
        python = {thread.native_id for thread in threading.enumerate()} - {threading.get_native_id()}
        python_seconds = sum(t.user_time + t.system_time for t in self._process.threads() if t.id in python)
        own_seconds = time.process_time() - time.thread_time()  # this thread's own time does not count
        child_seconds = sum(self._process.cpu_times()[2:4])  # of the children that have ended
        for child in children:
            with suppress(psutil.Error):
                child_seconds += sum(child.cpu_times()[:4])
        before, self._times = self._times, _Times(time.monotonic(), python_seconds, own_seconds, child_seconds)
        elapsed = self._times.clock - before.clock
        return (
            python_seconds != before.python
            or own_seconds - before.own > OWN_SHARE * elapsed
            or child_seconds - before.children > CHILD_SHARE * elapsed
        )
