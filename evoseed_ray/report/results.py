"""A run folder as DataFrames, in an order that does not depend on how the rows were stored."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from evoseed_ray.core.class_matching import OTHER
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import unresolved
from evoseed_ray.core.redaction import shareable
from evoseed_ray.scoring.current import Score, current_scores
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import ATTACKS, BULKY, ERRORS, NO_START, SCHEMAS
from evoseed_ray.storage.score_schemas import LABELS

from .verdicts import judge_columns

CELL = ["generator", "classifier", "strategy", "eps"]


def _rows(store: RunFolder, manifest: Manifest, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The names come from the manifest, because a block may still hold those that it was written with."""
    rows = store.read_table(table, columns).to_pandas()
    known = rows.cell.isin(list(manifest.cells))
    if not known.all():
        log.warning(f"{(~known).sum():,} rows of {table} are left out, because their cell is not in run.json")
    rows = rows[known].sort_values("attack_id", ignore_index=True)
    for name in ("generator", "classifier", "strategy", "access"):
        names = {key: getattr(cell, name) for key, cell in manifest.cells.items()}
        rows[name] = rows.cell.map(names).astype(rows.cell.dtype)
    return rows


def aligned(score: Score, attacks: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each attack. Its values are missing where the attack has no score."""
    rows = score.rows.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get)
    return rows.drop_duplicates("attack_id").set_index("attack_id").reindex(attacks.attack_id).set_axis(attacks.index)


def _scored_attacks(store: RunFolder, manifest: Manifest, images: bool) -> tuple[pd.DataFrame, list[Score]]:
    attacks = _rows(store, manifest, ATTACKS, [name for name in SCHEMAS[ATTACKS].names if images or name not in BULKY])
    if (twice := attacks.attack_id[attacks.attack_id.duplicated()]).size:
        raise EvoSeedError(f"{store}/{ATTACKS} holds attack {twice.iloc[0]} twice; remove the file that was added")
    scores = current_scores(store, manifest, dict(zip(attacks.attack_id, attacks.cell, strict=True)))
    for score in scores:
        if names := score.measure.result_columns:
            attacks = attacks.assign(**aligned(score, attacks)[list(names)].rename(columns=names))
    attacks = attacks.assign(**judge_columns([aligned(one, attacks) for one in scores if one.measure.name == "judge"]))
    attacks["taken_for"] = attacks.prediction_name
    for score in scores if (attacks.prediction_name == OTHER).any() else ():
        if score.request.attacked and score.request.model:
            answers = aligned(score, attacks).answer
            own = (attacks.classifier == score.request.model.name) & (attacks.taken_for == OTHER) & answers.notna()
            attacks["taken_for"] = attacks.taken_for.mask(own, answers)
    accepted = attacks.judge_start_agrees.fillna(False).astype(bool)
    return attacks.assign(valid=(attacks.success & attacks.judge_agrees).where(accepted)), scores


def load_results(out: str | Path, *, images: bool = True) -> pd.DataFrame:
    """Returns one row per attack, with its current scores. With `images=False`, seeds and PNGs are left out."""
    store = RunFolder(out)
    return _scored_attacks(store, Manifest.load(store), images)[0].drop(columns="file")


@dataclass(frozen=True)
class Results:
    """All that a report needs of a run folder, without the seeds and the images."""

    store: RunFolder
    manifest: Manifest
    scores: list[Score]
    attacks: pd.DataFrame
    no_start: pd.DataFrame
    errors: pd.DataFrame
    transfer: pd.DataFrame  # says for each attack (a row) whether it fooled each classifier (a column)
    quality: pd.DataFrame
    labels: pd.DataFrame  # the answers from labelling sheets

    @classmethod
    def load(cls, store: RunFolder) -> Results:
        manifest = Manifest.load(store)
        attacks, scores = _scored_attacks(store, manifest, images=False)
        no_start, errors = _rows(store, manifest, NO_START), _rows(store, manifest, ERRORS)
        no_start = no_start[~no_start.attack_id.isin(attacks.attack_id)]
        errors = errors[errors.attack_id.isin(unresolved(errors.attack_id, attacks.attack_id, no_start.attack_id))]
        errors = errors.assign(error=errors.error.map(shareable, na_action="ignore"))
        transfer = pd.DataFrame(index=attacks.index)
        for score in scores:
            if score.measure.name == "transfer" and score.request.model and len(score.rows):
                transfer[score.request.model.name] = aligned(score, attacks).fooled
        quality = next(score.rows for score in scores if score.measure.name == "quality").to_pandas()
        labels = store.read_table(LABELS).to_pandas()
        return cls(store, manifest, scores, attacks, no_start, errors, transfer, quality, labels)

    def score(self, measure: str) -> Score:
        return next(score for score in self.scores if score.measure.name == measure)

    @property
    def judges(self) -> list[Score]:
        return [score for score in self.scores if score.measure.name == "judge"]

    @property
    def judge_name(self) -> str | None:
        """None if no attack has a current answer of a judge."""
        names = [score.request.model.name for score in self.judges if score.request.model and len(score.rows)]
        return " and ".join(names) if len(names) == len(self.judges) else None

    def images(self, attacks: pd.DataFrame, column: str) -> Iterator[tuple[str, bytes]]:
        """Yields the id and one PNG of each of `attacks`. Only one block is in memory at a time."""
        for _, rows in attacks.groupby("file"):
            found = self.store.fetch(zip(rows.attack_id, rows.file, strict=True), [column])
            yield from ((attack_id, row[column]) for attack_id, row in found.items())
