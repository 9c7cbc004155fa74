"""`run.json`, which says what a run folder holds and where its models are."""

import json
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint, Fingerprints, Key, Role, digest
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import BUILT_IN, Reference, parse_code, parse_images
from evoseed_ray.core.specs import Access, Cell, ModelSpec, Search, StrategySpec
from evoseed_ray.models.registry import parse_model

from .files import Folder
from .migrations import FORMAT, migrate_manifest
from .schemas import SCHEMAS

_FILE = "run.json"
BLOCK_ROWS = 50
JUDGE_OPTIONS = ("judge", "reference")  # those of `evoseed score` that decide who judges
ROLES: tuple[Role, ...] = ("generator", "classifier", "strategy")
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]  # these become file names, and run.json may be a stranger's


@dataclass
class StoredEntry:
    """A generator, a classifier or a strategy of the run."""

    ref: str
    options: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # where its relative path started
    url_digest: Digest | None = None
    fingerprint: Fingerprint | None = None

    @property
    def key(self) -> str:
        """Names the files that belong to a model. A model may get another name, so the name is not part of it."""
        return digest([self.ref, sorted(self.options.items()), self.fingerprint and self.fingerprint.digest])


@dataclass
class StoredCell:
    """A cell of the run, by the names of its models and its strategy."""

    generator: str
    classifier: str
    strategy: str
    eps: float
    attacks: int
    access: Access = "scores"
    block_rows: PositiveInt = BLOCK_ROWS
    draft: DraftPlan | None = None  # a cell keeps what it began with
    written_as: str = ""  # the `layout` that the cell's blocks had when they were last written

    @property
    def columns(self) -> dict[str, Any]:
        """The values that every row of the cell has."""
        names = {"generator": self.generator, "classifier": self.classifier, "strategy": self.strategy}
        return {**names, "access": self.access, "eps": self.eps}

    @property
    def layout(self) -> str:
        """Changes when a model gets another name or a table gets another column."""
        return digest([self.columns, [schema.names for schema in SCHEMAS.values()]])


@dataclass
class StoredChoice:
    """An option of `evoseed score`, which also holds for later passes."""

    option: Literal["judge", "features", "reference", "classifiers"]
    text: str
    folder: str | None = None  # where its relative path started
    replaces: Any = None  # what the job said for this option; the choice ends when the job says something else


@dataclass
class StoredAudit:
    """Marks a run as an audit, whose report is a ranking."""

    protocol: int
    departures: list[str] = field(default_factory=list)  # the protocol's settings that the user has changed


@dataclass
class Manifest:
    """The content of `run.json`. `storage/admission.py` decides how a job may change it."""

    search: Search
    generators: dict[str, StoredEntry]
    classifiers: dict[str, StoredEntry]
    strategies: dict[str, StoredEntry]
    cells: dict[Digest, StoredCell]
    pairs: list[PairFacts]
    format: int = FORMAT
    score: dict[str, Any] = field(default_factory=dict)  # the job's `score` section
    score_folders: dict[str, str] = field(default_factory=dict)  # where each of its relative references started
    score_choices: list[StoredChoice] = field(default_factory=list)
    runtime: dict[str, Any] = field(default_factory=dict)  # the job's device, batch and so on, for later passes
    launches: list[dict[str, Any]] = field(default_factory=list)  # the devices and the versions of the libraries
    # By classifier: the images that it was given, in all launches, beyond those that the rows count.
    other_classifier_calls: dict[str, int] = field(default_factory=dict)
    location: str | None = None  # where the run folder was when those folders were written down
    photographs: dict[str, str] = field(default_factory=dict)  # the digest of each file of `starts`, by its path there
    photograph_classes: list[str] = field(default_factory=list)  # the subfolders that are attacked
    audit: StoredAudit | None = None

    @classmethod
    def load(cls, folder: Folder) -> Manifest:
        """Reads a run of any released format. Nothing on disk changes."""
        content = folder.read(_FILE)
        if content is None:
            raise EvoSeedError(f"{folder} is not a run folder: it has no {_FILE}")
        try:
            stored = json.loads(content)
            if stored["format"] > FORMAT or stored["search"].keys() - {setting.name for setting in fields(Search)}:
                raise EvoSeedError(f"{folder} is from a later release; upgrade to open it")
            manifest = _MANIFEST.validate_python(migrate_manifest(stored))
            for cell in manifest.cells.values():
                manifest.pair(cell.generator, cell.classifier)
                _ = manifest.generators[cell.generator], manifest.classifiers[cell.classifier]
                _ = manifest.strategies[cell.strategy]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            if isinstance(error, ValidationError):
                reason = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
            raise EvoSeedError(f"{folder}/{_FILE} is damaged or not ours: {reason}") from error
        manifest._follow(folder)
        return manifest

    @classmethod
    def load_or_new(cls, folder: Folder, search: Search) -> Manifest:
        """A new run needs an empty folder, so that it can never replace or delete a file that it did not write."""
        contents = folder.contents()
        if _FILE in contents:
            return cls.load(folder)
        if "attacks" in contents:
            raise EvoSeedError(f"{folder} holds attacks but no {_FILE}, so their settings are unknown")
        if contents:
            listed = ", ".join(contents[:3]) + ", …" * (len(contents) > 3)
            raise EvoSeedError(f"{folder} is not empty and is not a run folder (it holds {listed}); use a new folder")
        return cls(search, {}, {}, {}, {}, [])

    def save(self, folder: Folder) -> None:
        self.location = folder.root if folder.local else None
        folder.write(_FILE, _MANIFEST.dump_json(self, indent=1))

    def _follow(self, folder: Folder) -> None:
        """If the run was moved or copied together with its project, its references mean the files of the copy."""
        if not (folder.local and self.location) or folder.root == self.location:
            return

        def moved(text: str, start: str, role: Role) -> str:
            there = Path(os.path.normpath(Path(folder.root, os.path.relpath(start, self.location))))
            return str(_parse(text, role, [there, Path(start)]).folder or start)

        for role in ROLES:
            for entry in self.entries(role).values():
                entry.folder = entry.folder and moved(entry.ref, entry.folder, role)
        for text, start in self.score_folders.items():
            self.score_folders[text] = moved(text, start, "judge")
        for choice in self.score_choices:
            choice.folder = choice.folder and moved(choice.text, choice.folder, "judge")

    def entries(self, role: Role) -> dict[str, StoredEntry]:
        return {"generator": self.generators, "classifier": self.classifiers, "strategy": self.strategies}[role]

    @property
    def fingerprints(self) -> Fingerprints:
        named = ((Key(role, name), entry) for role in ROLES for name, entry in self.entries(role).items())
        return {key: entry.fingerprint for key, entry in named if entry.fingerprint}

    def pair(self, generator: str, classifier: str) -> PairFacts:
        for pair in self.pairs:
            if (pair.generator, pair.classifier) == (generator, classifier):
                return pair
        raise KeyError(f"the pair of {generator} and {classifier}")

    def spec(self, role: Role, name: str) -> ModelSpec:
        """A relative path starts where it did in the job. If the file is gone, it starts in the working directory."""
        entry = self.entries(role)[name]
        ref = _parse(entry.ref, role, [Path(folder) for folder in (entry.folder, Path.cwd()) if folder])
        return ModelSpec(name, replace(ref, url_digest=entry.url_digest or ref.url_digest), entry.options)

    def cell(self, cell_id: str) -> Cell:
        stored = self.cells[cell_id]
        strategy = self.spec("strategy", stored.strategy)
        return Cell(
            self.spec("generator", stored.generator),
            self.spec("classifier", stored.classifier),
            StrategySpec(stored.strategy.partition(" (")[0], strategy.ref, strategy.options, stored.access),
            stored.eps,
            self.search,
            cell_id,
            stored.draft,
        )

    def block_name(self, cell_id: str, index: int) -> str:
        """Returns the name of the file that holds an attack."""
        return f"{cell_id}-{index // self.cells[cell_id].block_rows:06d}.parquet"


_MANIFEST = TypeAdapter(Manifest)


def _parse(text: str, role: Role, folders: list[Path]) -> Reference:
    if role == "strategy":
        return parse_code(text, folders) or Reference(text, BUILT_IN, text)
    try:
        return parse_model(text, role, folders)
    except EvoSeedError:
        if role != "judge":
            raise
        return parse_images(text, folders)  # the `score` section also names a folder of images
