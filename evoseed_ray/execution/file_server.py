"""The driver's side of file transfer. It offers the user's files to workers, and downloads weights for them."""

import hashlib
import os
import socket
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.references import FILE, Reference
from evoseed_ray.models.downloads import DownloadFailed, Source, fetch_hub_folder, fetch_source

from .file_selection import count_other_files, entry_of, files_of, listed_files


@dataclass(frozen=True, slots=True)
class FileInfo:
    """One version of one file. Two that are equal are the same file on the same machine, with the same content."""

    path: Path
    size: int
    mode: int
    version: tuple[str | int, ...]

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        version = socket.gethostname(), status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        return cls(path, status.st_size, status.st_mode & 0o777, version)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class FileBundle:
    """The files that the driver has for one reference."""

    ref: Reference
    entry: Path
    files: tuple[FileInfo, ...]
    other_files: int = 0  # in a folder of images


@dataclass(frozen=True, slots=True)
class Piece:
    """A range of bytes in a file."""

    file: FileInfo
    offset: int
    length: int


def _cache_roots() -> tuple[Path, Path]:
    """Returns our cache and PyTorch's, which holds Inception. The driver cannot ask PyTorch, as it never imports it."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    return cache_folder(), Path(os.environ.get("TORCH_HOME", default)).expanduser()


@dataclass(frozen=True)
class CachePlace:
    """A place in the cache, written so that it holds on a machine whose cache is in another folder."""

    root: int
    name: Path

    @classmethod
    def of(cls, path: Path) -> Self:
        for number, root in enumerate(_cache_roots()):
            if path.is_relative_to(root):
                return cls(number, path.relative_to(root))
        return cls(0, Path("downloads", digest(str(path)), path.name))

    @property
    def path(self) -> Path:
        return _cache_roots()[self.root] / self.name


class FileServer:
    """Answers the workers' questions about files. Its methods are called from several threads at once."""

    def __init__(self, refs: Iterable[Reference], listed: Sequence[Path] = ()) -> None:
        self._refs, self._listed = list({ref.path: ref for ref in refs if ref.path}.values()), listed
        self._results: dict[Hashable, Future[Any]] = {}
        self._lock = threading.Lock()

    def _shared[Value](self, key: Hashable, compute: Callable[[], Value], remember: bool = False) -> Value:
        """Workers that ask the same thing at the same time share one result, or one failure."""
        with self._lock:
            first = key not in self._results
            future = self._results.setdefault(key, Future())
        if first:
            try:
                future.set_result(compute())
            except Exception as error:
                future.set_exception(error)
            if future.exception() or not remember:
                del self._results[key]
        return future.result()

    def bundles(self) -> list[FileBundle]:
        """Lists the files as they are now. A reference that this machine does not have is left to the workers."""

        def bundle(ref: Reference) -> FileBundle:
            paths = files_of(ref) + (listed_files(self._listed) if ref.kind == FILE else [])
            return FileBundle(ref, entry_of(ref), tuple(map(FileInfo.of, sorted(set(paths)))), count_other_files(ref))

        return self._shared("bundles", lambda: [bundle(ref) for ref in self._refs if entry_of(ref).exists()])

    def digests(self, files: Sequence[FileInfo]) -> list[str]:
        return [self._shared(file, file.digest, remember=True) for file in files]

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        contents = []
        for piece in pieces:
            with piece.file.path.open("rb") as file:
                file.seek(piece.offset)
                contents.append(file.read(piece.length))
            if FileInfo.of(piece.file.path) != piece.file:
                raise DownloadFailed(f"{piece.file.path} changed while it was being sent to a worker")
        return contents

    def download(self, source: Source, place: CachePlace) -> FileInfo:
        return FileInfo.of(self._shared(place, partial(fetch_source, source, place.path)))

    def hub_folder(self, repository: str) -> FileBundle:
        """The answer is remembered, so that a worker that joins late gets the same commit as the others."""
        folder = self._shared(("hub", repository), partial(fetch_hub_folder, repository), remember=True)
        ref = Reference(repository, "hub", repository, folder)
        return FileBundle(ref, folder, tuple(map(FileInfo.of, files_of(ref))))
