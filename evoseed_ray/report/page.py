"""Writes `report.html`, a page that needs no other file. Each table and plot is also written as a file for a paper."""

from pathlib import Path
from typing import Any

from evoseed_ray.storage.derived_files import REPORT, DerivedFiles
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.run_folder import RunFolder

from . import published, summary
from .audit.page import audit_files
from .cell_stats import CellStats, by_pair, strategy_label
from .drawing import Plot
from .formats import Table, share
from .plots import MAX_PAIRS, Plots
from .rendering import part_files, render, with_thumbnails
from .results import Results
from .sampling import shuffled
from .tables import Tables, state

EXAMPLES, MAX_ROWS = 18, 400


def _examples(results: Results, cells: list[CellStats]) -> list[dict[str, Any]]:
    chosen = shuffled(results.attacks[results.attacks.success & ~results.attacks.wrong_start], "examples")[:EXAMPLES]
    rows, by_id = with_thumbnails(results, chosen), {cell.id: cell for cell in cells}
    for row in rows:
        row["strategy_label"] = strategy_label(by_id[row["cell"]])
        row["has_confidence"] = results.manifest.pair(row["generator"], row["classifier"]).outputs != "labels"
    return rows


def _files(tables: Tables, made: list[Table], plots: list[Plot]) -> dict[str, bytes]:
    """Returns the files of the run folder's own report."""
    results, cells, pairs = tables.results, tables.cells, by_pair(tables.cells)
    page = render(
        "page.html.jinja",
        judge=results.judge_name,
        findings=summary.findings(cells),
        caveats=summary.caveats(results, cells),
        settings=summary.settings(results),
        pairs=pairs[:MAX_PAIRS],
        more_pairs=max(0, len(pairs) - MAX_PAIRS),
        examples=_examples(results, cells),
        tables={table.slug: table for table in made},
        plots=plots,
        paper=tables.is_paper,
        assumptions=published.ASSUMPTIONS if tables.is_paper else (),
        max_rows=MAX_ROWS,
        share=share,
        state=state,
        strategy_label=strategy_label,
    )
    return part_files(made, plots) | {"report.html": page}


def write_parts(results: Results, folder: Folder) -> tuple[list[Table], list[Plot]]:
    """Writes the tables and the plots to any folder, and deletes those of an earlier call that no longer apply."""
    tables = Tables(results)
    made, plots = tables.all(), Plots(tables).all()
    files = part_files(made, plots)
    if folder.local and Path(folder.root).resolve() == Path(results.store.root).resolve():
        # The run folder's own report would otherwise be deleted.
        files = files | audit_files(results)[1] if results.manifest.audit else _files(tables, made, plots)
    DerivedFiles(folder, REPORT).replace(files, files.items())
    return made, plots


def write_report(store: RunFolder) -> str:
    """Replaces the run folder's report, and returns the path of its page."""
    results = Results.load(store)
    if results.manifest.audit:
        files = audit_files(results)[1]
    else:
        tables = Tables(results)
        files = _files(tables, tables.all(), Plots(tables).all())
    DerivedFiles(store, REPORT, overwrite_edits=True).replace(files, files.items())
    return f"{store}/report.html"
