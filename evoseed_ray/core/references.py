"""A reference names a model, a strategy or a set of images. It is parsed once, when the job is read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .errors import EvoSeedError

FILE, MODULE, BUILT_IN, LIVE, IMAGES = "file", "module", "built-in", "live", "images"


@dataclass(frozen=True)
class Reference:
    """What a job's text, such as `edm:net.pkl` or `models.py:build`, stands for."""

    text: str  # as it was written, but without the secrets of a URL; this is what is stored
    kind: str  # FILE, MODULE, BUILT_IN, LIVE, IMAGES, or the kind of a model adapter
    target: str = field(default="", repr=False)  # the name of a function, a hub id, or a whole URL with its secrets
    path: Path | None = None  # the user's file or folder, as an absolute path
    folder: Path | None = None  # where that path started, if it was written as a relative one
    url_digest: str | None = None  # names the download of a URL in the cache, also where its secrets are not known
    runs_code: bool = False  # whether loading it runs code that the reference chose

    @property
    def source(self) -> str:
        """The path of the user's file or folder if there is one, and otherwise the hub id or the URL."""
        return str(self.existing_path()) if self.path else self.target

    def existing_path(self) -> Path:
        assert self.path
        if not self.path.exists():
            raise EvoSeedError(f"no such file: {self.path}")
        return self.path


def find_path(written: str, folders: Sequence[Path]) -> tuple[Path, Path | None]:
    """Returns the absolute path, and the first of `folders` that has it. If none has it, the first one is used."""
    path = Path(written).expanduser()
    if path.is_absolute():
        return path, None
    folder = next((folder for folder in folders if (folder / path).exists()), folders[0])
    return folder / path, folder


def parse_code(text: str, folders: Sequence[Path]) -> Reference | None:
    """Parses FILE.py:NAME or MODULE:NAME. Returns None for any other form."""
    if "://" in text or not re.fullmatch(r"(.+\.py|[\w.]+):[A-Za-z_]\w*", text):
        return None
    source, _, name = text.rpartition(":")
    if source.endswith(".py"):
        return Reference(text, FILE, name, *find_path(source, folders), runs_code=True)
    return Reference(text, MODULE, name, runs_code=True)


def parse_images(text: str, folders: Sequence[Path]) -> Reference:
    """Parses the name of a set of real images: `cifar10`, or a folder."""
    if text == "cifar10":
        return Reference(text, BUILT_IN, text)
    if "://" in text:
        raise EvoSeedError(f"{text} is a URL, but reference images must be in a folder; download them first")
    return Reference(text, IMAGES, text, *find_path(text, folders))


def default_names(texts: Sequence[str]) -> list[str]:
    """Names references for tables and reports. An absolute path is cut to the last parts that tell it from the rest."""

    def shortened(text: str, parts: int) -> str:
        match = re.fullmatch(r"(\w+:)?(/(?!/).*)", text)
        if not match:
            return text
        path = Path(match[2])
        path = path.relative_to(Path.home() if path.is_relative_to(Path.home()) else "/")
        return (match[1] or "") + "/".join(path.parts[-parts:])

    def name(text: str) -> str:
        for parts in range(2, 2 + text.count("/")):
            if all(shortened(other, parts) != shortened(text, parts) for other in texts if other != text):
                return shortened(text, parts)
        return shortened(text, 1 + text.count("/"))

    return [name(text) for text in texts]
