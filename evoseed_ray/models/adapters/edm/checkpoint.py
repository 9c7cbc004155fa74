"""Reads NVIDIA's EDM pickles as data. They hold Python source for every layer, and none of it is run.

A pickle names the functions and classes (its "globals") that rebuild its objects. We import none of them. The few
that a network needs have safe replacements here, and any other becomes a placeholder that does nothing.
"""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.models.downloads import refuse_web_page
from evoseed_ray.models.safe_loading import SAFE_FUNCTIONS, RefusedGlobal, read_old_format

from .denoiser import Preconditioner, noise_frequencies
from .network import Architecture, EdmUNet, Family, get_resample_filter


class _Layer:
    """Replaces any pickled module. It has the module's attributes and none of its methods."""


def _layer(meta: dict[str, Any]) -> _Layer:
    layer = _Layer()
    vars(layer).update(meta["state"] or {}, class_name=meta["class_name"])
    return layer


class _EasyDict(dict[str, Any]):
    """Replaces NVIDIA's dictionary class."""


class _Unknown:
    """Replaces an unknown global, and every object that is made from it. It ignores all that a pickle does to it."""

    global_name: str

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *_: Any) -> _Unknown:
        return self


def _unknown(name: str) -> type[_Unknown]:
    return type("Unknown", (_Unknown,), {"global_name": name})


def _find_unknown(root: Any) -> _Unknown | None:
    """Returns a placeholder that `root` is or holds at any depth, if there is one."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, type) and issubclass(value, _Unknown):
            return value()
        if isinstance(value, _Unknown):
            return value
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            pending += value
        if isinstance(value, _Layer | OrderedDict | _EasyDict | Tensor):
            pending += vars(value).values()
    return None


def _storage(data: bytes) -> Any:
    """Reads the nested pickle that holds a tensor's values. PyTorch's own function would run whatever it names."""
    try:
        return read_old_format(io.BytesIO(data))
    except RefusedGlobal as name:
        return _unknown(str(name))()


_GLOBALS: dict[str, Any] = SAFE_FUNCTIONS | {
    "torch_utils.persistence._reconstruct_persistent_obj": _layer,
    "torch.nn.modules.container.ModuleDict": _Layer,
    "dnnlib.util.EasyDict": _EasyDict,
    "torch.storage._load_from_bytes": _storage,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        """Returns a new object each time, because a pickle may set attributes on whatever it is given."""
        if (known := _GLOBALS.get(f"{module}.{name}")) is None:
            return _unknown(f"{module}.{name}")
        if known in (_Layer, _EasyDict):
            return type(name, (known,), {})
        return lambda *args: _find_unknown(args) or known(*args)


def _read_network(path: Path) -> Any:
    """Returns the entry `ema`. The other entries describe the training, so an unknown global there does no harm."""
    with path.open("rb") as file:
        content = _Unpickler(file).load()
    network = content["ema"] if isinstance(content, dict) else content
    if found := _find_unknown(network):
        raise EvoSeedError(f"its network names {found.global_name}, which no EDM network needs")
    return network


def _tensors(layer: Any, prefix: str = "") -> dict[str, Tensor]:
    found = {prefix + name: t for name, t in (layer._parameters | layer._buffers).items() if t is not None}
    for name, child in layer._modules.items():
        if child is not None:
            found |= _tensors(child, f"{prefix}{name}.")
    return found


def _architecture(tensors: dict[str, Tensor]) -> Architecture:
    family: Family = "adm" if "out_conv.weight" in tensors else "ve" if "map_noise.freqs" in tensors else "vp"

    def encoder(pattern: str) -> dict[int, Tensor]:
        matches = ((re.fullmatch(rf"enc\.(\d+)x\d+_{pattern}\.weight", name), t) for name, t in tensors.items())
        return dict(sorted(((int(match[1]), t) for match, t in matches if match), key=lambda item: -item[0]))

    ((size, stem),) = encoder("conv").items()
    embedding, noise_features = tensors["map_layer0.weight"].shape
    return Architecture(
        family,
        resolution=size,
        channels=stem.shape[1],
        classes=tensors["map_label.weight"].shape[1] if "map_label.weight" in tensors else 0,
        stem=len(stem),
        widths=tuple(map(len, encoder("block0.conv1").values())),
        blocks=sum(bool(re.fullmatch(rf"enc\.{size}x{size}_block\d+\.conv1\.weight", name)) for name in tensors),
        attention=tuple(encoder("block0.qkv")),
        noise_features=noise_features,
        embedding=embedding,
    )


def from_tensors(published: dict[str, Tensor], sigma_data: float = 0.5) -> tuple[EdmUNet, Preconditioner]:
    """Builds the network that the tensors of a checkpoint's `model` describe. Every tensor must be used."""
    arch = _architecture(published)
    with torch.random.fork_rng(devices=[]):  # the initial weights must not use up the caller's random numbers
        unet = EdmUNet(arch)
    state = {}
    for name, tensor in published.items():
        if name.endswith("resample_filter"):
            if not torch.equal(tensor[0, 0].float(), get_resample_filter(arch.family)):
                raise EvoSeedError(f"{name} is not the filter of the {arch.family.upper()} family")
        elif ".qkv." in name:  # stored as [head, channel, (q, k, v)], but fused attention needs q, k and v apart
            state[name] = tensor.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1)
        elif not name.startswith(("map_augment.", "map_noise.")):
            state[re.sub(r"dec\.\w+_aux_(norm|conv)", r"out_\1", name)] = tensor
    unet.load_state_dict(state)
    return unet, Preconditioner(arch, noise_frequencies(arch, published.get("map_noise.freqs")), sigma_data)


def read_checkpoint(path: Path) -> tuple[EdmUNet, Preconditioner]:
    """Returns the network in an EDM pickle, or refuses the file with the cause."""
    refuse_web_page(path)
    try:
        root = _read_network(path)
        if root.class_name != "EDMPrecond":
            raise EvoSeedError(f"its network is a {root.class_name}, and only EDMPrecond is supported")
        return from_tensors(_tensors(root._modules["model"]), float(root.sigma_data))
    except EvoSeedError as error:
        raise EvoSeedError(f"{path} is refused: {error}") from error
    except Exception as error:
        raise EvoSeedError(f"{path} is truncated or not an EDM checkpoint ({one_line(error)})") from error
