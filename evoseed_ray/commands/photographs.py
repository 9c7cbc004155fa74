"""A job with `starts`: has the workers check the models on the photographs, and turn each photograph into a seed."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from evoseed_ray.config.schema import Job
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.images import Pixels
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.photograph_classes import folder_labels
from evoseed_ray.core.photograph_folders import PhotographFolder
from evoseed_ray.core.photographs import PhotographSeed, PhotographStart
from evoseed_ray.core.specs import Attack, Cell
from evoseed_ray.core.terminal import Ticker
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool
from evoseed_ray.scoring.tasks import windows
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.photograph_seeds import SeedTable
from evoseed_ray.storage.run_folder import RunFolder

from .check_models import Checked, check_models

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

CHECKED_IMAGES = 64


def _require_reversible(cell: Cell, worker: Worker) -> None:
    worker.generator(cell.generator, cell.search.precision)[0].require_reversible()


def _check_accuracy(cell: Cell, pixels: Pixels, labels: list[int], worker: Worker) -> tuple[int, int]:
    from evoseed_ray.engine.photographs import check_accuracy  # here, so that the driver never imports torch

    return check_accuracy(worker.pair(cell), pixels, labels)


def _find_seeds(cell: Cell, pixels: Pixels, labels: list[int], worker: Worker) -> list[PhotographSeed]:
    from evoseed_ray.engine.photographs import find_seeds

    return find_seeds(worker.pair(cell), cell.search, pixels, labels)


def _names(cell: Cell) -> tuple[str, str]:
    return cell.generator.name, cell.classifier.name


@dataclass
class Photographs:
    """The photographs of a job. `check` must be called first, because the models decide which classes are attacked."""

    folder: PhotographFolder
    classes: list[str] = field(default_factory=list)  # the subfolders that are attacked
    _order: list[int] = field(default_factory=list)
    _labels: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)  # for each pair
    _facts: dict[tuple[str, str], PairFacts] = field(default_factory=dict)

    @classmethod
    def open(cls, job: Job, stored: Manifest | None = None) -> Photographs:
        """Refuses a folder that differs from the run's. If it is gone, the run goes on with the seeds that it has."""
        assert job.starts and job.starts.path
        if not (stored and stored.photographs):
            return cls(PhotographFolder.read(job.starts.existing_path()))
        if not job.starts.path.exists():
            log.warning(f"starts: there is no folder {job.starts.path}, so the run uses its own copy of the seeds")
            return cls(PhotographFolder(stored.photographs), stored.photograph_classes)
        folder = PhotographFolder.read(job.starts.path)
        if differences := folder.differences(stored.photographs):
            raise EvoSeedError(
                f"the photographs are not those that this run began with ({differences}); "
                "restore them or use a new folder"
            )
        return cls(folder, stored.photograph_classes)

    def check(
        self, pool: Pool, job: Job, passed: Container[tuple[str, str]] = (), upcoming: int = 0
    ) -> tuple[Job, Checked]:
        """Does the work of `check_models`. The job that it returns has at most one attack per photograph."""
        on_photographs = job.check_accuracy and self.folder.images is not None
        others = job.model_copy(update={"check_accuracy": False}) if on_photographs else job
        checked = check_models(pool, others, passed, upcoming)
        for cell in {cell.generator: cell for cell in job.cells}.values():
            pool.ask(Task("reversible", cell.pair, partial(_require_reversible, cell)))
        for facts in checked.pairs:
            self._match(facts, job)
        self._order = self.folder.order(set(self.classes))
        if len(self._order) < job.attacks:
            log.info(f"There are {len(self._order):,} photographs to attack, so each cell has that many attacks")
            job = job.model_copy(update={"attacks": len(self._order)})
        cells = {" with ".join(_names(one)): one for one in job.cells if on_photographs and _names(one) not in passed}
        sample = range(min(CHECKED_IMAGES, len(self._order)))
        tasks = [
            Task(key, cell.pair, partial(_check_accuracy, cell, *self._batch(cell, sample)))
            for key, cell in cells.items()
        ]
        for task, outcome in pool.results(tasks, upcoming):
            if isinstance(outcome, Error):
                raise outcome.exception(f"{task.id}: ")
            names = _names(cells[task.id])
            facts = replace(self._facts[names], check_accuracy=True, accuracy=outcome, accuracy_against="reference")
            self._facts[names] = facts
        return job, replace(checked, pairs=list(self._facts.values()))

    def _match(self, facts: PairFacts, job: Job) -> None:
        names = facts.generator, facts.classifier
        try:
            labels = folder_labels(
                self.folder.class_names, facts.class_names, facts.generator_classes, facts.attacked, job.search
            )
            self.classes = self.classes or sorted(labels)
            if differing := sorted(set(self.classes) ^ set(labels)):
                raise EvoSeedError(
                    f"only some pairs of the run attack the photographs' class {differing[0]!r}, but all need the "
                    "same photographs; name the shared classes under classes"
                )
        except EvoSeedError as error:
            raise EvoSeedError(f"{' with '.join(names)}: {error}") from error
        self._facts[names], self._labels[names] = facts, labels

    def _label(self, cell: Cell, index: int) -> int:
        return self._labels[_names(cell)][self.folder.classes[self._order[index]]]

    def _batch(self, cell: Cell, indices: Sequence[int]) -> tuple[Pixels, list[int]]:
        pixels = self.folder.pixels([self._order[index] for index in indices], self._facts[_names(cell)].image_shape)
        return pixels, [self._label(cell, index) for index in indices]

    def _start(self, cell: Cell, index: int, found: PhotographSeed) -> PhotographStart:
        return PhotographStart(self.folder.names[self._order[index]], self._label(cell, index), found)

    def _new_seeds(self, pool: Pool, cell: Cell, indices: Sequence[int]) -> Iterator[dict[int, PhotographSeed]]:
        """Yields the seeds of each task as it ends."""
        most = pool.limits.photographs_per_task
        size = max(1, min(most, -(-len(indices) // max(1, pool.backend.capacity()))))
        parts = {f"photograph {indices[at]}": indices[at : at + size] for at in range(0, len(indices), size)}

        def tasks() -> Iterator[tuple[Task, int]]:
            for key, part in parts.items():
                pixels, labels = self._batch(cell, part)
                yield Task(key, cell.pair, partial(_find_seeds, cell, pixels, labels)), pixels.nbytes

        for window in windows(tasks()):
            for task, outcome in pool.results(window):
                if isinstance(outcome, Error):
                    raise outcome.exception(f"{cell.generator.name} failed on a photograph: ")
                yield dict(zip(parts[task.id], outcome, strict=True))

    def trial_starts(self, pool: Pool, cell: Cell, count: int) -> list[PhotographStart]:
        """Returns the first starts of a cell, and stores nothing."""
        seeds = {index: found for part in self._new_seeds(pool, cell, range(count)) for index, found in part.items()}
        return [self._start(cell, index, seeds[index]) for index in range(count)]

    def with_starts(self, pool: Pool, store: RunFolder, manifest: Manifest, attacks: Sequence[Attack]) -> list[Attack]:
        """Gives each attack its photograph. The seeds that the run lacks are found and stored first."""
        seeds = {}
        for name, cell in {attack.cell.generator.name: attack.cell for attack in reversed(attacks)}.items():
            table = SeedTable(store, manifest, name)
            indices = {attack.index for attack in attacks if attack.cell.generator.name == name}
            seeds[name] = table.read(indices)
            if missing := sorted(indices - seeds[name].keys()):
                log.info(f"{name}: turning {len(missing):,} photographs into seeds")
                with Ticker(len(missing)) as ticker:
                    for part in self._new_seeds(pool, cell, missing):
                        seeds[name] |= table.add(part)
                        done = len(missing) - len(indices) + len(seeds[name])
                        ticker.show(done, f"Seeds: {done:,}/{len(missing):,}")
        return [
            replace(one, photograph=self._start(one.cell, one.index, seeds[one.cell.generator.name][one.index]))
            for one in attacks
        ]
