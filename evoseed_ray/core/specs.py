"""Descriptions of the work to do. They are plain data, so the driver can send them to any worker."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from .clear_starts import ClearStart
from .drafts import DraftPlan, SharedStarts
from .fingerprint import digest
from .photographs import PhotographStart
from .references import Reference

Access = Literal["labels", "scores", "gradients"]  # what a search may see of the classifier, from least to most
ACCESS_LEVELS: tuple[Access, ...] = ("labels", "scores", "gradients")
Precision = Literal["auto", "float32", "bfloat16", "float16"]
Covariance = Literal["auto", "full", "diagonal"]
ID_VERSION = 1  # of the way in which a cell's id is computed


@dataclass(frozen=True)
class ModelSpec:
    """A generator, a classifier or a judge, as a job describes it. `name` is only a label."""

    name: str
    ref: Reference
    options: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Cost:
    """What a strategy asks of a worker."""

    probes: bool = True  # whether it has images of its own classified
    in_flight_on_cpu: int = 8  # the number of its attacks that keep one device busy
    in_flight_on_gpu: int = 32  # a worker takes fewer if its free memory is short
    usual_offset: float = math.inf  # if its offsets stay well inside a wide ball, its draft is tuned for this radius

    def in_flight(self, on_gpu: bool) -> int:
        return self.in_flight_on_gpu if on_gpu else self.in_flight_on_cpu


@dataclass(frozen=True)
class StrategySpec:
    """A strategy, as a job describes it. `options` holds only those that differ from their defaults."""

    label: str  # of the strategy itself, without its options
    ref: Reference
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    access: Access = "scores"
    cost: Cost = Cost()
    draft: bool | None = None  # None: the strategy's default
    drafts_by_default: bool = False
    surrogates: tuple[ModelSpec, ...] = ()  # models whose gradients it gets, in place of the classifier's

    @property
    def wants_draft(self) -> bool:
        return self.drafts_by_default if self.draft is None else self.draft

    @property
    def settings(self) -> dict[str, Any]:
        """The options, and `draft` and `surrogates` where they differ from their defaults."""
        settings = self.options | ({"draft": self.draft} if self.wants_draft != self.drafts_by_default else {})
        surrogates = [{"model": model.ref.text, **model.options} for model in self.surrogates]
        return settings | ({"surrogates": surrogates} if surrogates else {})

    @property
    def name(self) -> str:
        """What rows and reports call it. The settings are part of it, since one run may compare them."""
        shown = self.settings | (
            {"surrogates": "+".join(one.name for one in self.surrogates)} if self.surrogates else {}
        )
        written = ", ".join(key if value is True else f"{key}={value}" for key, value in sorted(shown.items()))
        return f"{self.label} ({written})" if written else self.label


@dataclass(frozen=True)
class Search:
    """The settings that all cells of a run share. docs/job-file.md explains them.

    The default of a new setting must behave as the releases without it did, because stored runs are read with it.
    """

    population: int = 28
    generations: int = 100
    seed: int = 0
    precision: Precision = "auto"
    covariance: Covariance = "auto"
    redraw: bool = True
    max_draws: int = 20
    max_probes: int = 20_000
    classes: tuple[str, ...] | None = None
    target: str | None = None
    starts: str | None = None  # the digest of the photographs, so their folder may move; None for random draws
    max_start_error: float = 4.0
    clear_starts: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Search:
        """Takes its own keys from `values`. A missing key has its default."""
        own = {setting.name: values.get(setting.name, setting.default) for setting in fields(cls)}
        own["classes"] = own["classes"] and tuple(own["classes"])
        return cls(**own)

    @property
    def budget(self) -> int:
        """The number of images that one search may generate."""
        return self.population * self.generations

    def diagonal(self, dimensions: int) -> bool:
        """Whether CMA-ES keeps only variances. A full covariance needs n² memory and n³ time."""
        return dimensions > 4096 if self.covariance == "auto" else self.covariance == "diagonal"

    def identifying(self) -> dict[str, Any]:
        """Returns the settings in a cell's id: the first ten, and any later one that is not at its default."""
        defaults = asdict(type(self)())
        return {key: value for at, (key, value) in enumerate(asdict(self).items()) if at < 10 or value != defaults[key]}


@dataclass(frozen=True)
class Cell:
    """One combination of generator, classifier, strategy and radius."""

    generator: ModelSpec
    classifier: ModelSpec
    strategy: StrategySpec
    eps: float
    search: Search = Search()
    stored_id: str | None = None  # a run folder keeps the id that it first gave to a cell
    draft: DraftPlan | None = None  # None where no draft was asked for

    @cached_property
    def id(self) -> str:
        """A hash of all that changes the cell's results. The names of the models are not part of it."""
        if self.stored_id:
            return self.stored_id
        models = {
            role: {"name": model.ref.text, "ref": model.ref.text, "settings": model.options}
            for role, model in (("generator", self.generator), ("classifier", self.classifier))
        }
        parts = {**models, "strategy": self.strategy.ref.text, "eps": self.eps, "search": self.search.identifying()}
        if self.strategy.settings:
            parts["options"] = sorted(self.strategy.settings.items())
        return digest([ID_VERSION, parts])

    @property
    def pair(self) -> tuple[ModelSpec, ModelSpec]:
        return self.generator, self.classifier

    @property
    def columns(self) -> dict[str, Any]:
        """The values that every row of this cell has."""
        names = {"generator": self.generator.name, "classifier": self.classifier.name, "strategy": self.strategy.name}
        return {"cell": self.id, **names, "access": self.strategy.access, "eps": self.eps}


@dataclass(frozen=True, slots=True)
class Attack:
    """One search in a cell. Attacks with the same index start from the same seed in every cell."""

    cell: Cell
    index: int
    starts: SharedStarts | None = field(default=None, compare=False)  # None where no other cell has the generator
    photograph: PhotographStart | None = field(default=None, compare=False)  # None where the start is drawn
    clear_start: ClearStart | None = field(default=None, compare=False)  # None unless the judge chose the start

    @property
    def id(self) -> str:
        return f"{self.cell.id}-{self.index:07d}"

    @property
    def columns(self) -> dict[str, Any]:
        return {"attack_id": self.id, **self.cell.columns, "index": self.index}
