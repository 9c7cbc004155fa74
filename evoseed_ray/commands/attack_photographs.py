"""The photographs of `attack()`: a folder, or a batch of images with labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from PIL import Image

from evoseed_ray.core.class_matching import Names, select
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.image_folders import ImageSet, from_pictures
from evoseed_ray.core.images import Pixels, to_pixels
from evoseed_ray.core.log import log
from evoseed_ray.core.photograph_classes import folder_labels
from evoseed_ray.core.photograph_folders import PhotographFolder
from evoseed_ray.core.photographs import PhotographStart, in_turn
from evoseed_ray.core.specs import Search
from evoseed_ray.engine.model_checks import CheckedPair, drawn_classes
from evoseed_ray.engine.photographs import check_accuracy, find_seeds

from .photographs import CHECKED_IMAGES


def _picture(image: Any, place: int) -> Image.Image:
    """Takes C×H×W, H×W×C or H×W, with integers from 0 to 255 or floats from 0 to 1."""
    if isinstance(image, Image.Image):
        return image
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    array = np.asarray(image)
    array = array[None] if array.ndim == 2 else array
    layouts = [array, array.transpose(2, 0, 1)] if array.ndim == 3 else []
    fitting = [one for one in layouts if one.shape[0] in (1, 3) and min(one.shape[1:]) > 3]
    if not fitting or array.dtype.kind not in "iuf":
        raise EvoSeedError(
            f"images[{place}] has the shape {np.shape(image)} and the type {array.dtype}; images must be a batch of "
            "numbers, N×C×H×W or N×H×W×C with 1 or 3 channels, or a list of Pillow images"
        )
    white, slack = (1, 1e-3) if array.dtype.kind == "f" else (255, 0)
    if not -slack <= array.min() <= array.max() <= white + slack:
        raise EvoSeedError(
            f"images[{place}] spans {array.min():.3g} to {array.max():.3g}, but floats must be from 0 to 1 and "
            "integers from 0 to 255; give the images as they were before any normalisation"
        )
    pixels = to_pixels(fitting[0].astype(np.float32) / np.float32(white))
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _label(label: Any, names: Names) -> int:
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if isinstance(label, Integral) and 0 <= int(label) < len(names):
        return int(label)
    if isinstance(label, str) and len(found := select([label], names)) == 1:
        return found[0]
    raise EvoSeedError(f"labels: {label!r:.40} is not the name of a class, or an index from 0 to {len(names) - 1}")


@dataclass(frozen=True)
class Chosen:
    """The photographs that will be attacked, at the generator's size."""

    names: list[str]
    labels: list[int]
    pixels: Pixels

    def check_accuracy(self, pair: CheckedPair) -> None:
        sample = in_turn(self.labels, set(self.labels))[:CHECKED_IMAGES]
        check_accuracy(pair, self.pixels[sample], [self.labels[place] for place in sample])

    def starts(self, pair: CheckedPair, search: Search) -> list[PhotographStart]:
        seeds, size = [], pair.generator.batch
        for at in range(0, len(self.labels), size):
            seeds += find_seeds(pair, search, self.pixels[at : at + size], self.labels[at : at + size])
        return [PhotographStart(*start) for start in zip(self.names, self.labels, seeds, strict=True)]


def from_folder(folder: PhotographFolder, pair: CheckedPair, search: Search, most: int | None) -> Chosen:
    drawn = drawn_classes(pair.generator, pair.generator.dataset or pair.classifier.dataset)
    labels = folder_labels(folder.class_names, pair.labels.names, drawn, pair.labels.attacked, search)
    places = folder.order(labels)[:most]
    names = [folder.names[place] for place in places]
    return Chosen(names, [labels[folder.classes[place]] for place in places], folder.pixels(places, pair.image_shape))


def read_batch(images: Any, labels: Any) -> ImageSet:
    """Checks the caller's images, before any model is loaded."""
    for name, given in (("images", images), ("labels", labels)):
        is_batch = getattr(given, "ndim", 0) > 0 or (isinstance(given, Sequence) and not isinstance(given, str))
        if not is_batch:
            raise EvoSeedError(
                f"{name} must be a list, an array or a tensor, with one entry per image, not {type(given).__name__}. "
                "For a folder, use starts=FOLDER"
            )
    if len(images) != len(labels) or not len(images):
        raise EvoSeedError(
            f"images has {len(images)} entries and labels has {len(labels)}, but each image needs one label. "
            "For a single image, write images=[image]"
        )
    return from_pictures([_picture(image, place) for place, image in enumerate(images)])


def from_batch(images: ImageSet, given: Any, pair: CheckedPair, search: Search, most: int | None) -> Chosen:
    """The images are chosen one of each class in turn, and then keep the order of the batch."""
    labels = [_label(label, pair.labels.names) for label in given]
    if left_out := [label for label in labels if label not in pair.labels.attacked]:
        if not search.classes and (undrawn := set(left_out) - {pair.labels.target}):
            name = pair.labels.names[min(undrawn)]
            raise EvoSeedError(f"labels: the generator does not draw {name!r}; name the shared ones under classes")
        log.info(f"{len(left_out):,} images are left out, because of the settings classes and target")
    places = sorted(in_turn(labels, pair.labels.attacked)[:most])
    if not places:
        raise EvoSeedError("no image shows a class that is attacked; check the settings classes and target")
    pixels = to_pixels(images.images(places, pair.image_shape))
    return Chosen([f"images[{place}]" for place in places], [labels[place] for place in places], pixels)
