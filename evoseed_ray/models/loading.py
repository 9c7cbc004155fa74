"""What loading a generator and loading a classifier have in common."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from evoseed_ray.core.errors import EvoSeedError, one_line, unknown, user_line
from evoseed_ray.core.fingerprint import Role
from evoseed_ray.core.references import LIVE, Reference, default_names

from .live_models import live_model
from .registry import parse_model

ClassMap = Mapping[str, Sequence[str | int]]
Source = str | Reference | Callable[..., Any]


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Reports any failure in one line. Building a network draws random weights, so the caller's stream is kept."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except EvoSeedError:
        raise
    except SystemExit as error:
        raise EvoSeedError(
            f'{name} exits when imported (at {user_line(error)}); put its script under if __name__ == "__main__"'
        ) from error
    except Exception as error:
        raise EvoSeedError(f"could not load {name}: {one_line(error)}") from error


def name_of(source: Any) -> str:
    """Returns what to call a reference or a live object."""
    if isinstance(source, Reference):
        return default_names([source.text])[0]
    return getattr(source, "__name__", type(source).__name__)


def parsed(source: Source, role: Role) -> Reference | Callable[..., Any]:
    source = parse_model(source, role, [Path.cwd()]) if isinstance(source, str) else source
    return live_model(source.target) if isinstance(source, Reference) and source.kind == LIVE else source


def call_adapter(
    adapter: Callable[..., Any], source: Any, device: torch.device, options: Mapping[str, Any], role: Role
) -> Any:
    parameters = list(inspect.signature(adapter).parameters)[1:]
    accepted = [name for name in parameters if name != "device"]
    for key in options.keys() - accepted:
        raise unknown(f"setting for this {role},", key, [*accepted, "class_names", "class_map"])
    return adapter(source, **options, **({"device": device} if "device" in parameters else {}))


def device_of(model: Any) -> torch.device | None:
    """A live object stays where it is. A plain function is assumed to run on the CPU, unless a device is given."""
    if isinstance(model, Reference):
        return None
    owner = getattr(model, "__self__", model)
    tensors = chain(owner.parameters(), owner.buffers()) if isinstance(owner, torch.nn.Module) else iter([owner])
    return getattr(next(tensors, None), "device", torch.device("cpu"))
