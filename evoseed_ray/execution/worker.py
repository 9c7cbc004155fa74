"""Keeps a generator and its classifiers in memory and does the work that it is sent, in a Ray actor or in-process."""

import gc
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from evoseed_ray.core.errors import USER_CODE_FAILURES, EvoSeedError, is_caused_by
from evoseed_ray.core.fingerprint import Fingerprint, Fingerprints, Key, merge_or_refuse
from evoseed_ray.core.outcomes import Error, Result
from evoseed_ray.core.references import Reference
from evoseed_ray.core.specs import Attack, Cell, ModelSpec, StrategySpec
from evoseed_ray.engine import model_checks
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.gradients import GradientSource
from evoseed_ray.engine.model_checks import CheckedPair
from evoseed_ray.engine.scheduler import Scheduler
from evoseed_ray.models.backends.devices import get_backend
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.classifier_loading import load_classifier
from evoseed_ray.models.downloads import DownloadFailed
from evoseed_ray.models.generator import ImageGenerator
from evoseed_ray.models.generator_loading import load_generator
from evoseed_ray.models.queries import QueryCount
from evoseed_ray.models.shared_state import load_and_find_changed
from evoseed_ray.search import Strategy

from .gradient_loading import gradient_source, with_surrogates
from .messages import Fatal, FetchFailed, Item, Ready, Reply, Setup, Task, Update
from .model_cache import ModelCache
from .strategy_loading import LoadedStrategy, load_strategy

REPORT_SECONDS = 1.0
_MISSING_FILE = re.compile(
    r"FileNotFoundError|ModuleNotFoundError|no such file|no file named|does not exist", re.IGNORECASE
)
type GeneratorIdentity = tuple[Fingerprint, tuple[int, ...]]  # with the shape of its images


class Worker:
    """Runs attacks and tasks on one device. `copies` maps the driver's paths to the files that were sent from it."""

    def __init__(self, setup: Setup, device: str, copies: Mapping[Path, Path] | None = None) -> None:
        self.setup, self.backend, self.copies = setup, get_backend(device), copies or {}
        self.device = self.backend.device
        self._on_cluster = copies is not None
        self.known: Fingerprints = {}
        self.models = ModelCache(self.backend, self._drop_derived)
        self._generator: tuple[Hashable, tuple[ImageGenerator, GeneratorIdentity]] | None = None
        self._derived: list[tuple[object, Any]] = []  # what refers to loaded models, and is quick to make again
        self._queue: deque[Attack] = deque()  # attacks whose models cannot join those that are running
        self._strategies: dict[Reference, LoadedStrategy] = {}
        self._scheduler: Scheduler | None = None
        self._queries: dict[str, QueryCount] = defaultdict(QueryCount)  # they outlive the classifiers

    def local(self, ref: Reference) -> Reference:
        """Returns the reference with the path that its file has on this worker."""
        return replace(ref, path=self.copies[ref.path]) if ref.path and ref.path in self.copies else ref

    def get_ready_message(self) -> Ready:
        return Ready(self.backend.describe(), self.backend.limits)

    def _drop_derived(self) -> None:
        self._derived = []
        if self._scheduler and self._scheduler.is_idle:
            self._scheduler = None

    def get_derived[Value](self, key: object, make: Callable[[], Value]) -> Value:
        """Return `make()`, which is cached until a model is evicted. `key` need not be hashable."""
        for cached_key, value in self._derived:
            if cached_key == key:
                return value
        value = make()
        self._derived.append((key, value))
        return value

    def generator(self, spec: ModelSpec, precision: str) -> tuple[ImageGenerator, GeneratorIdentity]:
        """A worker keeps one generator. The old one is freed before the next is loaded, as both may not fit."""

        def load() -> tuple[ImageGenerator, GeneratorIdentity]:
            compute: dict[str, Any] = {"batch": self.setup.batch, "compile": self.setup.compile, "device": self.device}
            generator = load_generator(self.local(spec.ref), precision=precision, **compute, **spec.options)
            return generator, model_checks.identify_generator(generator)

        if self._generator and self._generator[0] != (spec, precision):
            self._generator = None
            self._drop_derived()
            gc.collect()
        self._generator = self._generator or ((spec, precision), self.models.load_with_eviction(load))
        return self._generator[1]

    def get_or_load_classifier(self, key: Hashable, load: Callable[[], Classifier]) -> Classifier:
        return self.models.get_or_load(key, load, lambda classifier: classifier.network.weight_bytes)

    def _load_classifier(self, spec: ModelSpec) -> Classifier:
        """A model that the user's function changes is evicted, and so is built again when it is next needed."""
        load = partial(load_classifier, self.local(spec.ref), precision="float32", device=self.device, **spec.options)
        if not spec.ref.runs_code:
            return load()
        needed, others = (
            {model: key for key, model in self.models.get_models(in_use).items() if isinstance(model, Classifier)}
            for in_use in (True, False)
        )
        classifier, changed = load_and_find_changed(load, needed, others)
        if changed:
            self.models.evict(*(others[model] for model in changed))
        return classifier

    def classifier(self, spec: ModelSpec) -> Classifier:
        """Return a classifier or a judge. Its calls are counted under its name."""
        classifier = self.get_or_load_classifier(spec, lambda: self._load_classifier(spec))
        classifier.queries.count = self._queries[spec.name]
        return classifier

    def pair(self, cell: Cell) -> CheckedPair:
        """Returns the cell's models, after comparing them with those that the run began with."""

        def load() -> CheckedPair:
            generator, identified = self.generator(cell.generator, cell.search.precision)
            classifier = self.classifier(cell.classifier)
            classifier.set_precision(cell.search.precision)
            pair = model_checks.check_pair(generator, classifier, cell.search, identified)
            merge_or_refuse(self.known, {Key("generator", cell.generator.name): pair.generator_fingerprint})
            merge_or_refuse(self.known, {Key("classifier", cell.classifier.name): pair.classifier_fingerprint})
            return pair

        if cell.classifier in self.models:
            self.classifier(cell.classifier)  # marks it as in use
        return self.get_derived(("pair", cell.pair, cell.search), load)

    def _loaded(self, ref: Reference) -> LoadedStrategy:
        if ref not in self._strategies:
            self._strategies[ref] = load_strategy(self.local(ref))
        return self._strategies[ref]

    def gradients(self, cell: Cell) -> GradientSource | None:
        """Returns the models whose gradients the cell's strategy gets."""

        def load(spec: ModelSpec) -> Classifier:
            return self.get_or_load_classifier(("surrogate", spec), lambda: self._load_classifier(spec))

        key = "gradients", cell.pair, cell.search, cell.strategy
        return self.get_derived(key, lambda: gradient_source(self.pair(cell), cell.strategy, load))

    def strategy(self, cell: Cell) -> Strategy:
        """Returns the cell's strategy, after comparing it with the one that the run began with."""
        loaded = self._loaded(cell.strategy.ref)
        fingerprint = with_surrogates(loaded.fingerprint, self.gradients(cell))
        merge_or_refuse(self.known, {Key("strategy", cell.strategy.name): fingerprint})
        return loaded.function

    def complete_strategy(self, spec: StrategySpec) -> StrategySpec:
        return self._loaded(spec.ref).complete(spec)

    def advance(self, items: Sequence[Item], known: Fingerprints | None = None) -> Reply:
        """Accepts `items`, and works until something ends or there is progress to report."""
        in_rows = Counter[str]()
        reply = self._work(items, known, in_rows)
        return replace(reply, other_calls={name: count.take() - in_rows[name] for name, count in self._queries.items()})

    def _work(self, items: Sequence[Item], known: Fingerprints | None, in_rows: Counter[str]) -> Reply:
        ended: list[tuple[str, Any]] = []
        try:
            merge_or_refuse(self.known, known or {})
            for item in items:
                if isinstance(item, Task):
                    ended.append((item.id, self._attempt(item)))
                else:
                    self._queue.append(item)
            self._submit_queued()
        except (EvoSeedError, SystemExit) as error:
            self.backend.require_working()
            return (FetchFailed if is_caused_by(error, DownloadFailed) else Fatal)(self._explained(Error.of(error)))
        if self._scheduler is None or ended:
            return Update(ended)
        evaluator, deadline = self._scheduler.evaluator, time.monotonic() + REPORT_SECONDS
        before = evaluator.images
        for step in self._scheduler.steps():
            ended += [(attack.id, self._explained(outcome)) for attack, outcome in step]
            for attack, outcome in step:
                if not isinstance(outcome, Error):
                    calls = outcome.classifier_calls if isinstance(outcome, Result) else outcome.draws
                    in_rows[attack.cell.classifier.name] += calls
            if ended or time.monotonic() >= deadline:
                break
        return Update(ended, evaluator.images - before)

    def _is_loaded(self, cell: Cell) -> bool:
        keys = cell.classifier, *(("surrogate", spec) for spec in cell.strategy.surrogates)
        has_generator = self._generator is not None and self._generator[0] == (cell.generator, cell.search.precision)
        return has_generator and all(key in self.models for key in keys)

    def _preload_queued(self) -> None:
        """Load the other classifiers in the queue while they fit, so that they can join the first one's batches."""
        first_cell = self._queue[0].cell
        for cell in {attack.cell.classifier: attack.cell for attack in self._queue}.values():
            if cell.classifier != first_cell.classifier and cell.classifier not in self.models:
                if self.models.needs_eviction(cell.classifier):
                    return
                self.models.begin_use()
                self.pair(cell)

    def _submit_queued(self) -> None:
        """Pass attacks to the scheduler. A model is loaded only while none runs, as that may change or evict others."""
        while self._queue:
            cell = self._queue[0].cell
            if not self._scheduler or self._scheduler.is_idle:
                self._preload_queued()
            elif not self._is_loaded(cell):
                return
            self.models.begin_use()
            self.pair(cell)  # before its surrogates, which would otherwise evict it
            strategy, gradients, pair = self.strategy(cell), self.gradients(cell), self.pair(cell)
            scheduler = self._scheduler = self._scheduler or Scheduler(
                Evaluator(pair.generator), pair.image_shape, in_flight=self.setup.in_flight
            )
            if not scheduler.can_accept(pair.classifier):
                return
            attacks = []
            while self._queue and self._queue[0].cell == cell:
                attacks.append(self._queue.popleft())
            scheduler.submit(attacks, strategy, pair.classifier, pair.labels, gradients)

    def _attempt(self, task: Task) -> Any:
        self.models.begin_use()
        try:
            return task.function(self)
        except USER_CODE_FAILURES as error:
            if isinstance(error, EvoSeedError) and is_caused_by(error, DownloadFailed):
                raise
            self.backend.require_working()
            return self._explained(Error.of(error))

    def _explained[Value](self, outcome: Value) -> Value | Error:
        """Names the setting that sends more files, if a worker on a cluster missed a file."""
        if self._on_cluster and isinstance(outcome, Error) and _MISSING_FILE.search(outcome.traceback):
            advice = "Workers are sent only code and weights; if the driver has this file, list it in runtime.files"
            return replace(outcome, error=f"{outcome.error}. {advice}")
        return outcome
