"""Reads PyTorch's files as tensors and plain data, and runs none of the code that they may name.

PyTorch's safe loader (`weights_only=True`) reads only zip files. Published weights from before 2020, and every tensor
inside an ordinary pickle, have the older format, which is read here.
"""

import codecs
import io
import pickle
import re
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError, one_line

_SCALAR: Any = np.float64(0).__reduce__()[0]
# Training scripts save their scores and arguments beside the weights.
_TRAINING_RECORDS: list[Any] = [
    *(Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),
    *(type(np.dtype(kind)) for kind in ("float64", "float32", "int64")),
]
_STORAGE_TYPES = {
    f"torch.{name}Storage": getattr(torch, dtype)
    for name, dtype in {
        **{name: name.lower() for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Bool")},
        **{"Byte": "uint8", "Char": "int8"},
    }.items()
}
# What a pickle of weights may call. A storage is read as a flat tensor.
SAFE_FUNCTIONS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "__builtin__.set": set,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray.scalar": _SCALAR,
    "numpy._core.multiarray.scalar": _SCALAR,
    "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],  # how protocol 2 writes bytes
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_tensor_v2": lambda flat, offset, size, stride, *_: flat.as_strided(size, stride, offset),
}


class RefusedGlobal(pickle.UnpicklingError):
    """Its text is the name of a function or class that is not known to be safe."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BufferedIOBase, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        """Returns a new object each time, because a pickle may set attributes on whatever it is given."""
        if (full_name := f"{module}.{name}") in _STORAGE_TYPES:
            return _STORAGE_TYPES[full_name]
        if full_name == "argparse.Namespace":
            return type(name, (Namespace,), {})
        if full_name not in SAFE_FUNCTIONS:
            raise RefusedGlobal(full_name)
        return lambda *args: SAFE_FUNCTIONS[full_name](*args)

    def persistent_load(self, description: Any) -> Tensor:
        _, dtype, key, _device, length, _view = description
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def read_old_format(file: io.BufferedIOBase) -> Any:
    """The file has five pickles: three headers, the content, and the keys of its storages. Their values follow."""
    storages: dict[str, Tensor] = {}
    *_, content, keys = [_Unpickler(file, storages).load() for _ in range(5)]
    for key in keys:
        flat = storages.pop(key)
        if int.from_bytes(file.read(8), "little") != len(flat):
            raise EOFError("a tensor does not have its stated length")
        if len(flat) and file.readinto(flat.view(torch.uint8).numpy()) != flat.nbytes:
            raise EOFError("the file ends inside a tensor")
    if storages:
        raise EOFError("a tensor has no values")
    return content


def _read_zip(file: io.BufferedReader) -> Any:
    try:
        with torch.serialization.safe_globals(_TRAINING_RECORDS):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if found := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error)):
            raise RefusedGlobal(found[1] or found[2]) from error
        raise


def read_weights(path: Path) -> Any:
    """Reads a downloaded file. An error tells a damaged file, which a new download can replace, from a refused one."""
    try:
        with path.open("rb") as file:
            return _read_zip(file) if file.peek().startswith(b"PK") else read_old_format(file)
    except RefusedGlobal as name:
        raise EvoSeedError(
            f"{path} holds {name}, which is refused because it might run code. Downloading the file again will not "
            "help. If you trust it, read it with torch.load(weights_only=False) and save only its weights under the "
            "same name"
        ) from name
    except Exception as error:
        raise EvoSeedError(
            f"{path} is truncated or not a checkpoint; delete it to download it again ({one_line(error)})"
        ) from error
