"""Times status, resume and report on a made-up run of the paper's shape, with rows of CIFAR-10's size."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from evoseed_ray import run
from evoseed_ray.scoring.registry import wanted_scores
from evoseed_ray.scoring.settings import score_settings
from evoseed_ray.storage.manifest import BLOCK_ROWS, Manifest
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import ATTACKS
from evoseed_ray.storage.score_index import ScoreIndex, ScoreRecord
from evoseed_ray.storage.score_tables import attack_digests

from .commands import MODELS, timed

JOB = {
    "generators": [{"model": f"{MODELS}:instant", "name": f"generator-{n}"} for n in "ab"],
    "classifiers": [{"model": f"{MODELS}:steadfast", "name": f"classifier-{n}"} for n in "abcd"],
    "strategies": ["evoseed", {"strategy": "randseed", "eps": 0.1}],
    "eps": [0.1, 0.2, 0.3],
    "attacks": 1,
    "population": 2,
    "generations": 1,
    "covariance": "diagonal",
    "check_accuracy": False,
    "score": {"judge": "mini-judge", "features": "none"},
}


def _make_up_attacks(store: RunFolder, manifest: Manifest, seed_values: int, rng: np.random.Generator) -> None:
    for cell_id, cell in manifest.cells.items():
        template = store.read_block(ATTACKS, manifest.block_name(cell_id, 0)).take([0] * BLOCK_ROWS)
        for first in range(0, cell.attacks, BLOCK_ROWS):
            indices = np.arange(first, first + BLOCK_ROWS)
            labels, predictions = rng.integers(10, size=(2, BLOCK_ROWS))
            generations = rng.integers(1, 101, BLOCK_ROWS)
            values: dict[str, Any] = {"attack_id": [f"{cell_id}-{index:07d}" for index in indices], "index": indices}
            values |= {"label": labels, "label_name": labels.astype(str), "success": labels != predictions}
            values |= {"prediction": predictions, "prediction_name": predictions.astype(str)}
            values |= {"generations": generations, "generator_calls": 28 * generations + 2}
            values |= dict.fromkeys(("seed", "start_seed"), [np.ones(seed_values, np.float32)] * BLOCK_ROWS)
            columns = {key: values.get(key, template[key]) for key in template.column_names}
            store.write_block(ATTACKS, manifest.block_name(cell_id, first), pa.table(columns, template.schema))


def _make_up_scores(store: RunFolder, manifest: Manifest, rng: np.random.Generator) -> None:
    digests, records = attack_digests(store), []
    for at, wanted in enumerate(wanted_scores(score_settings(manifest, []), manifest)):
        if wanted.request.unavailable:
            continue
        table = f"scores/made_up_{at}"
        for ids in np.reshape(sorted(digests), (-1, BLOCK_ROWS)).tolist():
            rows = [
                {
                    "attack_id": key,
                    "inputs": digests[key],
                    "ssim": a,
                    "agrees": a < 0.6,
                    "start_agrees": b < 0.9,
                    "fooled": c < 0.4,
                }
                for key, (a, b, c) in zip(ids, rng.random((BLOCK_ROWS, 3)).tolist(), strict=True)
            ]
            cell_id, index = ids[0].split("-")
            store.write_block(
                table, manifest.block_name(cell_id, int(index)), pa.Table.from_pylist(rows, wanted.measure.schema)
            )
        records.append(ScoreRecord(*wanted.id, wanted.measure.version, table, "made up"))
    ScoreIndex(scores=records).save(store)


def make_up(out: str, attacks: int, seed_values: int) -> None:
    """Runs one real attack per cell, and copies it with random outcomes and scores."""
    store, rng = RunFolder(out), np.random.default_rng(0)
    run(JOB, out, settings=["runtime.workers=0"])
    manifest = Manifest.load(store)
    for cell in manifest.cells.values():
        cell.attacks = attacks
    manifest.save(store)
    _make_up_attacks(store, manifest, seed_values, rng)
    _make_up_scores(store, manifest, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, help="a multiple of 1,600")
    parser.add_argument("--seed-values", type=int, default=3072, help="fewer make the files smaller")
    parser.add_argument("--keep", help="a folder to make the run in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, job = args.keep or f"{scratch}/run", Path(scratch, "job.yaml")
        # This runs in a process of its own, or its memory would count toward the peak of every command below.
        with ProcessPoolExecutor(1, get_context("spawn")) as maker:
            maker.submit(make_up, out, args.rows // 32, args.seed_values).result()
        job.write_text(yaml.safe_dump(JOB | {"attacks": args.rows // 32}))
        timed("--help", "--help")
        timed("status, with no summary kept yet", "status", out)
        timed("resume, with no summary kept yet", "run", str(job), "--out", out, until="Working on")
        timed("resume", "run", str(job), "--out", out, until="Working on")
        timed("status", "status", out)
        timed("report", "report", out)
