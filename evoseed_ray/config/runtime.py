"""The `runtime` section of a job."""

import glob
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, ValidationInfo

from .fields import Positive, Settings, as_list, search_folders


def _auto(value: Any) -> Any:
    return None if value == "auto" else value


def _files(value: Any, info: ValidationInfo) -> tuple[Path, ...]:
    """Expands each path or pattern in the first folder in which it matches something."""
    found: list[Path] = []
    for entry in as_list(value or []):
        if not isinstance(entry, str | Path) or not (text := str(entry).strip()):
            raise ValueError(f"should be a list of files, folders or patterns such as *.json, not {entry!r:.60}")
        matches = (_matches(text, folder) for folder in search_folders(text, info))
        if not (paths := next(filter(None, matches), None)):
            raise ValueError(f"there is no file or folder {text}")
        found += paths
    return tuple(found)


def _matches(text: str, folder: Path) -> list[Path]:
    path = Path(text).expanduser()
    if (folder / path).exists():
        return [folder / path]
    return sorted(folder / name for name in glob.glob(str(path), root_dir=folder, recursive=True))  # noqa: PTH207


Auto = BeforeValidator(_auto)


class Runtime(Settings):
    """Says where a job runs and how fast. These settings may change when a run is resumed."""

    workers: Annotated[Annotated[int, Field(ge=0)] | None, Auto] = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    address: str | None = None
    cpus_per_worker: Annotated[PositiveInt | None, Auto] = None
    in_flight: Annotated[PositiveInt | None, Auto] = None
    batch: Annotated[PositiveInt | None, Auto] = None
    compile: Annotated[bool | None, Auto] = None
    wait: Positive = 1800
    timeout: Annotated[Positive | None, Auto] = None
    files: Annotated[tuple[Path, ...], BeforeValidator(_files)] = ()
