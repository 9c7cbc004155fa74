"""The outcome of an audit as plain data: what `audit.json` holds, and what `audit()` returns."""

import html
import json
import math
from dataclasses import dataclass, field
from typing import Any

from evoseed_ray.core.terminal import columns
from evoseed_ray.report.formats import Table
from evoseed_ray.report.statistics import Rate

from . import sentences
from .changes import Estimate
from .ranking import Comparison, Model, Ranking


def _with_interval(key: str, found: Estimate | Rate) -> dict[str, float | None]:
    """JSON has no infinity, so a value that is unbounded or unknown is null."""
    low, high = found.interval if isinstance(found, Rate) else (found.low, found.high)
    values = {key: found.value, f"{key}_low": low, f"{key}_high": high}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _model(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "rank": model.rank,
        **_with_interval("change", model.changes.median),
        "change_with_transfer": model.with_transfer.median.value,
        **_with_interval("accuracy", model.accuracy),
        **_with_interval("upheld", model.upheld),
        **_with_interval("controls_rejected", model.controls_rejected),
        "censored": model.censored,
        "weak_search": model.has_weak_search,
        "access": model.access,
        "searches": [{"strategy": strategy, "eps": eps} for strategy, _, eps in sorted(model.searches)],
    }


def _difference(one: Comparison) -> dict[str, Any]:
    return {
        "first": one.first.name,
        "second": one.second.name,
        **_with_interval("difference", one.difference.estimate),
        "p": one.difference.p,
        "more_robust": one.winner and one.winner.name,
        "starts_needed": one.starts_needed,
    }


@dataclass(frozen=True, repr=False)
class Audit:
    """The outcome of an audit. docs/audit.md explains the fields. In a notebook, it shows the report."""

    answer: str
    most_robust: str | None
    models: list[dict[str, Any]]
    differences: list[dict[str, Any]]
    caveats: list[str]
    protocol: int
    departures: list[str]
    generator: str
    judge: str | None
    photographs: bool
    seed: int
    starts: int
    complete: bool
    report: str = field(compare=False)  # the path of the page; this field and the later ones are not in audit.json
    table: Table = field(compare=False)
    page: str = field(default="", compare=False)

    @classmethod
    def of(cls, ranking: Ranking, table: Table) -> Audit:
        results, manifest = ranking.results, ranking.results.manifest
        assert manifest.audit
        ended = len(results.attacks) + len(results.no_start)
        return cls(
            sentences.answer(ranking),
            ranking.most_robust.name if ranking.most_robust else None,
            [_model(model) for model in ranking.models],
            [_difference(one) for one in ranking.comparisons],
            sentences.caveats(ranking),
            manifest.audit.protocol,
            sentences.departures(manifest),
            generator=next(iter(manifest.generators)),
            judge=results.judge_name,
            photographs=bool(manifest.search.starts),
            seed=manifest.search.seed,
            starts=ranking.starts,
            complete=ended >= sum(cell.attacks for cell in manifest.cells.values()),
            report=f"{results.store}/report.html",
            table=table,
        )

    def json(self) -> bytes:
        stored = {key: value for key, value in vars(self).items() if key not in ("report", "table", "page")}
        return json.dumps(stored, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n"

    def below(self, levels: float) -> dict[str, str]:
        """Returns the models that are not shown to need a change of `levels`, each with the reason."""

        def reason(model: dict[str, Any]) -> str | None:
            if (change := min(model["change"], model["change_with_transfer"])) < levels:
                return f"its change is {sentences.levels(change)}"
            if model["access"] != "gradients":
                return "it gives no gradients, so its change is only an upper bound"
            return "its search was too weak to tell" if model["weak_search"] else None

        return {model["name"]: found for model in self.models if (found := reason(model))}

    def __str__(self) -> str:
        def text(row: dict[str, Any]) -> list[str]:
            return [f"{entry.text} {entry.detail[entry.detail.find('[') :]}".strip() for entry in row.values()]

        table = columns([self.table.headings, *map(text, self.table.rows)], left=2)
        notes = "".join(f"Note: {caveat}\n" for caveat in self.caveats)
        return f"{self.answer}\n\n{table}\n\n{notes}The report is {self.report}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        """A frame keeps the page's style apart from the notebook's."""
        return f'<iframe sandbox srcdoc="{html.escape(self.page)}" style="width:100%;height:640px;border:0"></iframe>'
