"""Checks the options that a job gives to a strategy against the parameters of the strategy's function."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evoseed_ray.core.errors import EvoSeedError, unknown
from evoseed_ray.core.specs import StrategySpec

from .protocol import StrategyInfo


def _type_of(parameter: inspect.Parameter) -> Any:
    """A parameter without an annotation has the type of its default. A job file's values are all text."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if isinstance(parameter.default, bool | str | float):
        return type(parameter.default)
    return int | float if isinstance(parameter.default, int) else Any


def _guessed(value: Any) -> Any:
    """Reads text as a number where it is one, as in 0.5 or 8/255."""
    if isinstance(value, str):
        for number in (int, lambda text: float(Fraction(text))):
            with suppress(ValueError, ZeroDivisionError, OverflowError):
                return number(value)
    return value


def completed(spec: StrategySpec, strategy: StrategyInfo) -> StrategySpec:
    """Adds what only the strategy's code can say: the types of its options, what it may see, and its cost."""
    options = _typed_options(strategy, spec.label, spec.options)
    # With surrogates, the gradients are theirs, and the attacked classifier is asked only for its answer.
    access = "labels" if spec.surrogates and strategy.access == "gradients" else strategy.access
    if access == "labels" and not spec.surrogates and (strategy.draft if spec.draft is None else spec.draft):
        access = (
            "scores"  # a search that does not adapt has its drafts confirmed by their scores, or it would lose hits
        )
    if spec.surrogates and not (strategy.access == "gradients" or strategy.takes_surrogates):
        raise EvoSeedError(f"strategy {spec.label} makes no use of surrogates")
    return replace(spec, options=options, access=access, cost=strategy.cost, drafts_by_default=strategy.draft)


def _typed_options(strategy: StrategyInfo, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts each option to its parameter's type, and returns those that differ from their defaults."""
    parameters, options = strategy.options, {}
    for key in parameters.keys() - given.keys():
        if parameters[key].default is inspect.Parameter.empty:
            raise EvoSeedError(f"strategy {name} needs the option {key}")
    for key, value in given.items():
        if key not in parameters:
            raise unknown(
                f"option of strategy {name},", key, [*parameters, "eps", "classifiers", "draft", "surrogates"]
            )
        kind = _type_of(parameters[key])
        numeric = kind is Any or (isinstance(value, str) and "/" in value and kind is not str)
        try:
            typed = TypeAdapter(kind).validate_python(_guessed(value) if numeric else value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Input ")
            raise EvoSeedError(f"option {key} of strategy {name} {reason}, not {value!r:.60}") from None
        if typed != parameters[key].default:
            options[key] = typed
    return options
