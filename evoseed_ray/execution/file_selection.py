"""Decides which of the user's files belong to a reference. Only those are sent to workers, or compared there."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from PIL import Image

from evoseed_ray.core.image_folders import PICTURES
from evoseed_ray.core.references import FILE, IMAGES, Reference
from evoseed_ray.models.model_files import PIPELINE_INDEX, components, model_files

CODE = (".py", ".so", ".pyd")
WEIGHTS = (".pt", ".pth", ".pth.tar", ".pt2", ".ckpt", ".safetensors", ".onnx", ".keras", ".pb", ".tflite", ".engine")
WEIGHTS_OR_DATA = (".npy", ".npz", ".pkl", ".pickle", ".joblib", ".bin", ".h5", ".hdf5", ".msgpack")
MAX_UNNAMED_BYTES = 2 << 30  # above this, the weights that the code does not name are taken for old checkpoints
_NAME_OF_WEIGHTS = re.compile(r"weight|model|checkpoint|ckpt|param", re.IGNORECASE)
_NAME_OF_SECRETS = re.compile(r"secret|credential|password|api.?key|token(?!i[sz]er)|local_settings", re.IGNORECASE)
_DATA_FOLDERS = {"data", "dataset", "datasets"}
_MARKS_OF_OTHER_FOLDERS = ("run.json", "pyvenv.cfg", "conda-meta")


def _ends(path: Path, suffixes: tuple[str, ...]) -> bool:
    """A link counts only if its target is of the same kind, or is named by a hash, as DVC and the Hub do."""
    if not path.name.lower().endswith(suffixes):
        return False
    target = path.resolve().name.lower()
    return target.endswith(suffixes) or bool(re.fullmatch(r"[0-9a-f]{30,}", target))


def _walk(root: Path, enter: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields the files that are not hidden. It follows links to folders, but not in a circle."""

    def visit(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except PermissionError:
            return
        for entry in entries:
            path = Path(entry.path)
            if entry.name.startswith((".", "__pycache__", "__MACOSX")):
                continue
            if os.path.isfile(entry):  # noqa: PTH113 (unlike Path.is_file, it never raises)
                yield path
            elif os.path.isdir(entry) and (real := path.resolve()) not in above and enter(path):  # noqa: PTH112
                yield from visit(path, above | {real})

    return visit(root, frozenset({root.resolve(), *root.resolve().parents}))


def _is_inside(path: Path, root: Path) -> bool:
    return path.resolve().is_relative_to(root.resolve())


def _is_other_folder(folder: Path) -> bool:
    """Run folders and Python environments are never part of a model."""
    marked = any(os.path.lexists(folder / mark) for mark in _MARKS_OF_OTHER_FOLDERS)
    return marked or folder.name in ("site-packages", "node_modules")


def _words(entry: Path, modules: Iterable[Path]) -> set[str]:
    """Returns the words and file names in the entry file, and in each of `modules` that those words lead to."""
    words: set[str] = set()
    pending, rest = [entry], set(modules) - {entry}
    while pending:
        text = pending.pop().read_text(errors="replace")
        words.update(re.findall(r"\w+", text), re.findall(r"[\w.+=-]+", text), re.findall(r"[\w.+-]+", text))
        found = {path for path in rest if (path.parent.name if path.stem == "__init__" else path.stem) in words}
        pending, rest = [*pending, *found], rest - found
    return words


def _code_and_weights(entry: Path) -> list[Path]:
    """Returns the code in the entry file's folder and below it, and the files there that look like its weights."""
    root, kinds = entry.parent, CODE + WEIGHTS + WEIGHTS_OR_DATA

    def candidates(enter: Callable[[Path], bool]) -> list[Path]:
        return [
            path for path in _walk(root, lambda sub: enter(sub) and not _is_other_folder(sub)) if _ends(path, kinds)
        ]

    inside = candidates(lambda folder: _is_inside(folder, root))
    words = _words(entry, (path for path in inside if path.suffix == ".py"))
    # Behind a link that leads out of the folder may lie anything, so there only what the code names is taken.
    linked = set(candidates(lambda folder: _is_inside(folder, root) or folder.name in words)) - set(inside)
    words = _words(entry, (path for path in (*inside, *linked) if path.suffix == ".py"))

    chosen = [
        entry,
        *(
            path
            for path in inside
            if path.name.endswith(CODE) and (path.stem in words or not _NAME_OF_SECRETS.search(path.name))
        ),
    ]
    chosen += [path for path in linked if path.suffix == ".py" and path.stem in {*words, "__init__"}]
    chosen += [path for path in (*inside, *linked) if path.name in words]
    unnamed = [
        path
        for path in set(inside) - set(chosen)
        if path.name.lower().endswith(WEIGHTS) or _NAME_OF_WEIGHTS.search(path.name)
        if not _DATA_FOLDERS & set(path.relative_to(root).parts)
        and not path.name.endswith(CODE)
        and not _NAME_OF_SECRETS.search(path.name)
    ]
    if sum(path.stat().st_size for path in unnamed) <= MAX_UNNAMED_BYTES:
        chosen += unnamed
    # A model that transformers or diffusers saved beside the code cannot be loaded without its settings.
    for folder in {path.parent for path in chosen if path.suffix in (".safetensors", ".bin")}:
        for model in {folder, folder.parent} - {root.parent}:
            files = _model_folder(model)
            if (model / PIPELINE_INDEX).exists() or any(path.suffix in (".safetensors", ".bin") for path in files):
                chosen += files
    return chosen


def _model_folder(root: Path) -> list[Path]:
    subfolders = components(root / PIPELINE_INDEX)
    found = _walk(root, lambda folder: folder.parent == root and folder.name in subfolders)
    names = model_files((path.relative_to(root).as_posix() for path in found), subfolders)
    return [root / name for name in names if _ends(root / name, (Path(name).suffix,))]


def _is_image(path: Path) -> bool:
    """The target of a link may have any name, so there the content decides."""
    named = path.suffix.lower() in PICTURES
    if named and path.is_symlink():
        try:
            Image.open(path).close()
        except OSError, Image.DecompressionBombError:
            return False
    return named


def count_other_files(ref: Reference) -> int:
    """Counts the files in a folder of images that are not images, since a worker's copy no longer shows them."""
    return sum(not _is_image(path) for path in _walk(entry_of(ref), lambda _: True)) if ref.kind == IMAGES else 0


def plain(path: Path) -> Path:
    """Removes `..` from an absolute path. Links are kept where possible, because the user's code may rely on them."""
    short = Path(os.path.normpath(path))
    return short if short.resolve() == path.resolve() else path.resolve()


def entry_of(ref: Reference) -> Path:
    """Returns the reference's file or folder. A linked Python file imports the modules that are beside its target."""
    assert ref.path
    return ref.path.resolve() if ref.kind == FILE and ref.path.is_symlink() else plain(ref.path)


def listed_files(listed: Iterable[Path]) -> list[Path]:
    """Expands `runtime.files`. A folder stands for the files in it, without the links that lead out of it."""
    files: list[Path] = []
    for path in map(plain, listed):
        inside = partial(_is_inside, root=path)
        files += filter(inside, _walk(path, inside)) if path.is_dir() else [path] * path.exists()
    return files


def files_of(ref: Reference) -> list[Path]:
    """Returns the files that this machine has for the reference."""
    entry = entry_of(ref)
    if not entry.exists():
        return []
    if entry.is_file():
        return sorted(set(_code_and_weights(entry))) if ref.kind == FILE else [entry]
    if ref.kind == IMAGES:
        return list(filter(_is_image, _walk(entry, lambda _: True)))
    return _model_folder(entry)
