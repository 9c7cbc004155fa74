"""Reads a job from a YAML file, a preset or a mapping, and applies `--set KEY=VALUE`."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from evoseed_ray.core.errors import EvoSeedError, unknown

from .fields import Folders
from .schema import Job

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.yaml"))}
MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 16, 50_000


class _Loader(yaml.BaseLoader):
    """Every scalar stays text for the schema to read, so that YAML 1.1 cannot make `no` false or `010` eight."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise EvoSeedError(f"it is nested deeper than the limit of {MAX_DEPTH}")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _values(root: yaml.Node) -> Any:
    count = 0

    def convert(node: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:  # aliases can make a short file endless
            raise EvoSeedError(f"it expands past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null", "Null", "NULL") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        merged, own = dict[str, Any](), dict[str, Any]()
        for key, value in node.value:
            name = str(convert(key, depth + 1)).strip()
            if name in own:
                raise EvoSeedError(f"line {key.start_mark.line + 1}: the key {name!r} is there twice")
            if name == "<<" and isinstance(value, yaml.MappingNode):
                merged |= convert(value, depth + 1)
            else:
                own[name] = convert(value, depth + 1)
        return merged | own

    return convert(root, 0)


def parse_yaml(text: str, source: str) -> Any:
    try:
        root = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), _Loader)  # from text pasted off a page
        return root and _values(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise EvoSeedError(f"{source}: line {line}: {error.problem}") from error
    except (yaml.YAMLError, EvoSeedError) as error:
        raise EvoSeedError(f"{source}: {' '.join(str(error).split())}") from error


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise EvoSeedError(f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB for a job file")
        settings = parse_yaml(raw.decode("utf-8-sig"), str(path))
    except OSError as error:
        raise EvoSeedError(f"cannot read the job file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise EvoSeedError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not isinstance(settings, dict):
        raise EvoSeedError(f"{path} must hold KEY: VALUE lines, such as generators: [mini-vp]")
    return settings


def override(settings: dict[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """KEY may be a path, as in `runtime.workers` or `generators.0.steps`. VALUE is YAML."""
    settings = copy.deepcopy(settings)
    for assignment in assignments:
        if not re.match(r"\s*[\w.]+\s*=", assignment):
            raise EvoSeedError(f"--set takes KEY=VALUE, not {assignment!r}")
        key, text = assignment.split("=", 1)
        parts = key.strip().split(".")
        place: Any = settings
        try:
            for part, following in pairwise(parts):
                slot: Any = int(part) if isinstance(place, list) else part
                child = place[slot] if isinstance(place, list) else place.get(slot)
                if following.isdigit() and not isinstance(child, list):  # a list of one, written without brackets
                    child = [child]
                elif isinstance(child, str):  # an entry in its short form
                    child = {"strategy" if parts[0] == "strategies" else "model": child}
                place[slot] = {} if child is None else child
                place = place[slot]
            place[int(parts[-1]) if isinstance(place, list) else parts[-1]] = parse_yaml(text, f"--set {key}")
        except ValueError, IndexError, TypeError, AttributeError:
            raise EvoSeedError(f"--set {key}: the job has no such place") from None
    return settings


def validate[Model: BaseModel](
    schema: type[Model], settings: Mapping[str, Any], folders: Folders | None = None
) -> Model:
    """A key with no value takes its default. Relative paths start from `folders`, or from the working directory."""
    try:
        return schema.model_validate(
            {key: value for key, value in settings.items() if value is not None}, context=folders
        )
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise EvoSeedError(f"{place} is missing") from None
        given = "" if first["type"] == "value_error" else f", not {first['input']!r:.60}"
        reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise EvoSeedError(f"{place}: {reason}{given}") from None


def load_job(source: str | Path | Mapping[str, Any], assignments: Sequence[str] = ()) -> Job:
    """Relative paths start from the job file's folder, and then from the working directory."""
    if isinstance(source, Mapping):
        settings, folder = dict(source), Path.cwd()
    elif isinstance(source, str) and source in PRESETS:
        settings, folder = _read(PRESETS[source]), Path.cwd()
    else:
        path = Path(source).expanduser()
        if not path.exists() and re.fullmatch(r"[\w-]+", str(source)):
            raise unknown("preset or job file", str(source), PRESETS)
        settings, folder = _read(path), path.absolute().parent
    # A path that was typed on the command line starts from the working directory, whatever is beside the job file.
    typed = set(_texts([parse_yaml(line.partition("=")[2], f"--set {line.partition('=')[0]}") for line in assignments]))
    return validate(Job, override(settings, assignments), Folders([folder, Path.cwd()], typed))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif value:
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
