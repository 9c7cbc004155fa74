"""Finds a classifier's scores in whatever it returns: a tensor, an array, or a tuple, list or dict that holds one."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError

Keys = tuple[str | int, ...]  # the way from the output to one of its members, such as ("heads", 0)
Table = Tensor | list[str]  # one row of numbers per image, or one class name per image


class WrongRowCount(EvoSeedError):
    """The output does not have one row per image. The model may work with another batch size."""


def _members(output: Any) -> dict[Any, Any]:
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return {}


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and all(map(np.isscalar, value))


def _array(value: Any, count: int) -> Table | None:
    """Returns the numbers or the names that `value` consists of. Returns None for a container of anything else."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple):
        per_image = isinstance(value, list) and len(value) == count
        if any(isinstance(item, Tensor) for item in value):
            alike = all(isinstance(item, Tensor) and item.ndim <= 1 and item.shape == value[0].shape for item in value)
            return torch.stack(value) if per_image and alike else None
        if not all(map(_is_row, value) if per_image and _is_row(value[0]) else map(np.isscalar, value)):
            return None
        if (
            len(set(map(np.shape, value))) > 1
            or len({isinstance(one, str) for one in np.array(value, object).flat}) > 1
        ):
            return None  # rows of different lengths, or names beside numbers
    elif not isinstance(value, Number | str) and not hasattr(value, "__array__"):
        return None
    array = np.array(value)
    if array.dtype.kind in "UO" and array.size and all(isinstance(item, str) for item in array.flat):
        return [str(item) for item in array.flat]
    if array.dtype.kind not in "fiub":
        return None
    return torch.from_numpy(array if array.dtype.kind == "f" else array.astype(np.int64))


def _table(value: Any, count: int) -> Table | None:
    """Axes of size one are dropped, as in N×K×1×1. The axis that `squeeze()` took from a batch of one is put back."""
    array = _array(value, count)
    if not isinstance(array, Tensor):
        return array if array and len(array) == count else None
    if count == 1 and array.ndim <= 1:
        array = array.reshape(1, -1)
    if array.ndim == 0 or len(array) != count or not array.numel() or sum(size > 1 for size in array.shape[1:]) > 1:
        return None
    return array.reshape(count, -1)


def _tables(output: Any, count: int, keys: Keys = ()) -> Iterator[tuple[Keys, Table]]:
    if (table := _table(output, count)) is not None:
        yield keys, table
    elif _array(output, count) is None:
        for key, member in _members(output).items():
            yield from _tables(member, count, (*keys, key))


def _describe(output: Any) -> str:
    if hasattr(output, "shape"):
        return f"an array of shape {'×'.join(map(str, output.shape)) or '()'}"
    members = [f"{key}: {_describe(member)}" for key, member in list(_members(output).items())[:4]]
    return f"a {type(output).__name__}" + (f" ({', '.join(members)})" if members else "")


def _member(output: Any, keys: Keys) -> Any:
    for key in keys:
        members = {str(name): member for name, member in _members(output).items()}
        if str(key) in members:
            output = members[str(key)]
        elif hasattr(output, str(key)):  # a field of a named tuple, or a property
            output = getattr(output, str(key))
        elif re.fullmatch(r"-[1-9]\d*", str(key)) and -int(key) <= len(members):
            output = list(members.values())[int(key)]
        else:
            raise EvoSeedError(f"the classifier returned {_describe(output)}, which has no member {key!r} (output_key)")
    return output


def read_member(output: Any, keys: Keys, count: int) -> Table:
    """Returns the member that `keys` leads to, with one row for each of `count` images."""
    member = _member(output, keys)
    if (table := _table(member, count)) is None:
        raise WrongRowCount(
            f"the classifier returned {_describe(member)} for {count} images, not N×K scores, N scores or N labels"
        )
    return table


def find_member(output: Any, count: int, classes: int | None) -> Keys:
    """Returns the way to the scores, if it is clear which member they are. `classes` is their expected number."""
    if (isinstance(output, Mapping) and "logits" in output) or getattr(output, "logits", None) is not None:
        return ("logits",)
    tables = dict(_tables(output, count))
    scores = {keys: table for keys, table in tables.items() if isinstance(table, Tensor) and table.is_floating_point()}
    indices = [keys for keys in tables if keys not in scores]
    for keys in indices:
        shape = getattr(tables[keys], "shape", (count, 1))
        if scores and all(table.shape == shape for table in scores.values()):
            raise EvoSeedError(
                f"the classifier returned {_describe(output)}, which looks like its top classes with their scores. "
                "Return the scores of all classes, choose a member with output_key, "
                "or return only the best class and set outputs: labels"
            )
    candidates: Mapping[Keys, Table] = scores or tables
    fitting = {keys: table for keys, table in scores.items() if max(2, table.shape[1]) == classes}
    if len(scores) > 1 and fitting:
        candidates = fitting
    first = next(iter(candidates), ())
    if all(keys == first or (scores and torch.equal(scores[keys], scores[first])) for keys in candidates):
        return first
    choices = " or ".join(".".join(map(str, keys)) for keys in candidates)
    raise EvoSeedError(
        f"the classifier returned {_describe(output)}, and it is not clear which member holds the scores; "
        f"set output_key to {choices}"
    )
