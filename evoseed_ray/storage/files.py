"""Reads and writes whole files in a folder, on disk or on S3."""

import os
import random
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyarrow import NativeFile, fs

from evoseed_ray.core.atomic import replacing
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.redaction import hide_secrets

READ_ATTEMPTS = 20
_LOCK = ".evoseed-lock-"
STALE_LOCK_SECONDS = 30  # a lock is held for a moment, so an older one was left by a process that was killed


class Folder:
    """A folder that is named by a path or by a URI. `str()` of it never shows the secrets of the URI."""

    root: str

    def __init__(self, location: str | Path) -> None:
        if not str(location).strip():
            raise EvoSeedError("the name of the folder is empty; give a path or an s3:// URI")
        self.local = "://" not in str(location)
        self._uri = str(Path(location).expanduser().absolute()) if self.local else str(location)
        self.location = hide_secrets(self._uri).rstrip("/") or "/"
        try:
            self.files, root = (fs.LocalFileSystem(), self._uri) if self.local else fs.FileSystem.from_uri(self._uri)
        except (OSError, ValueError) as error:
            reason = str(error).replace(self._uri, self.location)
            raise EvoSeedError(f"cannot open {self}: {reason}") from None  # the cause would show the whole URI
        self.root = root.rstrip("/")
        self.local = isinstance(self.files, fs.LocalFileSystem)

    def __str__(self) -> str:
        return self.location

    def subfolder(self, name: str) -> Folder:
        path, mark, query = self._uri.partition("?") if "://" in self._uri else (self._uri, "", "")
        return Folder(f"{path.rstrip('/')}/{name}{mark}{query}")

    @contextmanager
    def _failing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = " ".join((getattr(error, "strerror", None) or str(error)).split())
            raise EvoSeedError(f"cannot {verb} {self.location}/{name}: {reason}") from error

    def read(self, name: str) -> bytes | None:
        """Returns the whole file, or None if there is no such file."""
        return self.read_with(name, lambda file: file.read())

    def read_with[T](self, name: str, read: Callable[[NativeFile], T]) -> T | None:
        """Returns what `read` makes of one version of the open file, or None if there is no such file.

        On S3, opening a file and reading each piece of it are separate requests, and the file may be replaced between
        them. So the result, or the error, counts only if the file still has the ETag that it had when it was opened.
        """
        path = f"{self.root}/{name}"

        def replaced(tag: bytes | None) -> bool:
            if self.local:  # an open file on a disk stays the same file
                return False
            with self.files.open_input_file(path) as file:
                return file.metadata().get("ETag") != tag

        with self._failing("read", name), suppress(FileNotFoundError):
            for _ in range(READ_ATTEMPTS):
                with self.files.open_input_file(path) as file:
                    tag = file.metadata().get("ETag")
                    try:
                        result = read(file)
                    except Exception:
                        if replaced(tag):
                            continue
                        raise
                if not replaced(tag):
                    return result
            raise OSError(f"it was replaced during each of {READ_ATTEMPTS} reads; try again later")
        return None

    def write(self, name: str, content: bytes | memoryview, *, durable: bool = True) -> None:
        """A reader sees the old file or the new one, whenever the writer dies. On S3 one upload does that."""
        with self._failing("write", name):
            if not self.local:
                with self.files.open_output_stream(f"{self.root}/{name}", compression=None) as file:
                    file.write(content)
                return
            with replacing(Path(self.root, name), uuid.uuid4().hex[:8]) as unfinished, unfinished.open("wb") as file:
                file.write(content)
                if durable:  # against a loss of power too
                    file.flush()
                    os.fsync(file.fileno())

    def delete(self, name: str) -> None:
        with self._failing("delete", name), suppress(FileNotFoundError):
            self.files.delete_file(f"{self.root}/{name}")

    def _entries(self, name: str = "") -> dict[str, fs.FileInfo]:
        with self._failing("list", name):
            entries = self.files.get_file_info(fs.FileSelector(f"{self.root}/{name}".rstrip("/"), allow_not_found=True))
        return {entry.base_name: entry for entry in sorted(entries, key=lambda entry: entry.base_name)}

    def listing(self, name: str = "") -> dict[str, fs.FileInfo]:
        """Returns what is in a subfolder by name, without the names that Parquet readers skip."""
        return {name: entry for name, entry in self._entries(name).items() if not name.startswith((".", "_"))}

    def contents(self) -> list[str]:
        """Returns the names that make a folder not empty. Hidden files and a new volume's lost+found do not."""
        return [name for name in self._entries() if not name.startswith(".") and name != "lost+found"]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lets one process at a time through, on disk and on S3 alike.

        A process writes a file of its own and then lists the folder. If two do so together, at least one of them sees
        the other's file, removes its own and tries again.
        """
        own = f"{_LOCK}{uuid.uuid4().hex}"
        try:
            while True:
                self.write(own, b"", durable=False)
                times = {name: file.mtime_ns for name, file in self._entries().items() if name.startswith(_LOCK)}
                now = times.pop(own, None)
                if now is not None and not times:
                    break
                self.delete(own)
                for name, written in times.items():
                    if now is not None and abs(now - written) > STALE_LOCK_SECONDS * 1e9:
                        self.delete(name)
                time.sleep(random.SystemRandom().uniform(0.01, 0.2))
            yield
        finally:
            with suppress(EvoSeedError):  # the failure that brought us here is the one to report
                self.delete(own)
