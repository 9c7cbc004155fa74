"""Measures the driver: its efficiency with many workers, the rows that it can store per second, and Ray's overhead."""

import argparse
import itertools
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import ray

from evoseed_ray.commands.check_models import Checked, check_models, pool_for
from evoseed_ray.commands.run import attack_all
from evoseed_ray.config.loader import load_job
from evoseed_ray.config.schema import Job
from evoseed_ray.core.specs import Attack, Cell
from evoseed_ray.execution.messages import Heartbeat, Ready, Setup, Task, Update
from evoseed_ray.execution.pool import Pool
from evoseed_ray.execution.ray_local import local_ray
from evoseed_ray.storage.admission import admit
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

MODELS = Path(__file__).with_name("models.py")
SLEEPING = {
    "generators": f"{MODELS}:sleeper",
    "classifiers": f"{MODELS}:steadfast",
    "strategies": "randseed",
    "generations": 1,
    "precision": "float32",
    "check_accuracy": False,
}


def manifest_of(job: Job, checked: Checked) -> Manifest:
    with tempfile.TemporaryDirectory() as empty:
        manifest = Manifest.load_or_new(RunFolder(empty), job.search)
    admit(manifest, job.cells, job.attacks, checked.fingerprints, checked.pairs)
    return manifest


@contextmanager
def warm_pool(settings: dict[str, Any], workers: int) -> Iterator[tuple[Pool, Manifest, Cell]]:
    """Opens a pool in which every worker has one core, and has loaded the cell's models."""
    job = load_job(settings | {"runtime": {"workers": workers, "cpus_per_worker": 1, "compile": False}})
    cell = job.cells[0]
    with pool_for(job) as pool:
        manifest = manifest_of(job, check_models(pool, job, upcoming=workers))
        while sum(slot.group == "warm" for slot in pool.slots) < workers:
            tasks = [Task(str(n), "warm", lambda worker: bool(worker.pair(cell))) for n in range(workers)]
            list(pool.results(tasks, upcoming=workers))
            time.sleep(0.2)
        yield pool, manifest, cell


def through_driver(pool: Pool, manifest: Manifest, attacks: list[Attack]) -> tuple[float, int]:
    """Returns the seconds until every row is in Parquet, and the images generated."""
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        attack_all(pool, RunFolder(out), manifest, attacks, Counter())
        seconds = time.perf_counter() - started
        return seconds, sum(RunFolder(out).read_table("attacks")["generator_calls"].to_pylist())


def efficiency() -> None:
    def rate(workers: int) -> float:
        with warm_pool(SLEEPING, workers) as (pool, manifest, cell):
            return (
                32 * workers / through_driver(pool, manifest, [Attack(cell, index) for index in range(32 * workers)])[0]
            )

    with local_ray(num_cpus=16):
        one, many = rate(1), rate(16)
    print(f"1 actor {one:.2f} attacks/s, 16 actors {many:.2f}: {many / one / 16:.1%} efficiency")


@ray.remote(num_cpus=0)
class Echo:
    """A worker with no work to do: it answers every attack with the same full-size row."""

    def __init__(self, outcome: Any) -> None:
        self.outcome = outcome

    def advance(self, ids: list[str]) -> Update:
        result = self.outcome
        return Update([(key, replace(result, seed=result.seed.copy(), start_seed=result.seed.copy())) for key in ids])


def ceiling() -> None:
    instant = SLEEPING | {"generators": f"{MODELS}:instant"}
    job = load_job(instant | {"runtime": {"workers": 0}})
    with pool_for(job) as pool:
        manifest = manifest_of(job, check_models(pool, job))
        ((_, outcome),) = itertools.chain.from_iterable(step.ended for step in pool.run([Attack(job.cells[0], 0)]))

    class Remote:
        def __init__(self) -> None:
            self.actor = Echo.remote(outcome)  # type: ignore[attr-defined]

        def setup(self) -> Future[Any]:
            return ray.put(Ready("echo")).future()

        def advance(self, items: Iterable[Any], known: Any) -> Future[Any]:
            return self.actor.advance.remote([item.id for item in items]).future()

        def take_heartbeats(self) -> list[Heartbeat]:
            return []

        def stop(self) -> None:
            ray.kill(self.actor)

    job = load_job(instant | {"runtime": {"workers": 2, "in_flight": 1}})  # one row per call, the worst case
    with tempfile.TemporaryDirectory() as out, pool_for(job) as pool:
        pool.backend.start = Remote  # type: ignore[method-assign]
        done = 0
        for count in (500, 5000, 10_000):
            started = time.perf_counter()
            attack_all(
                pool,
                RunFolder(out),
                manifest,
                [Attack(job.cells[0], done + index) for index in range(count)],
                Counter(),
            )
            done, rows = done + count, count / (time.perf_counter() - started)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            print(f"{done:,} rows of 31 kB stored: {rows:,.0f} rows/s, the driver's peak memory {peak:,.0f} MB")


def overhead() -> None:
    """The two sides take turns at the same attacks, since a shared machine's speed drifts."""
    import torch

    from evoseed_ray.engine.evaluator import Evaluator
    from evoseed_ray.engine.scheduler import Scheduler
    from evoseed_ray.execution.worker import Worker

    torch.set_num_threads(1)

    def bare(worker: Worker, attacks: list[Attack]) -> tuple[float, int]:
        pair, started = worker.pair(attacks[0].cell), time.perf_counter()
        scheduler = Scheduler(Evaluator(pair.generator), pair.image_shape)
        scheduler.submit(attacks, worker.strategy(attacks[0].cell), pair.classifier, pair.labels)
        ended: list[Any] = list(itertools.chain.from_iterable(scheduler.steps()))
        return time.perf_counter() - started, sum(result.generator_calls for _, result in ended)

    for title, generations, count in (("long", 12, 8), ("short", 1, 64)):
        job = {"generators": "mini-vp", "classifiers": "mini-linf", "generations": generations}
        with warm_pool(job, 1) as (pool, manifest, cell):
            worker = Worker(Setup(compile=False), "cpu")
            batches = [[Attack(cell, count * turn + index) for index in range(count)] for turn in range(11)]
            rounds = np.array([(bare(worker, batch), through_driver(pool, manifest, batch)) for batch in batches])[1:]
        seconds, images = rounds.T  # each by side and round
        alone, through_ray = images.sum(1) / seconds.sum(1)
        kept = (images[1] / seconds[1]) / (images[0] / seconds[0])
        print(
            f"{title} attacks: bare engine {alone:.0f} images/s, through Ray and into Parquet {through_ray:.0f}: "
            f"{through_ray / alone:.1%} ({kept.min():.0%} to {kept.max():.0%} by round)"
        )


if __name__ == "__main__":
    parts = {"efficiency": efficiency, "ceiling": ceiling, "overhead": overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
