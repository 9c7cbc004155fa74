"""Loads the classifiers of RobustBench's model zoo. All use of RobustBench's private parts is in this file."""

import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.class_matching import CIFAR10
from evoseed_ray.core.errors import EvoSeedError, one_line, unknown
from evoseed_ray.core.references import Reference
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.downloads import download, refuse_web_page
from evoseed_ray.models.safe_loading import read_weights

# The published checkpoints may lack these. The model's code sets the first four, and only training uses the last.
_NOT_WEIGHTS = ("mu", "sigma", "mean", "std", "num_batches_tracked")


def import_robustbench() -> types.ModuleType:
    """Version 1.1.1 imports two modules that its dependencies do not provide. Loading a model uses neither of them."""
    missing = [name for name in ("pkg_resources", "autoattack") if not importlib.util.find_spec(name)]
    for name in missing:
        sys.modules[name] = importlib.import_module("pyautoattack") if name == "autoattack" else types.ModuleType(name)
    try:
        return importlib.import_module("robustbench.utils")
    finally:
        for name in missing:
            del sys.modules[name]


@contextmanager
def _reading_safely(robustbench: Any) -> Iterator[None]:
    """RobustBench calls `torch.load`, which refuses the format of its older checkpoints."""
    robustbench.torch = types.SimpleNamespace(**vars(torch) | {"load": lambda path, **_: read_weights(Path(path))})
    try:
        yield
    finally:
        robustbench.torch = torch


@contextmanager
def _requiring_all_weights(robustbench: Any, files: Sequence[Path]) -> Iterator[None]:
    """RobustBench ignores some mismatches between a file and its model, and then leaves random weights in the model."""
    original, remaining = robustbench._safe_load_state_dict, list(files)

    def load_weights(model: nn.Module, name: str, state: dict[str, Tensor], dataset: Any) -> nn.Module:
        file = remaining.pop(0) if len(remaining) > 1 else remaining[0]  # the last file may hold several networks
        needed = [key for key in model.state_dict() if key.rpartition(".")[2] not in _NOT_WEIGHTS]
        advice = "delete it to download it again"
        if missing := [key for key in needed if key not in state]:
            raise EvoSeedError(
                f"{file} is not a checkpoint of {name}: it lacks {len(missing)} of the model's {len(needed)} tensors, "
                f"such as {missing[0]}; {advice}"
            )
        try:
            return original(model, name, state, dataset)
        except RuntimeError as error:
            raise EvoSeedError(f"{file} is not a checkpoint of {name} ({one_line(error)}); {advice}") from error

    robustbench._safe_load_state_dict = load_weights
    try:
        yield
    finally:
        robustbench._safe_load_state_dict = original


def load(ref: Reference) -> ImageReader:
    """Loads a model of the zoo. The target is THREAT/NAME for CIFAR-10, or DATASET/THREAT/NAME."""
    name, robustbench = ref.target, import_robustbench()
    entries = {
        f"{dataset.value}/{threat.value}/{model}".removeprefix("cifar10/"): (dataset.value, threat.value, model, entry)
        for dataset, threats in robustbench.all_models.items()
        for threat, models in threats.items()
        for model, entry in models.items()
    }
    if name.removeprefix("cifar10/") not in entries:
        raise unknown("RobustBench model", name, entries)
    dataset, threat, model_name, entry = entries[name.removeprefix("cifar10/")]

    # We download the files first. RobustBench would do so without a lock, and would trust whatever arrived.
    root, ids = cache_folder() / "robustbench", entry["gdrive_id"]
    suffixes = {f"_m{member}.pt": one for member, one in enumerate(ids)} if isinstance(ids, list) else {"": ids}
    files = {root / dataset / threat / f"{model_name}.pt{suffix}": one for suffix, one in suffixes.items() if one}
    for file, drive_id in files.items():
        refuse_web_page(download(f"https://drive.google.com/file/d/{drive_id}/view", file))
    try:
        with _reading_safely(robustbench), _requiring_all_weights(robustbench, list(files)):
            model: nn.Module = robustbench.load_model(model_name, root, dataset, threat)
    except EvoSeedError:
        raise
    except Exception as error:
        source = f" from {', '.join(map(str, files))}" if files else ""
        raise EvoSeedError(f"RobustBench could not load {name}{source} ({one_line(error)})") from error
    if dataset == "imagenet":
        from .hub import imagenet_names

        return ImageReader(model, imagenet_names(), size=224)
    return ImageReader(model, CIFAR10, dataset="cifar10") if dataset == "cifar10" else ImageReader(model)
