"""Writes an audit's `report.html` and `audit.json`, with its tables and plots as files."""

from dataclasses import replace
from typing import Any

import pandas as pd

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.report import summary
from evoseed_ray.report.rendering import part_files, render, with_thumbnails
from evoseed_ray.report.results import Results
from evoseed_ray.storage.derived_files import REPORT, DerivedFiles
from evoseed_ray.storage.run_folder import RunFolder

from . import sentences
from .curves import curves
from .outcome import Audit
from .ranking import Model, Ranking
from .tables import audit_tables

PICTURES, MAX_ROWS = 6, 30
SURE = 0.9  # the judge's probability of the label


def _clearest(model: Model) -> pd.DataFrame:
    """The least change among the failures that the judge is sure of, with each class once before any comes again."""
    upheld = model.starts[model.starts.valid.fillna(False).astype(bool) & ~model.starts.wrong]
    ordered = upheld.assign(doubtful=upheld.judge_probability < SURE).sort_values(["doubtful", "change"])
    ordered["turn"] = ordered.groupby("label_name").cumcount()
    return ordered.sort_values(["doubtful", "turn"], kind="stable")[:PICTURES]


def _pictures(results: Results, model: Model) -> dict[str, Any]:
    wrong = model.starts[model.starts.wrong]
    return {
        "name": model.name,
        "failures": with_thumbnails(results, _clearest(model)),
        "wrong": with_thumbnails(results, wrong[: 2 * PICTURES]),
        "wrong_count": len(wrong),
    }


def audit_files(results: Results) -> tuple[Audit, dict[str, bytes]]:
    """Returns the outcome, and the report's files by their paths."""
    ranking = Ranking(results)
    tables, plots = audit_tables(ranking), curves(ranking)
    outcome = Audit.of(ranking, tables[0])
    page = render(
        "audit/page.html.jinja",
        audit=outcome,
        tables={table.slug: table for table in tables},
        plots=plots,
        pictures=[_pictures(results, model) for model in ranking.models],
        about_judge=sentences.about_judge(ranking),
        settings=summary.settings(results),
        levels=sentences.levels,
        max_rows=MAX_ROWS,
    )
    files = part_files(tables, plots) | {"audit.json": outcome.json(), "report.html": page}
    return replace(outcome, page=page.decode()), files


def write_audit(store: RunFolder) -> Audit:
    """Replaces the run folder's report. A judge that failed is an error, since the audit needs its verdicts."""
    results = Results.load(store)
    if note := next(filter(None, (score.note for score in results.judges)), None):
        raise EvoSeedError(f"the attacks are stored, but the judge failed, so there is no report: {note}")
    outcome, files = audit_files(results)
    DerivedFiles(store, REPORT, overwrite_edits=True).replace(files, files.items())
    return outcome
