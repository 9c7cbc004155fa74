"""EvoSeed on Ray: natural adversarial examples, found by searching the seed of a diffusion model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .commands.attack import attack
    from .commands.audit import audit
    from .commands.run import run
    from .core.errors import EvoSeedError
    from .models.classifier_loading import load_classifier
    from .models.generator_loading import load_generator
    from .report.results import load_results

__all__ = ["EvoSeedError", "attack", "audit", "load_classifier", "load_generator", "load_results", "run"]

_HOMES = {
    "EvoSeedError": "core.errors",
    "attack": "commands.attack",
    "audit": "commands.audit",
    "load_classifier": "models.classifier_loading",
    "load_generator": "models.generator_loading",
    "load_results": "report.results",
    "run": "commands.run",
}


def __getattr__(name: str) -> Any:
    """Imports on use, so that the command line starts at once and each part needs only its own dependencies."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
