"""`evoseed score`: decides which scores a run should have, computes those that it lacks, and records them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import shareable
from evoseed_ray.core.references import Reference
from evoseed_ray.execution.pool import Pool, TaskFailed
from evoseed_ray.storage.derived_files import discard_derived
from evoseed_ray.storage.manifest import Manifest, StoredChoice
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.score_index import ScoreIndex, ScoreRecord
from evoseed_ray.storage.score_tables import delete_scores
from evoseed_ray.storage.trust import allow, require_allowed

from .measure import ScorerFacts
from .registry import Wanted, wanted_scores
from .scorer import Scorer, Unavailable
from .settings import latest_choices, parse_choice, remembered_choices, score_settings, typed_choices
from .tasks import pool_for_run


def score(
    folder: str | Path,
    workers: int | None = None,
    *,
    trust: bool = False,
    judge: str | None = None,
    features: str | None = None,
    reference: str | None = None,
    classifiers: Sequence[str] | None = None,
) -> None:
    """The options are those of the command line. If a score that one of them asks for fails, that is an error."""
    store = RunFolder(folder)
    manifest = Manifest.load(store)
    options = {"judge": [judge], "features": [features], "reference": [reference], "classifiers": classifiers or []}
    typed = typed_choices(manifest, options)
    scoring = ScoringPass(store, manifest, typed)
    refs = [ref for choice in typed for ref in parse_choice(choice).references]
    for ref in refs:
        if ref.path and ref not in scoring.references:  # no score would notice that it is missing
            ref.existing_path()
    allow(store, refs)
    require_allowed(store, scoring.references, trust=trust)
    with pool_for_run(manifest, workers, scoring.references) as pool:
        scoring.run(pool)
    log.info(f"Scores are in {store}/scores")


def score_after_run(pool: Pool, store: RunFolder, job_references: Sequence[Reference]) -> None:
    """Scores a run with the workers that ran it. The code that the job names is allowed; any other must have been."""
    scoring = ScoringPass(store, Manifest.load(store))
    named = {(ref.text, ref.path) for ref in job_references}
    require_allowed(store, [ref for ref in scoring.references if (ref.text, ref.path) not in named])
    scoring.run(pool)


def stored_references(store: RunFolder, manifest: Manifest) -> list[Reference]:
    """Returns what a scoring pass loads even if the next job does not name it. Its workers need these files too."""
    choices = remembered_choices(manifest, ScoreIndex.load(store))
    chosen = [ref for choice in choices for ref in parse_choice(choice).references]
    return chosen + [manifest.spec("classifier", name).ref for name in manifest.classifiers]


def _uses(wanted: Wanted, choice: StoredChoice) -> bool:
    """Whether a score is computed with what an option names."""
    request = wanted.request
    if choice.option == "features":
        return request.features == choice.text != "none"
    measure = {"judge": "judge", "classifiers": "transfer"}.get(choice.option, wanted.measure.name)
    return measure == wanted.measure.name and parse_choice(choice).references[0] in request.sources.values()


def _shown(records: Iterable[ScoreRecord]) -> set[tuple[Any, ...]]:
    """Returns all that a report takes from the records."""
    return {(one.measure, one.request, one.table, one.failed, one.note, one.accuracy) for one in records}


class ScoringPass:
    """One pass over all the scores of a run. An option that was typed replaces an earlier score only if it works."""

    def __init__(self, store: RunFolder, manifest: Manifest, typed: Sequence[StoredChoice] = ()) -> None:
        self.store, self.manifest, self.typed = store, manifest, typed
        index = ScoreIndex.load(store)
        self.remembered = remembered_choices(manifest, index)
        self.wanted = self._wanted_with(typed)
        self._without_options = self._wanted_with([])
        self._records = {(record.measure, record.request): record for record in index.scores}
        self._tables = {record.table for record in index.scores}
        self._failures: list[tuple[Wanted, EvoSeedError]] = []

    def _wanted_with(self, typed: Sequence[StoredChoice]) -> list[Wanted]:
        return wanted_scores(score_settings(self.manifest, latest_choices([*self.remembered, *typed])), self.manifest)

    @property
    def references(self) -> list[Reference]:
        """All that the pass will load."""
        requests = [wanted.request for wanted in self.wanted]
        return [ref for request in requests for ref in (*request.sources.values(), request.tested_on) if ref]

    def run(self, pool: Pool) -> None:
        scorer = Scorer(pool, self.store, self.manifest)
        self._remember([])
        found = [self._attempt(scorer, wanted) for wanted in self.wanted]
        worked = [choice for choice in self.typed if self._worked(choice)]
        self._remember(worked)
        records = (
            found[self.wanted.index(wanted)] if wanted in self.wanted else self._records.get(wanted.id)
            for wanted in self._wanted_with(worked)
        )
        self._save({(record.measure, record.request): record for record in records if record})
        kept = {record.table for record in self._records.values()}
        if kept & scorer.written:
            discard_derived(self.store)
        for table in filter(None, self._tables - kept):
            delete_scores(self.store, table)
        self._raise_failures()

    def _attempt(self, scorer: Scorer, wanted: Wanted) -> ScoreRecord:
        """Trouble with a model costs only its own score. Trouble with the run folder or the cluster ends the pass."""
        request = wanted.request
        record = self._records.get(wanted.id) or ScoreRecord(*wanted.id, wanted.measure.version)
        try:
            if request.unavailable:
                raise Unavailable(request.unavailable)
            facts = scorer.identify(wanted)
            left_out = self._left_out(wanted, facts)
            record = scorer.record_for(wanted, facts, list(self._records.values()))
            record = replace(record, note="; ".join(left_out.values()) or None)
            self._tables.add(record.table)
            self._note_down(wanted, record)
            scorer.fill(wanted, facts, record, left_out)
        except (Unavailable, TaskFailed) as error:
            self._failures.append((wanted, error))
            log.log(INFO if request.unavailable else WARNING, f"Not scored, {request.title}: {error}")
            # What a classifier of the run has said stays true of the run, even if it cannot be loaded now.
            record = replace(record, failed=not request.attacked, note=shareable(str(error)))
            self._note_down(wanted, record)
        return record

    def _left_out(self, wanted: Wanted, facts: ScorerFacts) -> Mapping[str, str]:
        rule = wanted.measure.leaves_out
        left_out = rule(wanted.request, facts, self.manifest) if rule else {}
        reasons = "; ".join(left_out.values())
        if left_out and (len(left_out) == len(self.manifest.classifiers) or wanted not in self._without_options):
            raise Unavailable(reasons)
        if left_out:
            log.warning(f"Not scored, {wanted.request.title}: {reasons}")
        return left_out

    def _note_down(self, wanted: Wanted, record: ScoreRecord) -> None:
        """Saves a record at once, unless it is for an option that may yet turn out not to work."""
        if wanted in self._without_options:
            self._save(self._records | {wanted.id: record})

    def _save(self, records: dict[tuple[str, str], ScoreRecord]) -> None:
        if _shown(records.values()) != _shown(self._records.values()):
            discard_derived(self.store)
        if records != self._records:
            ScoreIndex(scores=list(records.values())).save(self.store)
        self._records = records

    def _worked(self, choice: StoredChoice) -> bool:
        users, failed = [one for one in self.wanted if _uses(one, choice)], [one for one, _ in self._failures]
        return not users or any(wanted not in failed for wanted in users)

    def _remember(self, typed: Sequence[StoredChoice]) -> None:
        choices = latest_choices([*self.remembered, *typed])
        if choices != self.manifest.score_choices:
            with self.store.locked():
                manifest = Manifest.load(self.store)  # a run that is going on may have changed it
                manifest.score_choices = self.manifest.score_choices = choices
                manifest.save(self.store)
            if typed:
                discard_derived(self.store)

    def _raise_failures(self) -> None:
        """Raises for a score that an option asked for, and for a failure that is no fault of the settings."""
        lines, notes = [], []
        for wanted, error in self._failures:
            outcome = error.outcome if isinstance(error, TaskFailed) else None
            broken = outcome and (outcome.unexpected or not outcome.traceback)  # without one, workers died on it
            if broken or any(_uses(wanted, choice) for choice in self.typed):
                lines.append(f"{wanted.request.title}: {error}")
            if broken and outcome and outcome.traceback:
                log.warning(outcome.traceback)
                notes.append(outcome.traceback)
        if lines:
            failure = EvoSeedError(f"not scored, {'; '.join(lines)}. The other scores are stored")
            for note in notes:
                failure.add_note(note)
            raise failure
