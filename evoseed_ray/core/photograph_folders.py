"""The folder that a job names as `starts`, and how it compares with the one that a run began with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from .errors import EvoSeedError
from .fingerprint import digest
from .image_folders import ImageSet, read_folder
from .images import Pixels, to_pixels
from .photographs import in_turn


@dataclass(frozen=True)
class PhotographFolder:
    """Photographs with a subfolder for each class. Without `images`, the folder is gone and only its list is left."""

    files: dict[str, str]  # the digest of each file, by its path inside the folder
    images: ImageSet | None = None

    @classmethod
    def read(cls, root: Path) -> PhotographFolder:
        images = read_folder(root)
        if loose := [name for name in images.files if "/" not in name]:
            raise EvoSeedError(f"starts: {loose[0]} has no label; put each photograph in a subfolder for its class")
        return cls(images.files, images)

    @property
    def digest(self) -> str:
        return digest(self.files)

    @cached_property
    def names(self) -> list[str]:
        return list(self.files)

    @cached_property
    def classes(self) -> list[str]:
        """The class of each photograph."""
        return [name.partition("/")[0] for name in self.files]

    @property
    def class_names(self) -> list[str]:
        return sorted(set(self.classes))

    def order(self, attacked: Collection[str]) -> list[int]:
        """Returns, for each index of an attack, the place of its photograph."""
        return in_turn(self.classes, attacked)

    def pixels(self, places: Sequence[int], shape: Sequence[int]) -> Pixels:
        if not self.images:
            raise EvoSeedError(
                f"starts: the folder is gone, and the run has no seed for {self.names[places[0]]} yet; restore it"
            )
        return np.concatenate([to_pixels(batch) for batch in self.images.batches(places, shape)])

    def differences(self, stored: Mapping[str, str]) -> str:
        """Says how the folder differs from the `stored` list of files. The text is empty if it does not."""
        kinds = {
            "changed": [name for name, found in self.files.items() if stored.get(name, found) != found],
            "removed": [name for name in stored if name not in self.files],
            "added": [name for name in self.files if name not in stored],
        }
        return "; ".join(f"{len(names):,} {kind}, such as {names[0]}" for kind, names in kinds.items() if names)
