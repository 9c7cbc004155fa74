"""Loads the user's own code, named as FILE.py:NAME or MODULE:NAME, and keeps the imports of each reference apart."""

import ast
import importlib
import importlib.util
import os
import pkgutil
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from evoseed_ray.core.errors import unknown
from evoseed_ray.core.fingerprint import Fingerprint, digest
from evoseed_ray.core.redaction import is_library
from evoseed_ray.core.references import Reference
from evoseed_ray.core.source_files import content_digest, named_files, parse

_SHARED = frozenset({*sys.stdlib_module_names, "__main__", "evoseed_ray"})  # there is only ever one copy of these


def _top(name: str) -> str:
    return name.partition(".")[0]


def _places(module: ModuleType) -> list[str]:
    """Returns the file of a module, or the folders of a package."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return list(spec.submodule_search_locations or [spec.origin] * spec.has_location) if spec else []


def _callers_namesakes(folder: Path) -> set[str]:
    """Returns the caller's own modules that have a namesake near `folder`, which code could put on the path itself."""
    modules = {name: module for name, module in dict(sys.modules).items() if "." not in name and name not in _SHARED}
    own = [name for name, module in modules.items() if not all(map(is_library, _places(module)))]
    near = {folder, folder.parent}
    for above in list(near) if own else ():
        with suppress(OSError):
            near.update(Path(entry.path) for entry in os.scandir(above) if entry.is_dir())
    found = ((name, place / stem) for name in own for place in near for stem in (name, f"{name}.py"))
    return {name for name, path in found if os.path.lexists(path) and str(path) not in _places(modules[name])}


class ImportScope:
    """Holds the search paths and the modules of one reference. Python sees them only inside a `with` block.

    Python has one table of modules for a process, so two models that each import their own `net.py` would share the
    first. Every call of the user's code enters its scope, which also covers the imports that happen late.
    """

    _lock: ClassVar[threading.RLock] = threading.RLock()
    _entered: ClassVar[list[ImportScope]] = []

    def __init__(self, folder: Path | None = None) -> None:
        self.paths = [str(folder)] if folder else []  # the folder comes first, as when the file runs as a script
        self.modules: dict[str, ModuleType] = {}
        # The modules that the folder provides. The caller may have imported others by the same names.
        self._names = {module.name for module in pkgutil.iter_modules(self.paths)} - _SHARED
        self._names |= _callers_namesakes(folder) if folder else set()
        self._hidden: dict[str, ModuleType] = {}
        self.imported: set[str] = set()  # what the named file's import statements could load, early or late
        self._own_paths, self._idle = list(self.paths), False

    def stop_if_unneeded(self) -> None:
        """Makes the scope do nothing if its code uses no module of its own. The code must have run before.

        Only one scope can be entered at a time, so this lets such code run while another thread is in another scope.
        """
        with self._lock:
            self._idle = not (self.modules or self._names & self.imported) and self.paths == self._own_paths

    def __enter__(self) -> None:
        if self._idle:
            return
        self._lock.acquire()
        if self._entered:
            self._entered[-1]._remove()
        self._entered.append(self)
        self._install()

    def __exit__(self, *_: object) -> None:
        if self._idle:
            return
        try:
            self._entered.pop()._remove()
            if self._entered:
                self._entered[-1]._install()
        finally:
            self._lock.release()

    def _install(self) -> None:
        taken = {name for name in self._names if name in sys.modules}
        self._hidden = (
            {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in taken} if taken else {}
        )
        self._outer_paths, self._outer_bytecode = list(sys.path), sys.dont_write_bytecode
        sys.path[:0] = self.paths
        sys.dont_write_bytecode = True  # a cached .pyc would miss an edit that is made within the same second
        sys.modules.update(self.modules)
        self._count = len(sys.modules)

    def _remove(self) -> None:
        added = list((Counter(sys.path) - Counter(self._outer_paths)).elements())
        self.paths = [path for path in added if path in self.paths or not is_library(path)]
        for path in self.paths:
            sys.path.remove(path)
        if len(sys.modules) != self._count:
            modules = dict(sys.modules)
            self._names |= {name for name in modules if "." not in name and self._provides(name, modules[name])}
            self.modules = {name: module for name, module in modules.items() if _top(name) in self._names}
        for name in self.modules:
            sys.modules.pop(name, None)
        sys.modules.update(self._hidden)
        sys.dont_write_bytecode = self._outer_bytecode

    def _provides(self, name: str, module: ModuleType) -> bool:
        """Whether a top-level module was found through one of this scope's paths."""
        folders = {Path(path).absolute() for path in self.paths}
        return name not in _SHARED and any(Path(place).absolute().parent in folders for place in _places(module))


@dataclass(frozen=True)
class UserCode:
    """The object that a reference names, with the module that defines it and the scope in which it must be called."""

    value: Any
    module: ModuleType
    scope: ImportScope


@cache
def _module_scope(name: str) -> ImportScope:
    """An installed module is imported only once, so its scope must last as long as the process."""
    return ImportScope()


def load(ref: Reference) -> UserCode:
    """A file and the modules beside it are read again on every load, so an edit always takes effect."""
    source = ref.text.rpartition(":")[0]
    importlib.invalidate_caches()
    if ref.path:
        path = ref.existing_path()
        scope = ImportScope(path.resolve().parent)
        spec = importlib.util.spec_from_file_location(f"evoseed_user_{digest(str(path))}", path)
        assert spec
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        tree = parse(path)
        scope.imported = _imports(tree, "")
        with scope:
            exec(compile(tree, path, "exec"), vars(module))
    else:
        scope = _module_scope(source)
        with scope:
            module = importlib.import_module(source)
    if not hasattr(module, ref.target):
        raise unknown(f"name in {source},", ref.target, (name for name in vars(module) if not name.startswith("_")))
    return UserCode(getattr(module, ref.target), module, scope)


def code_fingerprint(code: UserCode) -> Fingerprint:
    """Covers the named file, the user's modules that it imports early or late, and the data files that they name.

    Comments and layout do not count.
    """
    entry, name = Path(code.module.__file__ or "").resolve(), code.module.__name__
    root = entry.parents[name.count(".") + (entry.name == "__init__.py")]
    imported = [Path(module.__file__).resolve() for module in code.scope.modules.values() if module.__file__]
    files = {} if is_library(entry) else named_files([entry, *imported], root)

    def of(file: Path) -> str:
        return digest(ast.unparse(parse(file))) if file.suffix == ".py" else content_digest(file) or ""

    return Fingerprint(of(entry), files={key: of(file) for key, file in files.items() if file != entry})


def _imports(tree: ast.AST, package: str) -> set[str]:
    """Returns every name that an import statement in `tree` could load as a module, with the packages above it."""
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (above, node.module, alias.name))) for alias in node.names]
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
