"""Finds the files that the user's Python code imports or names, without running it."""

# ruff: noqa: PTH110, PTH112, PTH113  (pathlib raises where a text from the code is too long to be a path)
import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from glob import escape
from pathlib import Path

from .redaction import is_library

# Other files that the code names, such as a log, may change while the model stays the same.
_DATA = (
    *(".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".bin", ".npy", ".npz", ".pkl", ".joblib", ".onnx", ".h5"),
    *(".json", ".yaml", ".yml", ".toml", ".names"),
)
_LIST_OF_CLASSES = re.compile(r"(label|class|name|synset|categor).*\.(txt|csv)$", re.IGNORECASE)


def parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes(), file)


def _data_files(text: str, folder: Path) -> list[Path]:
    """Returns the files that a text in the code could name: one file, a subfolder, or the ending of f"{name}.pt"."""
    named = folder / text
    if text in _DATA or (text.endswith(_DATA) and text.startswith(("_", "-"))):
        return list(folder.glob(f"*{escape(named.name)}"))
    if text.strip("./") and os.path.isdir(named) and not os.path.exists(named / "run.json"):
        return [path for path in named.glob("*") if path.suffix in _DATA]
    return [named] if text.endswith(_DATA) or _LIST_OF_CLASSES.search(named.name) else []


def _mentioned(file: Path, root: Path) -> Iterator[Path]:
    """Yields the paths that a Python file could import, and those of the weights and settings that it names."""
    try:
        tree = parse(file)
    except OSError, SyntaxError, ValueError, RecursionError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for alias in node.names:
                place = file.joinpath(*[".."] * level).resolve() if level else root
                for part in filter(None, f"{module}.{alias.name}".split(".")):
                    yield from (place / f"{part}.py", place / part / "__init__.py")
                    place /= part
        elif isinstance(node, ast.Call) and re.search("import_module$|__import__$", ast.unparse(node.func)):
            for name in (str(first.value) for first in node.args[:1] if isinstance(first, ast.Constant)):
                yield from (
                    root.joinpath(*f"{name}.__init__".split(".")[:end]).with_suffix(".py") for end in (-1, None)
                )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.isprintable():
            for folder in {root, file.parent}:
                yield from _data_files(node.value, folder)


def named_files(entries: Iterable[Path], root: Path) -> dict[str, Path]:
    """Returns `entries` and all that they lead to, by their paths from `root`, where their imports start."""
    pending, found = list(entries), set[Path]()
    while pending:
        if (file := pending.pop()) not in found and os.path.isfile(file):
            found.add(file)
            pending += (path for path in _mentioned(file, root) if not is_library(path)) if file.suffix == ".py" else []
    # A file elsewhere goes by its name alone, so that a copy of the project has the same digest.
    return {str(file.relative_to(root)) if file.is_relative_to(root) else file.name: file for file in sorted(found)}


def content_digest(file: Path) -> str | None:
    """Returns None for a file that cannot be read."""
    try:
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except OSError:
        return None
