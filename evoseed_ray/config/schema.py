"""A job: its validated settings, and the cells that they expand to. docs/job-file.md is the reference."""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_serializer,
    model_validator,
)

from evoseed_ray.core.errors import EvoSeedError, unknown
from evoseed_ray.core.references import BUILT_IN, IMAGES, Reference, default_names, find_path, parse_code, parse_images
from evoseed_ray.core.specs import Cell, Covariance, ModelSpec, Precision, Search, StrategySpec
from evoseed_ray.search.options import completed
from evoseed_ray.search.registry import STRATEGIES

from .fields import MAX_CELLS, Distinct, Many, Positive, Settings, as_list, distinct, search_folders
from .model_entries import ClassifierEntry, GeneratorEntry, JudgeEntry, distinct_names, model_specs
from .runtime import Runtime

MAX_ATTACKS, MAX_CANDIDATES = 5_000_000, 10_000_000


class StrategyEntry(Settings):
    """A strategy. Every key that is not listed here is one of the strategy's own options."""

    model_config = ConfigDict(extra="allow")
    shorthand = "strategy"
    strategy: str
    eps: Annotated[list[Positive], *Distinct] | None = None
    classifiers: Annotated[list[str], *Distinct] | None = None
    draft: bool | None = None
    surrogates: Annotated[list[ClassifierEntry], *Many, AfterValidator(distinct_names)] | None = None
    _ref: Reference = PrivateAttr()

    @model_validator(mode="after")
    def _parse(self, info: ValidationInfo) -> Self:
        built_in = Reference(self.strategy, BUILT_IN, self.strategy) if self.strategy in STRATEGIES else None
        if not (ref := built_in or parse_code(self.strategy, search_folders(self.strategy, info))):
            raise unknown("strategy", self.strategy, STRATEGIES)
        self._ref = ref
        return self

    def spec(self, label: str) -> StrategySpec:
        """The options of the user's own strategy stay as they were written, until a worker has loaded its code."""
        spec = StrategySpec(
            label,
            self._ref,
            self.model_extra or {},
            draft=self.draft,
            surrogates=tuple(model_specs(self.surrogates or [])),
        )
        return completed(spec, STRATEGIES[self.strategy]) if self.strategy in STRATEGIES else spec


def _images(value: Any, info: ValidationInfo) -> Reference:
    if isinstance(value, dict | list):
        raise ValueError("should be the path of a folder, or cifar10")
    text = str(value).strip()
    return parse_images(text, search_folders(text, info))


Images = Annotated[Reference, PlainValidator(_images), PlainSerializer(lambda ref: ref.text)]


def _photographs(value: Any, info: ValidationInfo) -> Reference:
    if not isinstance(value, str | PurePath) or "://" in str(value) or not (text := str(value).strip()):
        raise ValueError("should be the path of a folder on this machine, with a subfolder for each class")
    return Reference(text, IMAGES, text, *find_path(text, search_folders(text, info)))


Photographs = Annotated[Reference, PlainValidator(_photographs), PlainSerializer(lambda ref: ref.text)]


class Scoring(Settings):
    """The `score` section of a job. What is left out takes the default of the generator's data set."""

    judge: Annotated[list[JudgeEntry], *Many, AfterValidator(distinct_names)] | None = None  # several form a panel
    features: Literal["inception", "dinov2", "mini-judge", "none"] | None = None
    reference: Images | None = None
    classifiers: Annotated[list[ClassifierEntry], BeforeValidator(as_list), AfterValidator(distinct_names)] = Field(
        default=[]
    )

    @field_serializer("judge", mode="wrap")
    def _one_without_list(self, judges: list[JudgeEntry] | None, dump: SerializerFunctionWrapHandler) -> Any:
        return dump(judges)[0] if judges and len(judges) == 1 else dump(judges)

    @property
    def references(self) -> list[Reference]:
        refs = [entry.ref for entry in (*self.classifiers, *(self.judge or ()))]
        return [*refs, self.reference] if self.reference else refs


def _require_distinct(strategies: Sequence[StrategySpec]) -> None:
    try:
        distinct([strategy.name for strategy in strategies])
    except ValueError as error:
        raise EvoSeedError(f"strategies: {error}") from None


class SearchSettings(Settings):
    """The part of a job that does not name models. `attack()` takes the same settings as keywords."""

    population: Annotated[int, Field(ge=2, le=10_000)] = Search.population
    generations: PositiveInt = Search.generations
    seed: Annotated[int, Field(ge=0, lt=2**63)] = Search.seed
    precision: Precision = Search.precision
    covariance: Covariance = Search.covariance
    redraw: bool = Search.redraw
    max_draws: Annotated[int, Field(gt=0, le=100_000)] = Search.max_draws
    max_probes: Annotated[int, Field(ge=0, le=MAX_CANDIDATES)] = Search.max_probes
    classes: Annotated[list[str], *Distinct] | None = None
    target: str | None = None
    starts: Photographs | None = None
    max_start_error: Positive = Search.max_start_error
    check_accuracy: bool = True
    strategies: Annotated[list[StrategyEntry], *Many, Field(max_length=MAX_CELLS)] = Field(
        [StrategyEntry(strategy="evoseed")]
    )
    eps: Annotated[list[Positive], *Distinct] = Field(default=[0.1])
    attacks: Annotated[int, Field(gt=0, le=MAX_ATTACKS)] = 100
    _starts_digest: str | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _within_budget(self) -> Self:
        if self.population * self.generations > MAX_CANDIDATES:
            raise EvoSeedError(f"population × generations is over the limit of {MAX_CANDIDATES:,} images per attack")
        _require_distinct(self.strategy_specs)
        return self

    @property
    def search(self) -> Search:
        return Search.of(dict(self) | {"starts": self._starts_digest})

    def with_photographs(self, digest: str) -> Self:
        """Returns the job with the digest of its photographs, which is known only when they have been read."""
        job = self.model_copy()
        job._starts_digest = digest
        return job

    @property
    def strategy_specs(self) -> list[StrategySpec]:
        labels = default_names([entry.strategy for entry in self.strategies])
        return [entry.spec(label) for entry, label in zip(self.strategies, labels, strict=True)]

    def grid(
        self, generators: Sequence[ModelSpec], classifiers: Sequence[ModelSpec], strategies: Sequence[StrategySpec]
    ) -> list[Cell]:
        """Returns a cell for every combination. `strategies` has one spec for each entry of `self.strategies`."""
        _require_distinct(strategies)
        search = self.search
        return [
            Cell(generator, classifier, strategy, eps, search)
            for generator in generators
            for classifier in classifiers
            for entry, strategy in zip(self.strategies, strategies, strict=True)
            if not entry.classifiers or classifier.name in entry.classifiers
            for eps in entry.eps or self.eps
        ]


class Job(SearchSettings):
    """All the settings of a job file."""

    generators: Annotated[list[GeneratorEntry], *Many, AfterValidator(distinct_names)]
    classifiers: Annotated[list[ClassifierEntry], *Many, AfterValidator(distinct_names)]
    clear_starts: bool = Search.clear_starts
    score: Scoring = Scoring()
    runtime: Runtime = Runtime()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.clear_starts and self.starts:
            raise EvoSeedError("clear_starts chooses among generated images, so it cannot be used with starts")
        names = [spec.name for spec in model_specs(self.classifiers)]
        chosen = {name for entry in self.strategies for name in entry.classifiers or names}
        for name in chosen.difference(names):
            raise unknown("classifier of a strategy,", name, names)
        for name in set(names) - chosen:
            raise EvoSeedError(f"no strategy attacks {name}; add it to the classifiers of one")
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        searches = sum(len(entry.eps or self.eps) for entry in self.strategies)
        cells = math.prod([len(self.generators), len(self.classifiers), searches])
        if cells > MAX_CELLS or cells * self.attacks > MAX_ATTACKS:
            raise EvoSeedError(
                f"the grid has {cells:,} cells of {self.attacks:,} attacks; "
                f"the limits are {MAX_CELLS:,} cells and {MAX_ATTACKS:,} attacks in all"
            )
        return self

    @property
    def cells(self) -> list[Cell]:
        return self.cells_with(self.strategy_specs)

    def cells_with(self, strategies: Sequence[StrategySpec]) -> list[Cell]:
        return self.grid(model_specs(self.generators), model_specs(self.classifiers), strategies)

    @property
    def references(self) -> list[Reference]:
        """Everything that the attacks need."""
        surrogates = [model for entry in self.strategies for model in entry.surrogates or []]
        entries = [*self.generators, *self.classifiers, *surrogates]
        return [entry.ref for entry in entries] + [strategy.ref for strategy in self.strategy_specs]
