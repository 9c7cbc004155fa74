"""What the adapters for Hugging Face's libraries share."""

import importlib
from types import ModuleType

from evoseed_ray.core.errors import EvoSeedError


def require(package: str) -> ModuleType:
    """Imports a library of the extra `hub`, and turns off its progress bars and its advice."""
    try:
        module = importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise EvoSeedError(f"{package} is not installed; it comes with the extra hub: pip install '.[hub]'") from error
    module.utils.logging.disable_progress_bar()
    module.utils.logging.set_verbosity_error()
    return module


def imagenet_names() -> tuple[str, ...]:
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_descriptions())
