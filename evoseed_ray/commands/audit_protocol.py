"""The audit's protocol: the job that it makes for some models. docs/audit.md states it for users.

Raise `PROTOCOL` whenever the same models would get other numbers: after a change here, in the choice of the starts, in
the searches, or in the default judges.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from evoseed_ray.config.loader import load_job, override
from evoseed_ray.config.model_entries import ClassifierEntry, model_specs
from evoseed_ray.config.schema import Job
from evoseed_ray.core.class_matching import CIFAR10, DIGITS, OTHER, translate
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.specs import Access, Cell, ModelSpec
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

PROTOCOL = 1
ATTACKS = 100
EPS = 0.3  # in a narrower ball, a search ends at the wall and must change the picture far more


@dataclass(frozen=True)
class Domain:
    """A kind of image for which the protocol has a generator and a judge."""

    dataset: str
    title: str
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    generator: dict[str, Any]
    eps: float = EPS
    attacks: int = ATTACKS


DOMAINS = (
    Domain(
        "cifar10", "CIFAR-10", (3, 32, 32), CIFAR10, {"model": "diffusers:google/ddpm-cifar10-32", "sampler": "heun"}
    ),
    Domain("mini", "the embedded digits", (1, 16, 16), DIGITS, {"model": "mini-vp"}, 1.0, 20),
)
# Any other setting is a departure from the protocol, which the report names.
_FREE = {"classifiers", "attacks", "seed", "starts", "precision", "runtime", "check_accuracy", "surrogates"}
_FREE |= {"score.features", "score.classifiers"}
_FIXED = {"target", "redraw", "clear_starts"}  # the models would no longer be measured on the same starts


@dataclass(frozen=True)
class Survey:
    """What a worker found out about a classifier, beside the generator."""

    access: Access
    unround: bool
    why_no_gradients: str | None
    fingerprint: Fingerprint
    dataset: str | None
    class_names: tuple[str, ...]


def _fitting(spec: ModelSpec, worker: Worker) -> Domain:
    from evoseed_ray.execution.model_survey import misfit  # here, so that the driver never imports torch

    reasons = []
    for domain in DOMAINS:
        if not (reason := misfit(spec, domain.dataset, domain.shape, domain.classes, worker)):
            return domain
        reasons.append(f"It does not fit {domain.title}: {reason}")
    raise EvoSeedError(
        f"the audit has no generator for this model. {'. '.join(reasons)}. If it is a CIFAR-10 model, give its size, "
        "class_names or class_map, as in --set classifiers.0.size=224. Otherwise name a generator that draws its "
        "classes, as in --set generators=edm-imagenet64 for ImageNet, or mini-vp for digits"
    )


def _survey(cell: Cell, worker: Worker) -> Survey:
    from evoseed_ray.execution.model_survey import survey

    pair = worker.pair(cell)
    dataset, names = pair.generator.dataset or pair.classifier.dataset, pair.labels.names
    return Survey(*survey(cell, worker), dataset, names)


def _ask_each(pool: Pool, tasks: Sequence[Task], upcoming: int) -> list[Any]:
    found = {}
    for task, outcome in pool.results(tasks, upcoming):
        if isinstance(outcome, Error):
            raise outcome.exception(f"{task.id}: ")
        found[task.id] = outcome
    return [found[task.id] for task in tasks]


class Protocol:
    """Builds an audit's job. `given` and `assignments` are the user's settings, which come before the protocol's."""

    def __init__(self, given: Mapping[str, Any], assignments: Sequence[str]) -> None:
        given = {key: value for key, value in given.items() if value is not None}
        paths = [line.partition("=")[0].strip() for line in assignments]
        paths += [key for key in given if key != "score"] + [f"score.{key}" for key in given.get("score", {})]
        keys = {".".join(path.split(".")[: 1 + path.startswith("score.")]) for path in paths}
        for key in sorted(keys & _FIXED):
            raise EvoSeedError(f"an audit cannot change {key}; write a job and use evoseed run")
        self.departures = sorted(keys - _FREE)
        self._names_generator = bool({"generators", "generators.0", "generators.0.model"} & set(paths))
        own = [line for line in assignments if line.lstrip().startswith("surrogates")]  # no job has this key
        self._given = override(given, own)
        self._surrogates = self._given.pop("surrogates", None)
        self._assignments = [line for line in assignments if line not in own]
        self._settings: dict[str, Any] = {"attacks": ATTACKS, "redraw": False, "strategies": "gradient"}
        self._settings |= {"generators": None if self._names_generator else "mini-vp", "eps": EPS}
        self._score = {"features": "none"}
        self.outline = self._job()  # has the user's models, files and runtime, but not yet the protocol's choices
        if len(self.outline.generators) > 1:
            raise EvoSeedError("an audit has one generator; make one audit for each")
        self.surrogates: list[ClassifierEntry] = []
        if self._surrogates:
            entry = {"strategy": "gradient", "surrogates": self._surrogates}
            job = load_job({"generators": "mini-vp", "classifiers": "mini-standard", "strategies": [entry]})
            self.surrogates = job.strategies[0].surrogates or []

    def _job(self) -> Job:
        score = self._score | self._given.get("score", {})
        return load_job(self._settings | self._given | {"score": score}, self._assignments)

    def job(self, pool: Pool) -> Job:
        """Has the workers look at the models, and returns the job that fits them."""
        upcoming = self.outline.attacks
        if not self._names_generator:
            domain = self._domain(pool, upcoming)
            log.info(f"The models are audited on images of {domain.title}, from {domain.generator['model']}")
            self._settings |= {"generators": [domain.generator], "attacks": domain.attacks}
        self._settings["clear_starts"] = not self.outline.starts
        job = self._job()
        cells = {cell.classifier.name: cell for cell in job.cells}
        tasks = [Task(name, cell.pair, partial(_survey, cell)) for name, cell in cells.items()]
        surveys = dict(zip(cells, _ask_each(pool, tasks, upcoming), strict=True))
        domain_of = {domain.dataset: domain for domain in DOMAINS}
        first = next(iter(surveys.values()))
        known = domain_of.get(first.dataset)
        self._settings["eps"] = known.eps if known else EPS
        if not job.score.reference and (
            not known or None in translate([n for n in first.class_names if n != OTHER], known.classes)
        ):
            self._score["judge"] = "siglip"
        if "strategies" not in self.departures:
            self._settings["strategies"] = self._strategies(job, surveys)
        job = self._job()
        entries = zip(job.classifiers, surveys.values(), strict=True)
        classifiers = [entry.model_copy(update={"unround": True}) if one.unround else entry for entry, one in entries]
        return job.model_copy(update={"classifiers": classifiers})

    def _domain(self, pool: Pool, upcoming: int) -> Domain:
        specs = model_specs(self.outline.classifiers)
        found = _ask_each(pool, [Task(spec.name, spec, partial(_fitting, spec)) for spec in specs], upcoming)
        for spec, domain in zip(specs, found, strict=True):
            if domain != found[0]:
                raise EvoSeedError(
                    f"{specs[0].name} reads {found[0].title} and {spec.name} reads {domain.title}, so they cannot be "
                    "compared; make one audit for each"
                )
        return found[0]

    def _strategies(self, job: Job, surveys: Mapping[str, Survey]) -> list[dict[str, Any]]:
        """A model without gradients gets those of the surrogates, or else those of the audit's other models."""
        entries = dict(zip(surveys, job.classifiers, strict=True))
        open_models = [name for name, one in surveys.items() if one.access == "gradients"]
        groups: dict[tuple[str, tuple[str, ...] | None], list[str]] = {}
        for name, one in surveys.items():
            if one.access == "gradients":
                groups.setdefault(("gradient", None), []).append(name)
                continue
            guides = [
                n for n in open_models if not (surveys[n].unround or surveys[n].fingerprint.matches(one.fingerprint))
            ]
            if self.surrogates or guides:
                groups.setdefault(("gradient", () if self.surrogates else tuple(guides)), []).append(name)
            elif one.access == "labels":
                raise EvoSeedError(
                    f"{name}: {one.why_no_gradients}, so a search needs the gradients of similar models; name them, "
                    "as in --set surrogates=[a.py:build,b.py:build]"
                )
            if one.access == "scores":
                groups.setdefault(("probe", None), []).append(name)
            log.warning(f"{name} gets a weaker search, which sees only {one.access}: {one.why_no_gradients}")
        return [
            {"strategy": strategy, "classifiers": names}
            | ({} if guides is None else {"surrogates": self.surrogates or [entries[name] for name in guides]})
            for (strategy, guides), names in groups.items()
        ]
