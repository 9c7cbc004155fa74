"""Keeps a list of the files that a report or an export wrote, so that no other file is ever replaced or deleted."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log

from .files import Folder
from .migrations import export_files_in_1, report_files_in_1

Listed = dict[str, str | None]  # the digest of each file by its path; None where the content is not known
_LISTED = TypeAdapter(Listed)
SHEET = "labelling/sheet.csv"  # never on a list, because people write their answers into it


@dataclass(frozen=True)
class Output:
    """A kind of output, which has one list in each folder that it is written to."""

    list_name: str
    paths: str  # a pattern for all of its files; a list may be a stranger's, and can name no other file
    unlisted: Callable[[Folder], list[str]]  # finds the files that a release without lists wrote


REPORT = Output(
    ".evoseed-report.json",
    r"report\.html|audit\.json|tables/\w+\.(csv|tex)|figures/(\w+-\d+\.pdf|captions\.txt)",
    report_files_in_1,
)
EXPORT = Output(
    ".evoseed-export.json",
    r"images\.csv|(images|not_upheld)/[\w-]+/[\w-]+\.png|labelling/(sheet\.html|images/img_[0-9a-f]{12}\.png)",
    export_files_in_1,
)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class DerivedFiles:
    """The files of one kind of output in one folder. A listed file that was edited since counts as the user's.

    With `overwrite_edits`, such a file still counts as ours. That is meant for the report inside a run folder.
    """

    def __init__(self, folder: Folder, output: Output, *, overwrite_edits: bool = False) -> None:
        self.folder, self.output, self.overwrite_edits = folder, output, overwrite_edits
        content = folder.read(output.list_name)
        try:
            listed = _LISTED.validate_json(content or "")
        except ValidationError:
            listed = dict.fromkeys(output.unlisted(folder))
        self.listed = {path: found for path, found in listed.items() if re.fullmatch(output.paths, path)}

    def _is_users(self, path: str) -> bool:
        root = Path(self.folder.root)
        if self.folder.local and not (root / path).parent.resolve().is_relative_to(root.resolve()):
            return True  # a link leads out of the folder
        if path in self.listed and (self.overwrite_edits or self.listed[path] is None):
            return False
        content = self.folder.read(path)
        return content is not None and _digest(content) != self.listed.get(path)

    def _save(self, listed: Listed) -> None:
        self.listed = listed
        self.folder.write(self.output.list_name, json.dumps(listed, indent=1).encode())

    def replace(self, paths: Collection[str], files: Iterable[tuple[str, bytes]]) -> None:
        """Writes `files`, whose paths are `paths`, and deletes the earlier files that are not among them.

        If a file of the user's is in the way, nothing is changed.
        """
        if taken := sorted(filter(self._is_users, paths)):
            raise EvoSeedError(
                f"{self.folder}/{taken[0]} was not written by evoseed, has been edited since, or is behind a link, so "
                "it is not replaced; move it away or choose another folder"
            )
        self.delete(self.listed.keys() - set(paths))
        self._save(self.listed | dict.fromkeys(paths))  # first, so that a writer that is killed leaves no unlisted file
        written: Listed = {}
        for path, content in files:
            self.folder.write(path, content, durable=False)
            written[path] = _digest(content)
        self._save(self.listed | written)

    def delete(self, paths: Iterable[str]) -> bool:
        """Deletes those of `paths` that are ours. Returns whether any of them was listed."""
        doomed = self.listed.keys() & set(paths)
        for path in sorted(doomed):
            if self._is_users(path):
                log.warning(f"{self.folder}/{path} is out of date, but it is edited or linked, so it is kept")
            else:
                self.folder.delete(path)
        if self.folder.local:
            for parent in {Path(path).parent for path in doomed} - {Path()}:
                with suppress(OSError):  # an empty folder would still count as a class of a test set
                    Path(self.folder.root, parent).rmdir()
        if doomed:
            self._save({path: found for path, found in self.listed.items() if path not in doomed})
        return bool(doomed)


def discard_derived(store: Folder) -> None:
    """Deletes a run folder's report and its default export. Call it when rows, names or scores are about to change.

    The labelling sheet stays, because someone may be working on it.
    """
    report = DerivedFiles(store, REPORT, overwrite_edits=True)
    if report.delete(report.listed):
        log.info("The report no longer matches the run, so it was removed. Write a new one with evoseed report.")
    export = DerivedFiles(store.subfolder("export"), EXPORT)
    if export.delete(path for path in export.listed if not path.startswith("labelling")):
        log.info("The export no longer matches the run, so it was removed. Write a new one with evoseed export.")
