"""The worker's side of file transfer. It fetches the files that its node lacks, or has in another version."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Concatenate, Protocol

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.errors import one_line
from evoseed_ray.core.log import log
from evoseed_ray.models.downloads import DownloadFailed, Source, cached, cached_hub_folder

from .file_selection import entry_of, files_of
from .file_server import CachePlace, FileBundle, FileInfo, FileServer, Piece

MESSAGE_BYTES = 8 << 20  # no more than this of a file is in a worker's memory at once
MAX_NAMES_LOGGED = 20


class Ask(Protocol):
    """Calls a method of the driver's file server, and returns its result."""

    def __call__[**Arguments, Value](
        self,
        method: Callable[Concatenate[FileServer, Arguments], Value],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Value: ...


def _messages(files: Iterable[FileInfo]) -> Iterator[list[Piece]]:
    """Splits large files, and puts small files together."""
    message, size = list[Piece](), 0
    for file in files:
        for offset in range(0, file.size or 1, MESSAGE_BYTES):
            piece = Piece(file, offset, min(MESSAGE_BYTES, file.size - offset))
            if size + piece.length > MESSAGE_BYTES:
                yield message
                message, size = [], 0
            message.append(piece)
            size += piece.length
    if message:
        yield message


def _summary(files: Sequence[FileInfo], folder: Path) -> str:
    names = [str(file.path).removeprefix(f"{folder}{os.sep}") for file in files[:MAX_NAMES_LOGGED]]
    more = f" and {len(files) - len(names):,} more" * (len(files) > len(names))
    return f"{', '.join(names)}{more} ({sum(file.size for file in files) / 1e6:,.1f} MB)"


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DownloadFailed(f"could not copy a file from the driver to a worker: {one_line(error)}") from error


class FileReceiver:
    """Copies the user's files into the private folder `inbox`, and downloads into this node's cache."""

    def __init__(self, ask: Ask, inbox: Path) -> None:
        self._ask, self._inbox = ask, inbox
        self._digest = cache(FileInfo.digest)

    def _current(self, files: Sequence[FileInfo]) -> set[FileInfo]:
        """Returns those of the driver's files that this node has too, under the same path and with the same content."""
        own = {file: FileInfo.of(file.path) for file in files if os.access(file.path, os.R_OK)}
        unsure = [file for file in own if own[file] != file and own[file].size == file.size and file.path.is_file()]
        digests = dict(zip(unsure, self._ask(FileServer.digests, unsure) if unsure else (), strict=True))
        return {
            file for file in own if own[file] == file or (file in digests and digests[file] == self._digest(own[file]))
        }

    def _fetch(self, targets: Mapping[FileInfo, Path]) -> None:
        for pieces in _messages(targets):
            for piece, content in zip(pieces, self._ask(FileServer.read, pieces), strict=True):
                with targets[piece.file].open("ab" if piece.offset else "wb") as file:
                    file.write(content)

    def _in_inbox(self, path: Path) -> Path:
        """The inbox repeats the driver's folders, so that the relative paths between the files still hold."""
        return self._inbox.joinpath(*path.parts[1:])

    def _is_current(self, bundle: FileBundle, current: set[FileInfo]) -> bool:
        """A file that only this node has, such as an old module or one more image, also makes its copy another."""
        complete = len(current) == len(bundle.files) and entry_of(bundle.ref) == bundle.entry and bundle.entry.exists()
        return complete and set(files_of(bundle.ref)) <= {file.path for file in current}

    def receive(self) -> dict[Path, Path]:
        """Returns where the copy is, for the path of each reference whose files on this node are not the driver's."""
        copies = {}
        with _disk_errors():
            for bundle in self._ask(FileServer.bundles):
                current = self._current(bundle.files)
                if not self._is_current(bundle, current):
                    assert bundle.ref.path
                    self._copy(bundle, current)
                    copies[bundle.ref.path] = self._in_inbox(bundle.entry)
        return copies

    def _copy(self, bundle: FileBundle, current: set[FileInfo]) -> None:
        self._inbox.mkdir(0o700, exist_ok=True)
        folder = bundle.entry.parent if any(file.path == bundle.entry for file in bundle.files) else bundle.entry
        self._in_inbox(folder).mkdir(parents=True, exist_ok=True)
        targets = {file: target for file in bundle.files if not (target := self._in_inbox(file.path)).exists()}
        for file, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch(file.mode | 0o600)
            if file in current:
                shutil.copyfile(file.path, target)
        if sent := {file: target for file, target in targets.items() if file not in current}:
            self._fetch(sent)
            log.info(f"Sent to a worker, for {bundle.ref.text}: {_summary(list(sent), folder)}")
        if bundle.other_files:
            log.warning(f"skipped {bundle.other_files:,} of the files in {bundle.ref.text}, which are not images")

    def _cached(self, file: FileInfo, path: Path) -> Path:
        def make(unfinished: Path) -> None:
            log.info(f"Copying {path.name} ({file.size / 1e6:,.1f} MB) from the driver's cache to the workers")
            self._fetch({file: unfinished})

        return cached(path, make)

    def download(self, source: Source, path: Path) -> Path:
        """The driver is asked before the file is locked, because it may share this node's cache."""
        with _disk_errors():
            return self._cached(self._ask(FileServer.download, source, CachePlace.of(path)), path)

    def hub_folder(self, repository: str) -> Path:
        try:
            bundle = self._ask(FileServer.hub_folder, repository)
        except DownloadFailed:
            if own := cached_hub_folder(repository):  # a cache that was filled on the workers only
                return own
            raise
        with _disk_errors():
            if len(self._current(bundle.files)) == len(bundle.files):
                return bundle.entry
            folder = cache_folder() / "hub" / bundle.entry.name  # named after the commit
            for file in bundle.files:
                self._cached(file, folder / file.path.relative_to(bundle.entry))
            return folder
