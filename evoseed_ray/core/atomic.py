"""Replaces a file in one step, so that no reader ever sees a part of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path, writer: str) -> Iterator[Path]:
    """Yields a hidden file to write, which then takes the place of `path`. `writer` keeps writers' files apart."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{writer}")  # Parquet readers skip hidden files
    try:
        yield unfinished
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
