"""`evoseed run`: checks a job, runs the attacks that are not stored yet, and stores what the workers return."""

import time
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from evoseed_ray.config.loader import load_job
from evoseed_ray.config.schema import Job
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.photographs import NO_START_ADVICE, describe
from evoseed_ray.core.specs import Attack, Cell
from evoseed_ray.core.terminal import Progress, kind_of
from evoseed_ray.execution.pool import Pool
from evoseed_ray.scoring.run import score_after_run, stored_references
from evoseed_ray.storage.admission import admit
from evoseed_ray.storage.derived_files import discard_derived
from evoseed_ray.storage.inventory import take_inventory
from evoseed_ray.storage.manifest import BLOCK_ROWS, Manifest, StoredAudit
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import ERRORS
from evoseed_ray.storage.score_index import drop_orphaned_scores
from evoseed_ray.storage.writer import Writer

from .check_models import check_models, pool_for
from .clear_starts import ClearStarts
from .photographs import Photographs
from .query_counts import OtherCalls, store_other_calls
from .registration import drafted_cells, keep_samplers, register
from .shared_starts import StartCache
from .status import Status, status

ERRORS_IN_A_ROW = 50  # after so many, it is the job that is broken and not one attack
INVENTORY_SECONDS = 60.0


def run(
    job: str | Path | Mapping[str, Any], out: str | Path, *, settings: Sequence[str] = (), report: bool = False
) -> Status:
    """Runs a job file, a preset or a mapping into the folder or `s3://` URI `out`. Call it again to resume.

    `settings` are KEY=VALUE overrides. With `report`, the run is also scored and its report is written.
    """
    launch = Launch(load_job(job, settings), RunFolder(out), report)
    with pool_for(launch.job, launch.scorers) as pool:
        launch.run(pool)
    if report:
        from evoseed_ray.report.page import write_report

        log.info(f"The report is {write_report(launch.store)}")
    return launch.verdict()


class Launch:
    """One go at a job. Making it refuses a job that does not fit the run folder, before any model is loaded."""

    def __init__(self, job: Job, store: RunFolder, score: bool, audit: StoredAudit | None = None) -> None:
        manifest = Manifest.load_or_new(store, job.search)  # this first look is not saved
        keep_samplers(job, manifest)
        self.photographs = Photographs.open(job, manifest) if job.starts else None
        if self.photographs:
            job = job.with_photographs(self.photographs.folder.digest)
            manifest = Manifest.load_or_new(store, job.search)
        self.job, self.store, self.score, self.audit = job, store, score, audit
        self.scorers = stored_references(store, manifest) if score else []
        self.passed = {(pair.generator, pair.classifier) for pair in manifest.pairs if pair.accuracy}
        self.cells = admit(manifest, job.cells, job.attacks)
        if (audit or manifest.audit) and len(manifest.generators) > 1:
            raise EvoSeedError(f"{store} holds an audit, which has one generator; use a new folder for another")
        self.pending = _pending(self.cells, job.attacks, store)
        log.info(f"Results go to {store}")

    def run(self, pool: Pool) -> None:
        names = [cell.classifier.name for cell in self.cells]
        try:
            with OtherCalls(self.store, pool.other_calls, names) as other_calls:
                self._run(pool, other_calls)
        except KeyboardInterrupt:
            log.info(f"Stopped. What was finished is in {self.store}; run the same command to go on.")
            raise

    def _run(self, pool: Pool, other_calls: OtherCalls) -> None:
        job, store, photographs, upcoming = self.job, self.store, self.photographs, len(self.pending.attacks)
        if photographs:
            job, checked = photographs.check(pool, job, self.passed, upcoming)
        else:
            checked = check_models(pool, job, self.passed, upcoming)
        cells = drafted_cells(store, job, checked, pool, upcoming)
        ready: Callable[[Sequence[Attack]], list[Attack]] = list
        if job.clear_starts:
            manifest = Manifest.load_or_new(store, job.search)
            admitted = admit(manifest, cells, job.attacks, checked.fingerprints, checked.pairs)
            starts = ClearStarts(pool, store, manifest, job, admitted, checked)
            checked, ready = replace(checked, pairs=starts.check(self.passed)), starts.with_starts
        manifest, cells = register(store, job, cells, checked, pool, photographs, self.audit)
        if photographs:
            ready = partial(photographs.with_starts, pool, store, manifest)
        pool.known, other_calls.admitted = manifest.fingerprints, True
        store_other_calls(store, pool.other_calls)
        drop_orphaned_scores(store)
        pending = _pending(cells, job.attacks, store)
        log.info(f"{len(pending.attacks):,} of {len(cells) * job.attacks:,} attacks are to do")
        if pending.attacks:
            discard_derived(store)
        failed_before = {attack.id for attack in pending.again}
        attack_all(pool, store, manifest, ready(pending.attacks), pending.before, failed_before)
        # Another driver on the same folder may have replaced a block at the same instant.
        while (pending := _pending(cells, job.attacks, store, remember=True)).fresh:
            attack_all(pool, store, manifest, ready(pending.fresh), Counter())
        self.cells, self.pending = cells, pending
        store.drop_resolved_errors()
        register(store, job, cells, checked, pool, photographs)  # workers on other devices may have joined
        if self.score:
            score_after_run(pool, store, job.references + job.score.references)

    def verdict(self) -> Status:
        """Returns the run's status, or raises if the job did not give what it asked for."""
        return _verdict(self.cells, self.pending.again, self.store)


@dataclass(frozen=True)
class _Pending:
    """The attacks that are still to do, and how the others ended."""

    fresh: list[Attack]
    again: list[Attack]  # these ended in an error
    before: Counter[str]

    @property
    def attacks(self) -> list[Attack]:
        return self.fresh + self.again


def _pending(cells: Sequence[Cell], attacks: int, store: RunFolder, remember: bool = False) -> _Pending:
    counts, pending = take_inventory(store, remember=remember), _Pending([], [], Counter())
    pairs = {pair: place for place, pair in enumerate(dict.fromkeys(cell.pair for cell in cells))}
    for cell in cells:
        count = counts[cell.id]
        # Pairs run side by side. Each begins at another block, so that they find each other's starts ready.
        first = pairs[cell.pair] * attacks // len(pairs) // BLOCK_ROWS * BLOCK_ROWS
        for index in sorted(set(range(attacks)) - count.final, key=lambda index: (index - first) % attacks):
            (pending.again if index in count.errors else pending.fresh).append(Attack(cell, index))
        failures = len(count.stored) - count.successes
        pending.before.update(success=count.successes, failure=failures, no_start=len(count.no_start))
    return pending


def attack_all(
    pool: Pool,
    store: RunFolder,
    manifest: Manifest,
    attacks: list[Attack],
    before: Counter[str],
    failed_before: Container[str] = (),
) -> None:
    """Runs `attacks` and stores their outcomes. `before` counts the outcomes that are stored already."""
    streak, counted, traced = 0, time.monotonic(), False
    starts = StartCache(attacks)
    progress = Progress(before.total() + len(attacks), before, shown=bool(attacks))
    with progress, Writer(store, manifest) as writer:
        for step in pool.run(starts.attacks):
            starts.add(step.ended)
            writer.add(step.ended)
            outcomes = [outcome for _, outcome in step.ended]
            progress.add(outcomes, step.images)
            pool.backend.record(map(kind_of, outcomes), step.images, sum(slot.ready for slot in pool.slots))
            for attack, outcome in step.ended:
                if not isinstance(outcome, Error):
                    streak = 0
                    continue
                if not traced:
                    log.warning(f"attack {attack.id} ended in an error:\n{outcome.traceback or outcome.error}")
                streak, traced = streak + (attack.id not in failed_before), True
                if streak >= ERRORS_IN_A_ROW:
                    raise outcome.exception(f"{streak} attacks in a row ended in an error, the last with: ")
            if time.monotonic() - counted > INVENTORY_SECONDS:  # keeps `status`, and a resume after a kill, quick
                counted = time.monotonic()
                store_other_calls(store, pool.other_calls)
                writer.in_background(lambda: take_inventory(store, remember=True))


def _verdict(cells: Sequence[Cell], failed: Sequence[Attack], store: RunFolder) -> Status:
    """Returns the run's status, or raises if the job did not give what it asked for."""
    result = status(store)
    if errors := {attack.id for attack in failed}:
        log.info(str(result))
        first = next(row for row in store.read_table(ERRORS).to_pylist() if row["attack_id"] in errors)
        raise Error(first["error"], first["traceback"] or "").exception(
            f"{len(errors)} attacks ended in an error, and the same command tries them again. "
            f"The first, {first['attack_id']}: "
        )
    own = {cell.id for cell in cells}
    for cell in result.cells:
        if cell["cell"] in own and not cell["stored"]:
            if cells[0].search.starts:
                raise EvoSeedError(
                    f"no photograph gave a start for {cell['generator']} with {cell['classifier']} "
                    f"({describe(cell['reasons'])}). {NO_START_ADVICE}"
                )
            raise EvoSeedError(
                f"{cell['classifier']} was never right about an attacked class of {cell['generator']}, in "
                f"{cell['no_start'] * cells[0].search.max_draws} draws; check its normalisation, classes and weights"
            )
    return result
