"""`scores/scores.json`, which says where each score of a run is stored and what it was computed from."""

import json
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.redaction import shareable

from .files import Folder
from .manifest import StoredChoice
from .migrations import FORMAT, migrate_score_index
from .run_folder import RunFolder, cell_of
from .schemas import ATTACKS
from .score_tables import score_blocks

_FILE = "scores/scores.json"
TableName = Annotated[str, Field(pattern=r"^scores/[a-z][a-z0-9_]*(-[0-9a-f]{12})?$")]  # it may be a stranger's


@dataclass(frozen=True)
class JudgeAccuracy:
    """How often a judge is right on labelled images."""

    right: int
    count: int
    images: str  # says what they are


@dataclass(frozen=True)
class FileDigest:
    """Tells whether the files of a model, or of a folder of images, have changed."""

    content: str
    stamp: str  # of their sizes and times; while this is the same, the files need not be read


@dataclass(frozen=True)
class ScoreRecord:
    """One stored score, such as the answers of one judge."""

    measure: str
    request: str  # the digest of the settings that asked for it
    version: int  # of the measure
    table: TableName | None = None
    inputs: str | None = None  # the digest of all else that it depends on; format 1 did not record that
    fingerprint: Fingerprint | None = None  # of the model that computed it
    scorer: str = ""  # the digest of what else that model has, such as its class names
    files: dict[str, FileDigest] = field(default_factory=dict)
    failed: bool = False  # if so, the table is kept for a later pass, but it is not shown
    note: str | None = None  # why it failed, or why it leaves out some attacks
    accuracy: JudgeAccuracy | None = None


@dataclass
class ScoreIndex:
    """The content of `scores/scores.json`."""

    format: int = FORMAT
    scores: list[ScoreRecord] = field(default_factory=list)
    old_choices: list[StoredChoice] = field(default_factory=list)  # format 1 kept them here; now run.json does

    @classmethod
    def load(cls, folder: Folder) -> ScoreIndex:
        """Reads any released format. Nothing on disk changes."""
        content = folder.read(_FILE)
        if content is None:
            return cls()
        try:
            stored = json.loads(content)
            if stored.get("format", 1) > FORMAT:
                raise EvoSeedError(f"{folder}/{_FILE} is from a later release; upgrade to open it")
            return _INDEX.validate_python(migrate_score_index(stored))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            place = f" at {'.'.join(map(str, error.errors()[0]['loc']))}" if isinstance(error, ValidationError) else ""
            raise EvoSeedError(f"{folder}/{_FILE} is damaged{place}; delete it and score again") from error

    def save(self, folder: Folder) -> None:
        stored = _INDEX.dump_python(self, mode="json", exclude={"old_choices"})
        for record in stored["scores"]:
            record["note"] = record["note"] and shareable(record["note"])
        folder.write(_FILE, json.dumps(stored, indent=1).encode())

    def find(self, measure: str, request: str) -> ScoreRecord | None:
        return next((one for one in self.scores if (one.measure, one.request) == (measure, request)), None)


_INDEX = TypeAdapter(ScoreIndex)


def drop_orphaned_scores(store: RunFolder) -> None:
    """Deletes the scores of blocks that are gone.

    Such a block is about to be run again, and it may get other images under the same ids. A score of format 1 does not
    say which images it belongs to, so a reader could not tell.
    """
    tables = {record.table for record in ScoreIndex.load(store).scores if record.table}
    scored = {block for table in tables for block in score_blocks(store, table) if "-" in block}
    for block in scored.difference(store.blocks(ATTACKS)):
        for table in tables:
            store.delete(f"{table}/{block}")
            store.delete(f"{table}/{cell_of(block)}.parquet")
