"""Notices when the files of a judge or of reference images change, without loading a model or running any code."""

# ruff: noqa: PTH110, PTH113  (unlike pathlib, these never raise)
import os
from pathlib import Path

from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.references import Reference
from evoseed_ray.core.source_files import content_digest, named_files
from evoseed_ray.storage.score_index import FileDigest


def _in_folder(root: Path) -> dict[str, Path]:
    files, seen = dict[str, Path](), set[Path]()
    for folder, below, names in os.walk(root, followlinks=True):
        here = Path(folder)
        if here.resolve() in seen or "run.json" in names:  # a loop of links, or a run's own output
            below.clear()
            continue
        seen.add(here.resolve())
        below[:] = sorted(name for name in below if not name.startswith("."))
        files |= {str((here / name).relative_to(root)): here / name for name in names if not name.startswith(".")}
    return files


def _files(path: Path) -> list[tuple[str, Path]]:
    files = _in_folder(path) if path.is_dir() else named_files([path.resolve()], path.resolve().parent)
    return sorted((name, file) for name, file in files.items() if os.path.isfile(file))


def _stamp(files: list[tuple[str, Path]]) -> str:
    facts = ((name, file.stat()) for name, file in files)
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in facts])


def _content(files: list[tuple[str, Path]]) -> str:
    return digest([(name, content_digest(file)) for name, file in files])


def file_digest(ref: Reference) -> FileDigest | None:
    """Returns None if the reference names no file or folder on this machine."""
    if not (ref.path and os.path.exists(ref.path)):
        return None
    files = _files(ref.path)
    stamp = _stamp(files)
    return FileDigest(_content(files), stamp)


def has_changed(ref: Reference, before: FileDigest) -> bool:
    """Files that are not on this machine count as unchanged, so that a run can be shared without its models."""
    if not (ref.path and os.path.exists(ref.path)):
        return False
    files = _files(ref.path)
    return _stamp(files) != before.stamp and _content(files) != before.content
