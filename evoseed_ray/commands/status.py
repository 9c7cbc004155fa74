"""`evoseed status`: shows how far a run is."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from evoseed_ray.core.photographs import NO_CORRECT_DRAW, describe
from evoseed_ray.core.redaction import shareable
from evoseed_ray.core.terminal import columns
from evoseed_ray.storage.inventory import take_inventory
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Status:
    """How far a run is.

    `cells` has a dict for each cell: its columns, `attacks`, `stored`, `successes`, `no_start` and `errors`.
    Its `reasons` count the attacks in `no_start` by their reason.
    """

    location: str
    cells: list[dict[str, Any]]

    def total(self, key: str) -> int:
        return sum(cell[key] for cell in self.cells)

    @property
    def unfinished(self) -> int:
        return self.total("attacks") - self.total("stored") - self.total("no_start") - self.total("errors")

    def __str__(self) -> str:
        lines = [
            ["generator", "classifier", "strategy", "ε", "done", "fooled", "images per attack", "no start", "errors"]
        ]
        for cell in self.cells:
            stored = cell["stored"]
            lines.append(
                [
                    *(cell["generator"], cell["classifier"], cell["strategy"], f"{cell['eps']:.4g}"),
                    f"{stored + cell['no_start']}/{cell['attacks']}",
                    f"{cell['successes']}/{stored} = {cell['successes'] / stored:.0%}" if stored else "-",
                    f"{cell['generator_calls'] / stored:,.0f}" if stored else "-",
                    *(str(cell["no_start"]), str(cell["errors"])),
                ]
            )
        state = f"{self.unfinished:,} to go" if self.unfinished else "none to go"
        summary = f"{self.total('stored'):,} attacks stored in {shareable(self.location)}; "
        summary += f"{state}, {self.total('errors')} in error."
        reasons = sum((Counter(cell["reasons"]) for cell in self.cells), Counter[str]())
        if reasons.keys() - {NO_CORRECT_DRAW}:
            summary += f"\nAttacks with no start, by reason: {describe(reasons)}."
        if any(cell["generator"].startswith("mini-") for cell in self.cells):
            summary += "\nThe mini-* models are a demonstration, not the paper's models."
        return f"{columns(lines, left=3)}\n{summary}"

    __repr__ = __str__


def status(store: RunFolder) -> Status:
    manifest, counts = Manifest.load(store), take_inventory(store)
    cells = []
    for cell_id, cell in manifest.cells.items():
        count = vars(counts[cell_id])
        cells.append(
            {"cell": cell_id, **cell.columns, "attacks": cell.attacks}
            | {key: len(value) if isinstance(value, set) else value for key, value in count.items()}
        )
    return Status(str(store), cells)
