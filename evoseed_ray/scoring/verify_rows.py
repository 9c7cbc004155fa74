"""Checks some stored attacks of one cell against the models, on a worker."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import torch

from evoseed_ray.core.images import Floats, from_png, to_pixels
from evoseed_ray.core.outcomes import change, radius
from evoseed_ray.core.photographs import PhotographStart
from evoseed_ray.core.specs import Cell
from evoseed_ray.engine.model_checks import CheckedPair
from evoseed_ray.engine.objective import fooled
from evoseed_ray.engine.seeds import start_draws
from evoseed_ray.execution.worker import Worker

PIXEL_TOLERANCE = 1.0  # the mean difference, in levels of 255, that an image may have when it is generated again
TIE = 1e-3  # logits that are this close may change places on another device
_SEEDS, _IMAGES = ("start_seed", "seed"), ("start_image", "image")
Start = PhotographStart | int | None  # a photograph, or the number of the draw that the judge chose


@dataclass(frozen=True)
class _Row:
    """A stored attack. Each array holds its start first and its end second."""

    attack_id: str
    index: int
    draws: int
    label: int
    condition: int
    target: int
    prediction: int
    success: bool
    wrong_start: bool
    radius: float | None  # these two are null in the rows of format 1
    change: float | None
    photograph: str | None  # these two are null where the start was drawn
    start_error: float | None
    seeds: Floats
    images: Floats


def _decode(row: pa.Table, pair: CheckedPair) -> _Row | None:
    (plain,) = row.drop_columns([*_SEEDS, *_IMAGES]).to_pylist()
    try:
        seeds = [np.asarray(row[name][0].values, np.float32).reshape(pair.generator.seed_shape) for name in _SEEDS]
        images = [from_png(row[name][0].as_py()).reshape(pair.image_shape) for name in _IMAGES]
    except OSError, ValueError, TypeError, SyntaxError:
        return None
    if any(
        value is None for name, value in plain.items() if name not in ("radius", "change", "photograph", "start_error")
    ):
        return None
    return _Row(**plain, seeds=np.stack(seeds), images=np.stack(images))


def _is_answer(logits: Floats, index: int) -> bool:
    return 0 <= index < len(logits) and logits[index] >= logits.max() - TIE


def _start_checks(cell: Cell, row: _Row, start: Start) -> dict[str, bool]:
    """Returns, by the text of each possible fault, whether the row is free of it."""
    if cell.search.clear_starts:
        if not isinstance(start, int):
            return {"the run keeps no draw for it": False}
        drawn = next(start_draws(cell.search.seed, start, row.seeds.shape[1:]))
        return {"the start seed is not the one that the judge chose": np.array_equal(drawn, row.seeds[0])}
    if not cell.search.starts:
        draws = start_draws(cell.search.seed, row.index, row.seeds.shape[1:])
        drawn = next(islice(draws, max(0, min(row.draws, cell.search.max_draws) - 1), None))
        return {"the start seed is not the one that its index draws": np.array_equal(drawn, row.seeds[0])}
    if not isinstance(start, PhotographStart):
        return {"the run keeps no seed for its photograph": False}
    error = change(start.found.pixels, to_pixels(row.images[0]))
    return {
        f"its photograph should be {start.name}": row.photograph == start.name,
        "its label is not its photograph's": (row.label, row.condition) == (start.label, start.found.condition),
        "the start seed is not its photograph's": np.array_equal(start.found.seed, row.seeds[0]),
        f"start_error should be {error:.7g}": row.start_error is not None and math.isclose(row.start_error, error),
        "the start image is too far from its photograph": error <= cell.search.max_start_error + PIXEL_TOLERANCE,
    }


def _faults(cell: Cell, row: _Row, start: Start, differences: Floats, logits: Floats) -> list[str]:
    distance = radius(*row.seeds)
    checks = {
        f"the seed is {distance:.7g} from its start, outside ε = {cell.eps:g}": distance <= cell.eps,
        **_start_checks(cell, row, start),
        "the classifier gives the stored image another prediction": _is_answer(logits[1], row.prediction),
        "the start image is not classified as its label": row.wrong_start or _is_answer(logits[0], row.label),
        "success does not follow from the prediction": row.success == fooled(row.prediction, row.label, row.target),
    }
    measured = ("radius", row.radius, distance), ("change", row.change, change(*to_pixels(row.images)))
    for name, value, found in measured:
        checks[f"{name} is {value}, but should be {found:.7g}"] = value is None or math.isclose(value, found)
    for name, levels in zip(_IMAGES, differences, strict=True):
        checks[f"{name} differs from what its seed generates by {levels:.2f} levels"] = levels <= PIXEL_TOLERANCE
    return [fault for fault, holds in checks.items() if not holds]


def faults(cell: Cell, stored: pa.Table, starts: Mapping[int, Start], worker: Worker) -> dict[str, list[str]]:
    """Returns what is wrong with each row, by its id. The list of a correct row is empty."""
    pair = worker.pair(cell)
    found = {attack_id: ["its seeds or images cannot be read"] for attack_id in stored["attack_id"].to_pylist()}
    rows = [row for at in range(len(stored)) if (row := _decode(stored.slice(at, 1), pair))]
    if not rows:
        return found
    conditions, differences, logits = [max(row.condition, 0) for row in rows], [], []
    for side in (0, 1):
        images = torch.from_numpy(np.stack([row.images[side] for row in rows]))
        again = pair.generator.exact(np.stack([row.seeds[side] for row in rows]), conditions).cpu()
        differences.append((255 * (again - images).abs().flatten(1).mean(1)).numpy())
        logits.append(pair.classifier(images).cpu().numpy())
    for row, levels, scores in zip(rows, np.stack(differences, 1), np.stack(logits, 1), strict=True):
        found[row.attack_id] = _faults(cell, row, starts.get(row.index), levels, scores)
    return found
