"""Keeps the judge's answers on a run's draws, so that every cell and every later pass gets the same starts."""

from pydantic import TypeAdapter, ValidationError

from evoseed_ray.core.clear_starts import Draws
from evoseed_ray.core.errors import EvoSeedError

from .manifest import Manifest
from .run_folder import RunFolder

_DRAWS = TypeAdapter(Draws)


def _path(manifest: Manifest, generator: str) -> str:
    return f"starts/{manifest.generators[generator].key}.json"


def load_draws(store: RunFolder, manifest: Manifest, generator: str) -> Draws | None:
    content = store.read(path := _path(manifest, generator))
    try:
        return None if content is None else _DRAWS.validate_json(content)
    except ValidationError as error:
        raise EvoSeedError(f"{store}/{path} is damaged; restore it") from error


def save_draws(store: RunFolder, manifest: Manifest, generator: str, draws: Draws) -> None:
    """An answer that is stored is never replaced. If another driver came first, `draws` takes over its answers."""
    with store.locked():
        if stored := load_draws(store, manifest, generator):
            draws.guesses[: len(stored.guesses)] = stored.guesses
            draws.clear |= stored.clear
        store.write(_path(manifest, generator), _DRAWS.dump_json(draws))
