"""Turns images in [0, 1] into a classifier's input, by declared settings or by a library's own preprocessing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.log import log

from .backends.constants import get_constant

Size = int | Sequence[int]
PerChannel = float | Sequence[float]
MAX_LEVELS = 1.0  # of 255, as a root mean square. Rounding to 8 bits inside the library causes about 0.4.


def sides(size: Size) -> tuple[int, int]:
    """Returns the height and the width. One number means a square."""
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def per_channel(values: PerChannel, channels: int) -> list[float]:
    """Repeats a single value for each channel."""
    if np.size(values) not in (1, channels):
        raise EvoSeedError(f"mean and std need one value each, or one for each of the {channels} channels")
    return np.broadcast_to(values, channels).astype(float).tolist()


def resize(images: Tensor, size: Size, interpolation: str) -> Tensor:
    if sides(size) == images.shape[2:]:
        return images
    return F.interpolate(images, sides(size), mode=interpolation, antialias=True).clamp(0, 1)


def normalise(images: Tensor, mean: PerChannel | None, std: PerChannel | None) -> Tensor:
    """Three means turn a grey image into a colour one. The result is a copy, which the model may write on."""
    shift, scale = (
        get_constant(tuple(np.ravel(default if value is None else value).tolist()), torch.float32, images.device).view(
            -1, 1, 1
        )
        for value, default in ((mean, 0.0), (std, 1.0))
    )
    if len({images.shape[1], len(shift), len(scale)} - {1}) > 1:
        raise EvoSeedError(f"mean and std need one value each, or one for each of the {images.shape[1]} channels")
    return ((images - shift) / scale).contiguous()


class LibraryPreprocessing:
    """Gives a model what its own library would give it.

    `on_pictures` is the library's usual way, from a list of Pillow images, and it counts as the truth. `on_tensors`
    is its way for a batch of floats in [0, 1], which stays on the device and has gradients. That one is used for
    each shape of image on which a comparison shows that the two agree.
    """

    def __init__(
        self,
        name: str,
        on_pictures: Callable[[list[Any]], Tensor],
        on_tensors: Callable[[Tensor], Tensor],
        channels: int,
        device: torch.device,
    ) -> None:
        self._name, self._on_pictures, self._on_tensors, self._channels = name, on_pictures, on_tensors, channels
        self._ranges: dict[tuple[int, ...], tuple[Tensor, Tensor] | None] = {}
        self._compare((channels, 64, 64), device)

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[1] == 1:
            images = images.expand(-1, self._channels, -1, -1)
        shape = tuple(images.shape[1:])
        with torch.autocast(images.device.type, enabled=False):
            if shape not in self._ranges:
                self._ranges[shape] = self._compare(shape, images.device)
                if not self._ranges[shape]:
                    log.info(f"{self._name} has preprocessing that works only on the CPU, which is slower")
            if limits := self._ranges[shape]:
                # Bicubic resizing overshoots at sharp edges, and the library's 8-bit pictures cut that off.
                return self._on_tensors(images).clamp(*limits).contiguous()
            return self._through_pictures(images)

    def _through_pictures(self, images: Tensor) -> Tensor:
        from PIL import Image

        pixels = (images.detach() * 255).round().clamp(0, 255).byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
        return self._on_pictures([Image.fromarray(one) for one in pixels]).float().to(images.device)

    def _compare(self, shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor] | None:
        """Returns the lowest and the highest value of each channel if the two ways agree, and otherwise None."""
        # Noise shows a shift by one pixel, another filter and another order of channels.
        noise = torch.from_numpy(np.random.RandomState(0).randint(64, 192, (1, *shape))).to(device) / 255
        try:
            right = self._through_pictures(torch.cat([noise, torch.zeros_like(noise), torch.ones_like(noise)]))
        except Exception as error:
            raise EvoSeedError(
                f"the preprocessing of {self._name} fails on images of {'×'.join(map(str, shape))}: {one_line(error)}"
            ) from error
        if right.ndim != 4:
            raise EvoSeedError(f"the preprocessing of {self._name} gives no N×C×H×W images, so it is not supported")
        low, high = right.amin((0, 2, 3)).view(-1, 1, 1), right.amax((0, 2, 3)).view(-1, 1, 1)
        try:
            found = self._on_tensors(noise)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # some processors take only Pillow images
            return None
        if found.shape != right[:1].shape or found.device != right.device:
            return None
        levels = 255 * ((found - right[:1]) / (high - low).clamp(min=1e-6)).square().mean().sqrt()
        return (low, high) if levels <= MAX_LEVELS else None
