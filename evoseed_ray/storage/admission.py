"""Adds a job to a run. A run may gain cells and attacks, and its models new names. Any other change is refused."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic_core import to_jsonable_python

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint, Fingerprints, Key, Role, digest, merge_or_refuse
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.specs import Cell, ModelSpec, StrategySpec

from .manifest import BLOCK_ROWS, Manifest, StoredCell, StoredEntry
from .run_folder import RunFolder

_READING = ("outputs", "output_key")


def admit(
    manifest: Manifest,
    cells: Sequence[Cell],
    attacks: int,
    fingerprints: Fingerprints | None = None,
    pairs: Sequence[PairFacts] = (),
) -> list[Cell]:
    """Changes `manifest`, and returns `cells` with the ids and the drafts that the run has for them.

    `fingerprints` and `pairs` come from the checks. Without them, only the job's own text is compared with the run.
    """
    if manifest.search.starts != cells[0].search.starts:
        kind = "other photographs" if cells[0].search.starts else "photographs"
        began = kind if manifest.search.starts else "random seeds"
        raise EvoSeedError(f"the run folder was made with {began} as its starts; use a new folder")
    _refuse_change("", asdict(manifest.search), asdict(cells[0].search))
    found = fingerprints or {}
    _admit_entries(manifest, "generator", {cell.generator.name: cell.generator for cell in cells}, found)
    _admit_entries(manifest, "classifier", {cell.classifier.name: cell.classifier for cell in cells}, found)
    _admit_entries(manifest, "strategy", {cell.strategy.name: cell.strategy for cell in cells}, found)
    for facts in pairs:
        _admit_pair(manifest, facts)
    sizes = {(facts.generator, facts.classifier): _block_rows(facts) for facts in pairs}
    ids = {(one.generator, one.classifier, one.strategy, one.eps): key for key, one in manifest.cells.items()}
    admitted = []
    for cell in cells:
        names = cell.generator.name, cell.classifier.name, cell.strategy.name
        cell_id = ids.get((*names, cell.eps))
        if cell_id is None:
            cell_id = cell.id
            while cell_id in manifest.cells:  # the run has the same reference and options under another name
                cell_id = digest(cell_id)
            new = StoredCell(
                *names, cell.eps, attacks, cell.strategy.access, sizes.get(names[:2], BLOCK_ROWS), cell.draft
            )
            manifest.cells[cell_id] = replace(new, written_as=new.layout)
        manifest.cells[cell_id].attacks = max(manifest.cells[cell_id].attacks, attacks)
        admitted.append(replace(cell, stored_id=cell_id, draft=manifest.cells[cell_id].draft))
    return admitted


def update_blocks(store: RunFolder) -> None:
    """Rewrites the blocks that have an old name or lack a new column, so that plain pandas reads one uniform table."""
    cells = Manifest.load(store).cells
    if outdated := {key: cell for key, cell in cells.items() if cell.written_as != cell.layout}:
        store.relabel({key: cell.columns for key, cell in outdated.items()})
        with store.locked():
            manifest = Manifest.load(store)
            for key, cell in outdated.items():
                manifest.cells[key].written_as = cell.layout
            manifest.save(store)


def _block_rows(facts: PairFacts) -> int:
    """A block is written again whenever it gains rows, so large images need small blocks."""
    row_bytes = 2 * (4 * math.prod(facts.seed_shape) + math.prod(facts.image_shape))
    return BLOCK_ROWS if row_bytes <= 64_000 else max(1, min(4, 4_000_000 // row_bytes))


def _refuse_change(whose: str, stored: Mapping[str, Any], given: Mapping[str, Any], remedy: str = "") -> None:
    for key in {**stored, **given}:
        before, now = (json.dumps(values.get(key), ensure_ascii=False) for values in (stored, given))
        if before != now:
            raise EvoSeedError(
                f"the run folder was made with {whose}{key} = {before:.80}, not {now:.80}; use a new folder{remedy}"
            )


def _admit_entries(
    manifest: Manifest, role: Role, given: Mapping[str, ModelSpec | StrategySpec], found: Fingerprints
) -> None:
    stored = manifest.entries(role)

    def settings(entry: StoredEntry) -> dict[str, Any]:
        # These two say how to read a classifier's output. The fingerprint shows whether the reading stays the same.
        options = {key: value for key, value in entry.options.items() if role != "classifier" or key not in _READING}
        return {"strategy" if role == "strategy" else "model": entry.ref, **options}

    def could_be(one: Fingerprint | None, other: Fingerprint | None) -> bool:
        return role == "strategy" or not (one and other) or one.matches(other)

    entries = {
        name: StoredEntry(
            spec.ref.text,
            to_jsonable_python(spec.settings if isinstance(spec, StrategySpec) else spec.options),
            str(spec.ref.folder) if spec.ref.folder else None,
            spec.ref.url_digest,
            found.get(Key(role, name)),
        )
        for name, spec in given.items()
    }
    kept = {name for name in entries if name in stored and settings(stored[name]) == settings(entries[name])}
    renamed: dict[str, str] = {}
    for name, entry in entries.items():
        for old, other in stored.items():
            free = not ({name, old} & kept or old in renamed or name in renamed.values())
            if free and settings(other) == settings(entry) and could_be(other.fingerprint, entry.fingerprint):
                renamed[old] = name
    # The options of the user's strategy get their types only in the checks, so they cannot be compared before.
    for name in (entries.keys() & stored.keys()) - renamed.keys() if found or role != "strategy" else ():
        remedy = "" if role == "strategy" else f", or give this {role} another name"
        _refuse_change(f"{name}'s ", settings(stored[name]), settings(entries[name]), remedy)
    _rename(manifest, role, renamed)

    known = manifest.fingerprints
    merge_or_refuse(known, {Key(role, name): one.fingerprint for name, one in entries.items() if one.fingerprint})
    for name, entry in entries.items():
        stored[name] = replace(entry, fingerprint=known.get(Key(role, name)))


def _rename(manifest: Manifest, role: Role, names: Mapping[str, str]) -> None:
    stored = manifest.entries(role)
    entries = {names.get(name, name): entry for name, entry in stored.items()}
    stored.clear()
    stored.update(entries)

    def renamed(holder: Any) -> Any:
        old = getattr(holder, role, "")
        return replace(holder, **{role: names[old]}) if old in names else holder

    manifest.cells = {key: renamed(cell) for key, cell in manifest.cells.items()}
    manifest.pairs = [renamed(pair) for pair in manifest.pairs]


def _admit_pair(manifest: Manifest, facts: PairFacts) -> None:
    try:
        stored = manifest.pair(facts.generator, facts.classifier)
    except KeyError:
        manifest.pairs.append(facts)
        return
    keys = "class_names", "generator_classes", "attacked", "conditional"  # a model's own code may declare these
    before, now = ({key: getattr(pair, key) for key in keys} for pair in (stored, facts))
    _refuse_change(f"{facts.classifier}'s ", before, now)
    if facts.check_accuracy and not stored.accuracy:  # the check may be turned on, or become possible, later
        manifest.pairs[manifest.pairs.index(stored)] = replace(facts, precision=stored.precision)
