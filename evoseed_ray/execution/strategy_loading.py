"""Loads the strategy that a job names: a built-in one, or the user's own code."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.references import BUILT_IN, Reference
from evoseed_ray.core.specs import StrategySpec
from evoseed_ray.models import user_code
from evoseed_ray.models.loading import loading
from evoseed_ray.search import Problem, Steps, Strategy, StrategyInfo
from evoseed_ray.search.options import completed
from evoseed_ray.search.registry import STRATEGIES


@dataclass(frozen=True)
class LoadedStrategy:
    """A strategy that is ready to run."""

    info: StrategyInfo
    function: Strategy
    fingerprint: Fingerprint

    @classmethod
    def of(cls, value: Strategy | StrategyInfo) -> LoadedStrategy:
        """A plain function is a strategy that sees scores."""
        info = value if isinstance(value, StrategyInfo) else StrategyInfo(value)
        return cls(info, info.function, Fingerprint(f"version {info.version}"))

    def complete(self, spec: StrategySpec) -> StrategySpec:
        return completed(spec, self.info)


def load_strategy(ref: Reference) -> LoadedStrategy:
    if ref.kind == BUILT_IN:
        return LoadedStrategy.of(STRATEGIES[ref.target])
    with loading(ref.text):
        code = user_code.load(ref)
        fingerprint = user_code.code_fingerprint(code)
    if not (callable(code.value) or isinstance(code.value, StrategyInfo)):
        raise EvoSeedError(f"strategy {ref.text} is a {type(code.value).__name__}, not a function or a StrategyInfo")
    info = LoadedStrategy.of(code.value).info

    def in_scope(problem: Problem, **options: Any) -> Steps:
        """Enters the import scope for each step, and leaves it while the request is answered."""
        with code.scope:
            steps: Any = info.function(problem, **options)
        if not isinstance(steps, Generator):
            raise EvoSeedError(f"strategy {ref.text} must yield its requests, but it has no yield")
        scores = None
        while True:
            with code.scope:
                try:
                    request = steps.send(scores)
                except StopIteration:
                    return
            scores = yield request

    return LoadedStrategy(info, in_scope, fingerprint)
