"""Sends stored attacks to the workers as Arrow tables, a window at a time, so that memory stays bounded."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from evoseed_ray.config.fields import as_list
from evoseed_ray.config.loader import validate
from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.references import Reference
from evoseed_ray.execution.backends import open_pool
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool, require
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import ATTACKS

TASK_BYTES = 16 << 20  # of a task's images and seeds, once they are decoded
WINDOW_BYTES, WINDOW_TASKS = 96 << 20, 256


@dataclass(frozen=True, slots=True)
class Place:
    """Says where an attack is stored."""

    attack_id: str
    cell: str
    index: int
    file: str


def runtime_of(manifest: Manifest, workers: int | None) -> Runtime:
    """Takes over the job's runtime settings, as far as they make sense on another machine and on another day.

    A job that kept off the GPU is also scored on the CPU. A job that needed a GPU can be scored without one. The
    address of a cluster is never taken from a run folder, which may be a stranger's.
    """
    kept = {key: manifest.runtime.get(key) for key in ("batch", "cpus_per_worker", "wait", "timeout")}
    kept["files"] = [path for path in as_list(manifest.runtime.get("files", [])) if Path(str(path)).exists()]
    device = "cpu" if manifest.runtime.get("device") == "cpu" else "auto"
    return validate(Runtime, kept | {"device": device, "workers": workers})


def pool_for_run(manifest: Manifest, workers: int | None, refs: Iterable[Reference]) -> AbstractContextManager[Pool]:
    return open_pool(runtime_of(manifest, workers), refs)


def stored_places(store: RunFolder) -> list[Place]:
    """They come from the rows and not from the names of the files, so it does not matter how the rows are sharded."""
    rows = store.read_table(ATTACKS, ["attack_id", "cell", "index"]).sort_by("attack_id")
    return [Place(*row) for row in zip(*rows.to_pydict().values(), strict=True)]


def rows_per_task(*shapes: Sequence[int]) -> int:
    """Takes the shapes of the arrays that a task decodes for each attack, once for its start and once for its end."""
    return max(1, TASK_BYTES // (2 * 4 * sum(map(math.prod, shapes))))


def split(places: Sequence[Place], size: int) -> list[Sequence[Place]]:
    return [places[first : first + size] for first in range(0, len(places), size)]


class RowReader:
    """Reads some columns of chosen attacks. It keeps the last file, because a large one serves several tasks."""

    def __init__(self, store: RunFolder, columns: Sequence[str]) -> None:
        self.store, self.columns = store, ["attack_id", *columns]
        self._file, self._rows = "", pa.table({})

    def read(self, places: Sequence[Place]) -> pa.Table:
        parts = []
        for file, group in groupby(places, lambda place: place.file):
            if file != self._file:
                self._file, self._rows = file, self.store.read_block(ATTACKS, file, self.columns)
            position = {attack_id: at for at, attack_id in enumerate(self._rows["attack_id"].to_pylist())}
            try:
                # `take` copies. A slice would travel to the worker with the bytes of the whole file.
                parts.append(self._rows.take([position[place.attack_id] for place in group]))
            except KeyError:
                raise EvoSeedError(f"{self.store}/{ATTACKS}/{file} changed while it was read; try again") from None
        return pa.concat_tables(parts)


def windows(tasks: Iterable[tuple[Task, int]]) -> Iterator[list[Task]]:
    """Takes each task with its size in bytes. A window is emptied when the next one is asked for."""
    window: list[Task] = []
    size = 0
    for task, task_bytes in tasks:
        window.append(task)
        size += task_bytes
        if size >= WINDOW_BYTES or len(window) >= WINDOW_TASKS:
            yield window
            window.clear()
            size = 0
    if window:
        yield window


def results(pool: Pool, tasks: Iterable[Task]) -> Iterator[tuple[str, Any]]:
    """Yields each task's id and result. The first failure is raised at the end, so that no worker keeps a task."""
    failure = None
    for task, outcome in pool.results(tasks):
        if isinstance(outcome, Error):
            failure = failure or outcome
        else:
            yield task.id, outcome
    require(failure)
