"""`evoseed verify`: generates every stored image again in float32, and checks each row against the models."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.core.photograph_classes import folder_labels
from evoseed_ray.core.photograph_folders import PhotographFolder
from evoseed_ray.core.photographs import PhotographStart
from evoseed_ray.core.specs import Cell
from evoseed_ray.core.terminal import Ticker
from evoseed_ray.execution.messages import Task
from evoseed_ray.storage.clear_draws import load_draws
from evoseed_ray.storage.manifest import BLOCK_ROWS, Manifest
from evoseed_ray.storage.photograph_seeds import SeedTable
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.trust import require_allowed

from .tasks import Place, RowReader, pool_for_run, results, rows_per_task, split, stored_places, windows

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

_COLUMNS = "index draws label condition target prediction success wrong_start start_seed seed start_image image"
_COLUMNS += " radius change photograph start_error"


def _check(
    cell: Cell, rows: pa.Table, starts: Mapping[int, PhotographStart | int | None], worker: Worker
) -> dict[str, list[str]]:
    from .verify_rows import faults  # here, so that the driver never imports torch

    return faults(cell, rows, starts, worker)


def _photographs(store: RunFolder, manifest: Manifest, cell: Cell, indices: list[int]) -> dict[int, PhotographStart]:
    """Returns the starts that the run keeps for these attacks. The folder of photographs is not needed."""
    folder, pair = PhotographFolder(manifest.photographs), manifest.pair(cell.generator.name, cell.classifier.name)
    labels = folder_labels(folder.class_names, pair.class_names, pair.generator_classes, pair.attacked, cell.search)
    places = dict(enumerate(folder.order(labels)))
    seeds = SeedTable(store, manifest, cell.generator.name).read(places.keys() & indices)
    return {
        index: PhotographStart(folder.names[places[index]], labels[folder.classes[places[index]]], found)
        for index, found in seeds.items()
    }


def _chosen_draws(store: RunFolder, manifest: Manifest, cell: Cell) -> dict[int, int | None]:
    """Returns the number of the draw that the judge chose for each attack."""
    draws = load_draws(store, manifest, cell.generator.name) if cell.search.clear_starts else None
    return draws.choose(manifest.cells[cell.id].attacks, cell.search.max_draws).draws if draws else {}


def _tasks(store: RunFolder, manifest: Manifest, places: Sequence[Place], most: int) -> Iterator[tuple[Task, int]]:
    reader = RowReader(store, _COLUMNS.split())
    for cell_id, members in groupby(places, lambda place: place.cell):
        cell = manifest.cell(cell_id)
        pair = manifest.pair(cell.generator.name, cell.classifier.name)
        draws = _chosen_draws(store, manifest, cell)
        for part in split(list(members), min(most, rows_per_task(pair.image_shape, pair.seed_shape))):
            rows = reader.read(part)
            indices = rows["index"].to_pylist()
            starts: Mapping[int, PhotographStart | int | None] = {index: draws.get(index) for index in indices}
            if cell.search.starts:
                starts = _photographs(store, manifest, cell, indices)
            yield Task(part[0].attack_id, cell.pair, partial(_check, cell, rows, starts)), rows.nbytes


def verify(folder: str | Path, workers: int | None = None, *, trust: bool = False) -> str:
    """Logs what is wrong with each row that fails, and then raises."""
    store = RunFolder(folder)
    manifest = Manifest.load(store)
    refs = [manifest.spec("generator", name).ref for name in manifest.generators]
    refs += [manifest.spec("classifier", name).ref for name in manifest.classifiers]
    require_allowed(store, refs, trust=trust)
    stored = stored_places(store)
    counts = Counter(place.attack_id for place in stored)
    faults = {attack_id: ["it is stored twice"] for attack_id, count in counts.items() if count > 1}
    faults |= {place.attack_id: ["its cell is not in run.json"] for place in stored if place.cell not in manifest.cells}
    places, done = [place for place in stored if place.attack_id not in faults], 0
    with pool_for_run(manifest, workers, refs) as pool, Ticker(len(places)) as ticker:
        pool.known = manifest.fingerprints
        share = math.ceil(len(places) / max(1, pool.backend.capacity()))  # so that a small run uses every worker too
        for window in windows(_tasks(store, manifest, places, min(share, BLOCK_ROWS))):
            for _, found in results(pool, window):
                faults |= {attack_id: reasons for attack_id, reasons in found.items() if reasons}
                done += len(found)
                ticker.show(done, f"Verified: {done:,}/{len(places):,}")
    for attack_id, reasons in sorted(faults.items()):
        log.info(f"{attack_id}: {'; '.join(reasons)}")
    if faults:
        raise EvoSeedError(f"{len(faults)} of {len(counts):,} rows fail")
    return f"All {len(counts):,} rows hold."
