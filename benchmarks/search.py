"""Compares strategies in a scored run folder: their successes, and what each one cost.

It compares probe with evoseed, and each strategy without a draft with the same strategy with one.
"""

import argparse
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from evoseed_ray.report.cell_stats import CellStats, cell_stats
from evoseed_ray.report.compare import pair_up, paired
from evoseed_ray.report.formats import share
from evoseed_ray.report.results import Results
from evoseed_ray.storage.run_folder import RunFolder

# What a classifier call costs, in generated images.
PRICES = {"generator calls": 0, "cost at 1/140": 1 / 140, "cost at 1/19": 1 / 19}


def saving(pairs: pd.DataFrame, costs: Sequence[pd.Series], per: str | None) -> str:
    """Returns each side's cost per attack, or per true value of `per`, and the ratio with a 95% bootstrap interval."""
    samples = np.vstack([np.arange(len(pairs)), np.random.default_rng(0).integers(len(pairs), size=(2000, len(pairs)))])
    a, b = (
        cost.to_numpy(float)[samples].sum(1)
        / (np.maximum(pairs[f"{per}_{side}"].to_numpy(bool)[samples].sum(1), 0.5) if per else len(pairs))
        for side, cost in zip("ab", costs, strict=True)
    )
    low, high = np.percentile((a / b)[1:], [2.5, 97.5])
    return f"{a[0]:,.0f} → {b[0]:,.0f}: {a[0] / b[0]:.1f}× [{low:.1f}, {high:.1f}]"


def network_calls(pairs: pd.DataFrame, old: CellStats, new: CellStats) -> list[pd.Series]:
    """A cell with a draft pays for all of its tuning, in equal parts per attack."""
    return [
        pairs[f"network_calls_{side}"] + (cell.draft.tuning_calls / len(cell.attacks) if cell.draft else 0)
        for side, cell in zip("ab", (old, new), strict=True)
    ]


def describe(old: CellStats, new: CellStats) -> dict[str, str]:
    pairs, accepted = pair_up(old.attacks, new.attacks)[0], pair_up(old.accepted, new.accepted)[0]
    lines = {}
    for title, outcome, rates in (
        ("fooled", "success", (old.raw, new.raw)),
        ("upheld", "valid", (old.judged, new.judged)),
    ):
        shares = " → ".join(f"{entry.text} {entry.detail}" for entry in map(share, rates))
        lines[title] = f"{shares}, paired p = {paired(pairs, outcome).p:.2g}"
    lines["mean SSIM"] = f"{old.ssim[0]:.3f} → {new.ssim[0]:.3f}"
    counted = old.has_network_calls and new.has_network_calls
    if counted and len(pairs):
        lines["network calls per attack"] = saving(pairs, network_calls(pairs, old, new), None)
    if counted and len(accepted):
        lines["network calls per upheld success"] = saving(accepted, network_calls(accepted, old, new), "valid")
    for name, price in PRICES.items() if len(accepted) else ():
        costs = [accepted[f"generator_calls_{side}"] + price * accepted[f"classifier_calls_{side}"] for side in "ab"]
        lines[f"{name} per upheld success"] = saving(accepted, costs, "valid")
    return lines


def comparable(old: CellStats, new: CellStats) -> bool:
    if (old.generator, old.classifier, old.eps) != (new.generator, new.classifier, new.eps):
        return False
    same_strategy = old.strategy.partition(" (")[0] == new.strategy.partition(" (")[0]
    return (old.strategy, new.strategy) == ("evoseed", "probe") or (same_strategy and not old.draft and bool(new.draft))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    for first, second in permutations(cell_stats(Results.load(RunFolder(parser.parse_args().folder))), 2):
        if comparable(first, second):
            print(f"{first.generator} {first.classifier} {first.eps}: {first.strategy} → {second.strategy}")
            print("".join(f"  {name}: {text}\n" for name, text in describe(first, second).items()), end="")
