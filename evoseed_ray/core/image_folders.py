"""Reads a folder of real images, which has one subfolder for each class. It needs Pillow, but not torch."""

import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .errors import EvoSeedError, one_line
from .images import Floats, from_picture
from .log import log

PICTURES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".pfm"),
}
# Pillow also knows formats for which it starts another program, and a file's name does not show its format.
_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM")
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
BATCH_BYTES = 32 << 20


@dataclass(frozen=True)
class ImageSet:
    """Labelled images, each of which is read only when it is needed."""

    class_names: tuple[str, ...]  # images that are in no subfolder have the class ""
    labels: list[int]
    open: Callable[[int], Image.Image]  # returns an upright picture of 8 bits, in grey or RGB
    digest: str  # changes with the pixels and the classes
    files: dict[str, str] = field(default_factory=dict)  # of a folder: each image's relative path, and its digest

    def images(self, indices: Sequence[int], shape: Sequence[int]) -> Floats:
        """Returns N×C×H×W floats in [0, 1]. Each image is cropped about its centre and resized to `shape`."""
        images = np.empty((len(indices), *shape), np.float32)
        for row, index in enumerate(indices):
            picture = self.open(index).convert("L" if shape[0] == 1 else "RGB")
            images[row] = from_picture(ImageOps.fit(picture, (shape[2], shape[1])))
        return images

    def batches(self, indices: Sequence[int], shape: Sequence[int], limit: int = 256) -> Iterator[Floats]:
        """Yields the same as `images`, in parts whose memory is bounded at any image size."""
        size = max(1, min(limit, BATCH_BYTES // (4 * int(np.prod(shape)))))
        return (self.images(indices[at : at + size], shape) for at in range(0, len(indices), size))


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode == "F" or picture.mode.startswith("I")


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would cut deep values off at 255, and show the colour under a transparent pixel."""
    deep_format = picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM")
    picture = ImageOps.exif_transpose(picture)
    if _is_deep(picture):
        values = np.asarray(picture, np.float32)
        # These files do not say which value is white, so it is the smallest usual one that fits.
        whites = (65535,) if deep_format else (1, 255, 65535) if picture.mode == "F" else (255, 65535)
        white = next((white for white in whites if -0.1 * white <= values.min() <= values.max() <= 1.1 * white), None)
        if white is None:
            raise ValueError(f"its values span {values.min():.3g} to {values.max():.3g}")
        return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "L" else picture.convert("RGB")


def _open(file: Path | io.BytesIO) -> Image.Image:
    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _walk(root: Path, folder: Path, above: tuple[Path, ...], skipped: dict[str, list[Path]]) -> Iterator[Path]:
    """Follows links. `above` holds the real places of the folders that the walk is inside."""
    try:
        entries = sorted((folder / path.name, path.is_dir(), path.is_file()) for path in (root / folder).iterdir())
    except OSError:
        skipped["unreadable"].append(folder)
        return
    for relative, is_folder, is_file in entries:
        path = root / relative
        if relative.name.startswith((".", "__MACOSX")):
            skipped["hidden"].append(relative)
        elif is_folder:
            if any(place.is_relative_to(path.resolve()) for place in above):
                skipped["linked in a circle"].append(relative)
            else:
                yield from _walk(root, relative, (*above, path.resolve()), skipped)
        elif not is_file:
            skipped["linked to nothing" if path.is_symlink() else "not an image"].append(relative)
        elif path.suffix.lower() in PICTURES:
            yield relative
        else:
            skipped["not an image"].append(relative)


def _class_of(file: Path) -> str:
    return file.parts[0] if len(file.parts) > 1 else ""


def _written(file: Path) -> str:
    """Returns a path as text that a table can hold, even if its bytes are not UTF-8."""
    return os.fsencode(file.as_posix()).decode(errors="backslashreplace")


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def from_pictures(pictures: Sequence[Image.Image]) -> ImageSet:
    """Makes a set without classes from pictures in memory, which are converted as the files of a folder are."""
    try:
        converted = [_eight_bit(picture) for picture in pictures]
    except _UNREADABLE as error:
        raise EvoSeedError(f"cannot read one of the images: {one_line(error)}") from error
    digests = "".join(file_digest(picture.tobytes()) for picture in converted)
    return ImageSet(("",), [0] * len(converted), converted.__getitem__, file_digest(digests.encode()))


def _spread(files: list[Path], per_class: int) -> list[Path]:
    by_class = defaultdict(list)
    for file in files:
        by_class[_class_of(file)].append(file)
    return [file for group in by_class.values() for file in group[:: -(-len(group) // per_class)]]


def read_folder(root: Path, per_class: int | None = None) -> ImageSet:
    """Reads all images, or at most `per_class` of each class. The log says how many files were skipped, and why.

    The classes are in the order of torchvision's ImageFolder, so "10" comes before "2".
    """
    skipped: dict[str, list[Path]] = defaultdict(list)
    found = list(_walk(root, Path(), (root.resolve(),), skipped)) if root.is_dir() else []
    files, digests, sha = [], {}, hashlib.sha256()
    for file in _spread(found, per_class) if per_class else found:
        try:
            content = (root / file).read_bytes()
            picture = _open(io.BytesIO(content))
            picture.draft(None, (8, 8))  # a JPEG then decodes several times faster, and damage still shows
            converted = _is_deep(picture) or picture.has_transparency_data
            _eight_bit(picture)
        except _UNREADABLE:
            skipped["unreadable"].append(file)
            continue
        files.append(file)
        digests[_written(file)] = file_digest(content)
        sha.update(os.fsencode(_class_of(file)) + content + b"converted to 8 bits on white" * converted)
    counts = "; ".join(f"{len(paths):,} {reason}, such as {paths[0]}" for reason, paths in skipped.items())
    note = f"skipped {sum(map(len, skipped.values())):,} of the files in {root} ({counts})"
    if len(files) < 2:
        raise EvoSeedError(f"{root} is not a folder with two or more images" + (f"; {note}" if skipped else ""))
    if skipped:
        log.warning(note)
    names = {name: label for label, name in enumerate(sorted(set(map(_class_of, files))))}

    def open_image(index: int) -> Image.Image:
        try:
            content = (root / files[index]).read_bytes()
            if file_digest(content) != digests[_written(files[index])]:
                raise ValueError("it has changed since the folder was read")
            with _open(io.BytesIO(content)) as picture:
                return _eight_bit(picture)
        except _UNREADABLE as error:
            raise EvoSeedError(f"cannot read the image {root / files[index]}: {one_line(error)}") from error

    labels = [names[_class_of(file)] for file in files]
    return ImageSet(tuple(names), labels, open_image, sha.hexdigest()[:16], digests)
