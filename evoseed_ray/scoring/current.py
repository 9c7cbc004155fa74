"""Reads the stored scores that are still true of a run. The report and `load_results` see no others."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import pyarrow as pa

from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import shareable
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.migrations import unchanged_cells_in_1
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.score_index import ScoreIndex, ScoreRecord
from evoseed_ray.storage.score_tables import attack_digests, cell_digest, read_scores

from .measure import Measure, Request
from .registry import Wanted, wanted_scores
from .settings import reference_name, remembered_choices, score_settings
from .source_files import has_changed


@dataclass(frozen=True)
class Score:
    """A score that the run's settings ask for, with those of its stored rows that are current."""

    measure: Measure
    request: Request
    rows: pa.Table
    record: ScoreRecord | None = None  # None if nothing current is stored
    note: str | None = None  # why it is missing, in whole or in part


def expected_inputs(measure: Measure, digests: Mapping[str, str], cells: Mapping[str, str]) -> Mapping[str, str]:
    """Returns what `inputs` must be in a current row, by the row's key. `cells` gives the cell of each attack."""
    if not measure.summarise:
        return digests
    members = defaultdict(list)
    for attack_id, cell in cells.items():
        members[cell].append(digests.get(attack_id, ""))
    return {cell: cell_digest(found) for cell, found in members.items()}


def _out_of_date(wanted: Wanted, record: ScoreRecord, manifest: Manifest) -> str | None:
    """Returns the reason why a record no longer answers the request that has its key."""
    request = wanted.request
    if record.version != wanted.measure.version:
        return "it was computed by another version of the measure"
    if request.attacked and request.model:
        known = manifest.classifiers[request.model.name].fingerprint
        if known and record.fingerprint and not known.matches(record.fingerprint):
            return "it was computed with another model"
        return None  # the run fixes this model, whatever has become of its files
    for role, ref in request.sources.items():
        if role in record.files and has_changed(ref, record.files[role]):
            return f"the files of {reference_name(ref)} have changed since it was computed"
    return None


def current_scores(store: RunFolder, manifest: Manifest, cells: Mapping[str, str]) -> list[Score]:
    """`cells` gives the cell of each stored attack, by the attack's id."""
    index, digests = ScoreIndex.load(store), cache(lambda: attack_digests(store))

    def current_rows(measure: Measure, record: ScoreRecord, table: str) -> pa.Table:
        rows = read_scores(store, table, measure.schema)
        keys = rows[measure.key].to_pylist()
        if record.inputs is None:
            kept = unchanged_cells_in_1(rows.to_pylist(), Counter(cells.values())) if measure.summarise else cells
            return rows.filter(pa.array([key in kept for key in keys], pa.bool_()))
        expected = expected_inputs(measure, digests(), cells)
        matches = [expected.get(key, "") == found for key, found in zip(keys, rows["inputs"].to_pylist(), strict=True)]
        return rows.filter(pa.array(matches, pa.bool_()))

    def score(wanted: Wanted) -> Score:
        measure, request = wanted.measure, wanted.request
        record, nothing = index.find(measure.name, wanted.key), measure.schema.empty_table()
        if request.unavailable or not record:
            return Score(measure, request, nothing, note=request.unavailable)
        note = record.note and shareable(record.note)
        if record.failed or not record.table:
            return Score(measure, request, nothing, note=note)
        if reason := _out_of_date(wanted, record, manifest):
            log.warning(f"The score {request.title!r} is left out, because {reason}. Run evoseed score.")
            return Score(measure, request, nothing, note=f"{reason}; run evoseed score")
        return Score(measure, request, current_rows(measure, record, record.table), record, note)

    settings = score_settings(manifest, remembered_choices(manifest, index))
    return [score(wanted) for wanted in wanted_scores(settings, manifest)]
