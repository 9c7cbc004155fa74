"""Each adapter loads the models of one library or file format. `models/registry.py` lists them.

An adapter is imported when it is first used, because the driver reads that list and must not import torch.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import diffusers, edm, factory, mini, robustbench, timm, torch_export, transformers  # noqa: F401


def __getattr__(name: str) -> ModuleType:
    # pickle asks every loaded module for unrelated names, and expects AttributeError. torch.compile relies on that.
    if not name.isidentifier() or not find_spec(f"{__name__}.{name}"):
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
