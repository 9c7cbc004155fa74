"""Remembers which code the user has allowed for which run folder.

A run folder names the code of its models, and it may have come from someone else. The record is therefore kept in the
user's cache, where a received folder cannot write.
"""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference

from .files import Folder


def _code(ref: Reference) -> str:
    return str(ref.path.resolve()) if ref.path else f"the module {ref.text.rpartition(':')[0]}"


def _record(folder: Folder, ref: Reference) -> Path:
    location = Path(folder.root).resolve() if folder.local else folder
    function = "" if ref.path else ref.target  # a module's other functions may do anything
    return cache_folder() / "trusted" / sha256(f"{location}\0{_code(ref)}\0{function}".encode()).hexdigest()


def allow(folder: Folder, refs: Iterable[Reference]) -> None:
    """Records that the user named this code for this folder, in a job or on the command line."""
    for ref in refs:
        if ref.runs_code:
            with suppress(OSError):  # with a read-only cache, the user is asked each time
                _record(folder, ref).parent.mkdir(parents=True, exist_ok=True)
                _record(folder, ref).touch()


def require_allowed(folder: Folder, refs: Iterable[Reference], *, trust: bool = False) -> None:
    """Refuses code that only the folder names. With `trust`, it is allowed from now on."""
    if trust:
        allow(folder, refs)
    elif unknown := {_code(ref) for ref in refs if ref.runs_code and not _record(folder, ref).exists()}:
        raise EvoSeedError(
            f"{folder} names code that you have not run for this folder: {', '.join(sorted(unknown))}. "
            "Nothing was run. If you trust that code, allow it with evoseed score --trust or evoseed verify --trust"
        )
