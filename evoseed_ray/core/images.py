"""Converts C×H×W images to and from PNG. Pillow is imported on use, so that the engine runs without it."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]


def to_pixels(image: Floats) -> Pixels:
    return np.rint(image * 255).astype(np.uint8)


def to_png(pixels: Pixels) -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def from_picture(picture: Any) -> Floats:
    """Converts an 8-bit Pillow image to floats in [0, 1]."""
    return np.atleast_3d(np.asarray(picture, np.float32)).transpose(2, 0, 1) / np.float32(255)


def from_png(png: bytes) -> Floats:
    from PIL import Image

    return from_picture(Image.open(io.BytesIO(png)))
