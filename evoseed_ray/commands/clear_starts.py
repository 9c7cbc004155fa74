"""A job with `clear_starts`: has the judge choose the starts of each generator, and checks the classifiers on them."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from evoseed_ray.config.schema import Job
from evoseed_ray.core.class_matching import translate
from evoseed_ray.core.clear_starts import ClearStart, Draws
from evoseed_ray.core.drafts import SharedStarts, StartImage
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint, Key, digest
from evoseed_ray.core.images import Pixels
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.specs import Attack, Cell
from evoseed_ray.core.terminal import Ticker
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool
from evoseed_ray.scoring.measures.judge import is_same_model, panel
from evoseed_ray.scoring.settings import job_settings
from evoseed_ray.scoring.tasks import results
from evoseed_ray.storage.clear_draws import load_draws, save_draws
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

from .check_models import Checked
from .shared_starts import MAX_BYTES

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

CHECKED_IMAGES = 32
MAX_DRAWS_PER_ROUND = 896  # for each worker


def _on_worker(method: str, described: Sequence[Any], arguments: Sequence[Any], worker: Worker) -> Any:
    from evoseed_ray.scoring.start_judging import StartJudge  # here, so that the driver never imports torch

    return getattr(StartJudge(*described), method)(*arguments, worker)


def _conditions(cell: Cell, labels: Sequence[int], worker: Worker) -> list[list[int]]:
    return [list(worker.pair(cell).labels.conditions[label]) for label in labels]


def _check_accuracy(cell: Cell, pixels: Pixels, labels: list[int], worker: Worker) -> tuple[int, int]:
    from evoseed_ray.engine.photographs import check_accuracy

    return check_accuracy(worker.pair(cell), pixels, labels, "starts that are clear to the judge")


def _labels(classes: Sequence[str], facts: PairFacts) -> list[int]:
    """Returns the classifier's index of each of the classes, which must be those that it has attacked."""
    found = translate(classes, facts.class_names)
    odd = [name for name, label in zip(classes, found, strict=True) if label not in facts.attacked]
    if odd := odd or [facts.class_names[label] for label in facts.attacked if label not in found]:
        raise EvoSeedError(
            f"{facts.classifier} and the run's other classifiers do not all have the class {odd[0]!r}, but they need "
            "the same starts; name the shared classes under classes, or give class_names or a class_map"
        )
    return [label for label in found if label is not None]


class GeneratorStarts:
    """The clear starts of one generator. `manifest` is the run's as it will be with these cells."""

    def __init__(
        self, pool: Pool, store: RunFolder, manifest: Manifest, job: Job, cells: list[Cell], checked: Checked
    ) -> None:
        self.pool, self.store, self.manifest, self.job = pool, store, manifest, job
        self.name, self.cells = cells[0].generator.name, {cell.classifier.name: cell for cell in cells}
        self.facts = {facts.classifier: facts for facts in checked.pairs if facts.generator == self.name}
        self.levels = tuple(sorted({level for cell in cells if cell.draft for level in cell.draft.levels}))
        self.images: dict[int, StartImage] = {}  # by the draw, so that no cell generates its start again
        self._bytes = 0

        cell, facts = cells[0], self.facts[cells[0].classifier.name]
        self.judges = panel(job_settings(job.score, manifest.pairs), manifest.pairs)
        if reason := next(filter(None, (judge.unavailable for judge in self.judges)), None):
            raise EvoSeedError(f"clear_starts needs a judge, named as score.judge: {reason}")
        stored = load_draws(store, manifest, self.name)
        # The order is shuffled, so that a run with fewer attacks than classes is still a fair sample.
        order = np.random.default_rng([job.seed, 3]).permutation(facts.attacked)
        classes = stored.classes if stored else [facts.class_names[label] for label in order]
        self.labels = {name: _labels(classes, one) for name, one in self.facts.items()}
        labels = self.labels[facts.classifier]
        self._described = cell, facts, self.judges, labels
        conditions = []
        if facts.conditional and not stored:
            conditions = pool.ask(Task("conditions", cell.pair, partial(_conditions, cell, labels)))
        judged_with = self._identify_judges(checked)
        names = [judge.model.name for judge in self.judges if judge.model]
        self.draws = stored or Draws(classes, conditions, names, judged_with)
        complete = len(self.draws.choose(job.attacks, job.max_draws).draws) == job.attacks
        if self.draws.judged_with != judged_with and not complete:
            raise EvoSeedError(
                f"the run's starts were chosen by {' and '.join(self.draws.judges)}, and more are needed, but the "
                "judge has changed; restore it or use a new folder"
            )

    def _task(self, key: str, method: str, *arguments: Any) -> Task:
        return Task(key, ("starts", self.name), partial(_on_worker, method, self._described, arguments))

    def _identify_judges(self, checked: Checked) -> str:
        found: list[Fingerprint] = self.pool.ask(self._task("judges", "identify"))
        for name in self.facts:
            if any(is_same_model(judge, checked.fingerprints[Key("classifier", name)]) for judge in found):
                raise EvoSeedError(f"{name} is also the judge, and cannot judge itself; choose another score.judge")
        return digest([[judge.settings for judge in self.judges], [judge.digest for judge in found]])

    def _parts(self, numbers: Sequence[int]) -> list[Sequence[int]]:
        most = self.pool.limits.starts_per_task
        workers = max(1, self.pool.backend.capacity())
        count = min(len(numbers), workers * math.ceil(len(numbers) / (workers * most)))
        return [numbers[first::count] for first in range(count)]

    def _generate(self, to_guess: Sequence[int], to_examine: Sequence[int]) -> None:
        draws, guesses = self.draws, dict[int, int]()
        parts = {f"guess {part[0]}": part for part in self._parts(to_guess)}
        tasks = [self._task(key, "guess", part) for key, part in parts.items()]
        for part in self._parts(to_examine):
            parts[key := f"examine {part[0]}"] = part
            described = [(draw, draws.class_of(draw), draws.condition_of(draw)) for draw in part]
            tasks.append(self._task(key, "examine", described, self.levels))
        for key, found in results(self.pool, reversed(tasks)):
            if key.startswith("guess"):
                guesses |= zip(parts[key], found, strict=True)
                continue
            for draw, (clear, image) in zip(parts[key], found, strict=True):
                if draws.clear.setdefault(draw, clear) and self._has_room():
                    self.images[draw], self._bytes = image, self._bytes + image.nbytes
        draws.guesses += [guesses[draw] for draw in to_guess]

    def _has_room(self) -> bool:
        return self._bytes < MAX_BYTES or len(self.images) < CHECKED_IMAGES

    def _choose(self, attacks: int, after_round: Callable[[], object] = lambda: None) -> dict[int, int | None]:
        draws, most = self.draws, MAX_DRAWS_PER_ROUND * max(1, self.pool.backend.capacity())
        with Ticker(attacks) as ticker:
            while len((choice := draws.choose(attacks, self.job.max_draws)).draws) < attacks:
                first = len(draws.guesses)
                self._generate(range(first, first + min(choice.to_guess, most)), choice.to_examine[:most])
                after_round()
                found = min(attacks, sum(draws.clear.values()))
                ticker.show(found, f"Starts that are clear to the judge: {found:,}/{attacks:,}")
        return choice.draws

    def check(self, passed: Container[tuple[str, str]]) -> list[PairFacts]:
        """Stops a classifier that is plainly broken. Nothing is written, so that the job can still be corrected."""
        names = [name for name in self.facts if self.job.check_accuracy and (self.name, name) not in passed]
        first = self._choose(min(self.job.attacks, CHECKED_IMAGES))
        chosen = {index: draw for index, draw in sorted(first.items()) if draw is not None}
        if not chosen:
            raise EvoSeedError(
                f"no image of {self.name} was clear to the judge ({' and '.join(self.draws.judges)}); choose a "
                "generator that draws these classes, or another score.judge"
            )
        self._generate([], [draw for draw in chosen.values() if names and draw not in self.images])
        tasks = []
        for name in names:
            pixels = np.stack([self.images[draw].pixels for draw in chosen.values()])
            labels = [self.labels[name][index % len(self.draws.classes)] for index in chosen]
            tasks.append(Task(name, self.cells[name].pair, partial(_check_accuracy, self.cells[name], pixels, labels)))
        for task, outcome in self.pool.results(tasks):
            if isinstance(outcome, Error):
                raise outcome.exception(f"{self.name} with {task.id}: ")
            facts = self.facts[task.id]
            self.facts[task.id] = replace(facts, check_accuracy=True, accuracy=outcome, accuracy_against="judge")
        return list(self.facts.values())

    def with_starts(self, attacks: Sequence[Attack]) -> list[Attack]:
        """Gives each attack its start. The draws that the run lacks are examined and stored first."""
        save = partial(save_draws, self.store, self.manifest, self.name, self.draws)
        save()
        chosen = self._choose(self.job.attacks, save)

        def start(attack: Attack) -> ClearStart:
            label = self.labels[attack.cell.classifier.name][attack.index % len(self.draws.classes)]
            if (draw := chosen[attack.index]) is None:
                return ClearStart(label, -1, None)
            condition, image = self.draws.condition_of(draw), self.images.get(draw)
            known = SharedStarts(self.levels, {(0, condition): image}) if image else None
            return ClearStart(label, condition, draw, known)

        return [replace(attack, clear_start=start(attack)) for attack in attacks]


class ClearStarts:
    """The clear starts of all the generators of a job."""

    def __init__(
        self, pool: Pool, store: RunFolder, manifest: Manifest, job: Job, cells: list[Cell], checked: Checked
    ) -> None:
        self._each = [
            GeneratorStarts(pool, store, manifest, job, [c for c in cells if c.generator.name == name], checked)
            for name in dict.fromkeys(cell.generator.name for cell in cells)
        ]

    def check(self, passed: Container[tuple[str, str]]) -> list[PairFacts]:
        return [facts for starts in self._each for facts in starts.check(passed)]

    def with_starts(self, attacks: Sequence[Attack]) -> list[Attack]:
        return [
            attack
            for starts in self._each
            for attack in starts.with_starts([one for one in attacks if one.cell.generator.name == starts.name])
        ]
