"""Keeps a worker's classifiers, judges and feature extractors loaded, within a memory budget."""

import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from evoseed_ray.core.errors import is_caused_by
from evoseed_ray.models.backends.devices import Backend


@dataclass(frozen=True)
class _Entry:
    """A loaded model, and the growth of the device's memory use while it was loaded."""

    model: Any
    get_weight_bytes: Callable[[Any], int]
    loaded_bytes: int

    @property
    def size(self) -> int:
        """A function shows its weights after its first call, and an ONNX session never does."""
        return self.get_weight_bytes(self.model) or self.loaded_bytes


class ModelCache:
    """Before a model is loaded, the least recently used ones are evicted until the rest fit `budget_bytes`.

    Models that were used since `begin_use` stay whatever their size, as a classifier and its surrogates must.
    `on_eviction` must drop other references to evicted models.
    """

    def __init__(self, backend: Backend, on_eviction: Callable[[], None]) -> None:
        self._backend, self._on_eviction = backend, on_eviction
        self.budget_bytes = backend.get_model_budget()
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used first
        self._keys_in_use: set[Hashable] = set()

    def begin_use(self) -> None:
        self._keys_in_use = set()

    def get_models(self, in_use: bool) -> dict[Hashable, Any]:
        return {key: entry.model for key, entry in self._entries.items() if (key in self._keys_in_use) == in_use}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def _get_total_bytes(self) -> int:
        return sum(entry.size for entry in self._entries.values())

    def needs_eviction(self, key: Hashable) -> bool:
        """Whether `get_or_load` of `key` would evict another model."""
        return key not in self._entries and self._get_total_bytes() > self.budget_bytes

    def get_or_load[Model](
        self, key: Hashable, load: Callable[[], Model], get_weight_bytes: Callable[[Model], int]
    ) -> Model:
        if key not in self._entries:
            for old_key in list(self._entries):
                if old_key not in self._keys_in_use and self.needs_eviction(key):
                    self.evict(old_key)
            used_bytes = self._backend.get_used_bytes()
            model = self.load_with_eviction(load)
            self._entries[key] = _Entry(model, get_weight_bytes, max(0, self._backend.get_used_bytes() - used_bytes))
        self._entries[key] = self._entries.pop(key)
        self._keys_in_use.add(key)
        return self._entries[key].model

    def load_with_eviction[Model](self, load: Callable[[], Model]) -> Model:
        """Return `load()`. If that runs out of memory, evict every model and try once more."""
        try:
            return load()
        except Exception as error:
            if not (self._entries and is_caused_by(error, torch.OutOfMemoryError)):
                raise
        self.evict(*self._entries)  # outside `except`, because the traceback holds the tensors
        return load()

    def evict(self, *keys: Hashable) -> None:
        for key in keys:
            del self._entries[key]
        self._on_eviction()
        gc.collect()  # a classifier refers to itself through its bound methods
