"""Computes one score for the attacks of a run that lack it."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import pyarrow as pa

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprints, Key, digest, merge_or_refuse
from evoseed_ray.core.log import log
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.terminal import Ticker
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.score_index import ScoreRecord
from evoseed_ray.storage.score_tables import SCORED_COLUMNS, attack_digests, read_scores

from . import on_worker
from .current import expected_inputs
from .measure import Batch, ScorerFacts
from .registry import Wanted
from .source_files import file_digest
from .tasks import Place, RowReader, results, rows_per_task, split, stored_places, windows


class Unavailable(EvoSeedError):
    """One score cannot be computed. The others go on."""


class Scorer:
    """Has the workers of a pool identify the model behind a score, and then fill the score's table."""

    def __init__(self, pool: Pool, store: RunFolder, manifest: Manifest) -> None:
        self.pool, self.store, self.manifest = pool, store, manifest
        stored = stored_places(store)
        self.places = [place for place in stored if place.cell in manifest.cells]
        if len(stored) > len(self.places):
            log.warning(f"{len(stored) - len(self.places):,} attacks are not scored, as their cell is not in run.json")
        self.digests = attack_digests(store)
        self.written: set[str] = set()  # the tables that have gained rows

    def identify(self, wanted: Wanted) -> ScorerFacts:
        """A model that is one of the run's own classifiers must still be the one that the run began with."""
        request = wanted.request
        key = (
            Key("classifier", request.model.name) if request.model and request.attacked else Key("judge", request.title)
        )
        known: Fingerprints = self.manifest.fingerprints if request.attacked else {}
        facts = ScorerFacts()
        by_shape = {pair.image_shape: pair for pair in reversed(self.manifest.pairs)}
        for pair in by_shape.values() if wanted.measure.identify else ():
            function = partial(on_worker.identify, wanted.measure, request, pair)
            facts = self.pool.ask(Task(request.title, request.title, function))
            try:
                merge_or_refuse(known, {key: facts.fingerprint} if facts.fingerprint else {})
            except EvoSeedError as error:
                raise Unavailable(str(error)) from error
        return ScorerFacts(known.get(key), facts.inputs)

    def record_for(self, wanted: Wanted, facts: ScorerFacts, earlier: Sequence[ScoreRecord]) -> ScoreRecord:
        """Takes over the table of an earlier record that has the same inputs. Any other score gets a new table."""
        measure, request = wanted.measure, wanted.request
        sources = {} if request.attacked else request.sources  # the run's fingerprint already fixes its own model
        files = {role: found for role, ref in sources.items() if (found := file_digest(ref))}
        contents = {role: found.content for role, found in files.items()}
        inputs = digest([measure.name, measure.version, request.settings, facts.inputs, contents])
        table = f"scores/{measure.name}-{digest([inputs, facts.fingerprint and asdict(facts.fingerprint)])}"
        accuracy = None
        for record in earlier:  # the output of one model differs a little between devices, and so would that name
            if record.table and on_worker.same_scorer(
                ScorerFacts(record.fingerprint, record.inputs or ""), ScorerFacts(facts.fingerprint, inputs)
            ):
                table, accuracy = record.table, record.accuracy
        if measure.accuracy and self.manifest.pairs and (request.tested_on or not accuracy):
            function = partial(on_worker.accuracy, measure, request, self.manifest.pairs[0])
            accuracy = self.pool.ask(Task(request.title, request.title, function))
        return ScoreRecord(
            measure.name,
            wanted.key,
            measure.version,
            table,
            inputs,
            facts.fingerprint,
            facts.inputs,
            files,
            accuracy=accuracy,
        )

    def _pair(self, cell_id: str) -> PairFacts:
        cell = self.manifest.cells[cell_id]
        return self.manifest.pair(cell.generator, cell.classifier)

    def fill(self, wanted: Wanted, facts: ScorerFacts, record: ScoreRecord, left_out: Container[str]) -> None:
        """Writes each file of the record's table that lacks a current row. It skips the classifiers in `left_out`."""
        measure, request, table = wanted.measure, wanted.request, record.table
        assert table
        inputs = expected_inputs(measure, self.digests, {place.attack_id: place.cell for place in self.places})
        stored = read_scores(self.store, table, measure.schema)
        have = set(zip(stored[measure.key].to_pylist(), stored["inputs"].to_pylist(), strict=True))

        files: dict[str, list[Place]] = defaultdict(list)
        lacking = set()
        for place in self.places:
            key = place.cell if measure.summarise else place.attack_id
            name = f"{place.cell}.parquet" if measure.summarise else self.manifest.block_name(place.cell, place.index)
            files[name].append(place)
            if (key, inputs.get(key)) not in have and self.manifest.cells[place.cell].classifier not in left_out:
                lacking.add(name)

        def write(name: str, rows: pa.Table) -> None:
            found = pa.array([inputs.get(key) for key in rows[measure.key].to_pylist()], pa.string())
            self.store.write_block(table, name, rows.append_column("inputs", found).select(measure.schema.names))
            self.written.add(table)

        for complete in self._computed(wanted, facts, {name: files[name] for name in sorted(lacking)}):
            if not measure.summarise:
                for name, rows in complete.items():
                    write(name, rows)
                continue
            batches = {name: Batch(request, self._pair(files[name][0].cell), rows) for name, rows in complete.items()}
            tasks = [
                Task(name, request.title, partial(on_worker.summarise, measure, facts, batch))
                for name, batch in batches.items()
            ]
            for name, summary in results(self.pool, tasks):
                rows = pa.Table.from_pylist([row | {"cell": files[name][0].cell} for row in summary], measure.schema)
                write(name, rows.drop_columns("inputs"))

    def _computed(
        self, wanted: Wanted, facts: ScorerFacts, files: dict[str, list[Place]]
    ) -> Iterator[dict[str, pa.Table]]:
        """Yields the rows of the files whose attacks have all been computed. For a summary, once per window."""
        measure, request, reader = wanted.measure, wanted.request, RowReader(self.store, SCORED_COLUMNS)

        def tasks() -> Iterator[tuple[Task, int]]:
            for name, places in files.items():
                pair = self._pair(places[0].cell)
                for part in split(places, rows_per_task(pair.image_shape)):
                    batch = Batch(request, pair, reader.read(part))
                    function = partial(on_worker.compute, measure, facts, batch)
                    yield Task(f"{name} {part[0].index}", request.title, function), batch.rows.nbytes

        parts: dict[str, list[pa.Table]] = defaultdict(list)
        done, total = 0, sum(map(len, files.values()))
        with Ticker(total) as ticker:
            for window in windows(tasks()):
                complete = {}
                for task_id, rows in results(self.pool, window):
                    name = task_id.partition(" ")[0]
                    parts[name].append(rows)
                    if sum(map(len, parts[name])) == len(files[name]):
                        complete[name] = pa.concat_tables(parts.pop(name)).sort_by("attack_id")
                    done += len(rows)
                    ticker.show(done, f"Scoring {request.title}: {done:,}/{total:,}")
                    if not measure.summarise:  # a summary needs the workers, which are busy until the window ends
                        yield complete
                        complete = {}
                yield complete
