"""Lets a job name Python objects of this process as `live:NAME`, for as long as the call that lent them lasts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from evoseed_ray.core.errors import EvoSeedError

_LENT: dict[str, Callable[..., Any]] = {}


@contextmanager
def lending(models: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    _LENT.update(models)
    try:
        yield
    finally:
        for name in models:
            del _LENT[name]


def live_model(name: str) -> Callable[..., Any]:
    if name not in _LENT:
        raise EvoSeedError(
            f"{name} was given to audit() as a Python object, so only a call with that object can load it"
        )
    return _LENT[name]
