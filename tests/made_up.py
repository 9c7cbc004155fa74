"""A run folder with made-up rows and scores, whose numbers can be worked out on paper.

cell                     attacks  fooled  judge accepts start  upheld
first, evoseed, ε 0.1       10       6            8              3      and 1 no start, 1 error, 2 unfinished
first, randseed, ε 0.1       4       0            4              0
second, evoseed, ε 0.3       1       1            1              1
"""

import numpy as np
import pyarrow as pa

from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.outcomes import Error, NoStart, Result
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.specs import Attack, Search
from evoseed_ray.scoring.current import expected_inputs
from evoseed_ray.scoring.registry import wanted_scores
from evoseed_ray.scoring.settings import score_settings
from evoseed_ray.storage.manifest import Manifest, StoredCell, StoredEntry
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import TABLE_OF, row
from evoseed_ray.storage.score_index import ScoreIndex, ScoreRecord
from evoseed_ray.storage.score_tables import attack_digests

CELLS = ["a" * 12, "b" * 12, "c" * 12]


def _manifest(first, first_ref, generator, classes, conditional):
    def entry(ref, digest):
        return StoredEntry(ref, fingerprint=Fingerprint(digest))

    cells = [
        StoredCell(generator, first, "evoseed", 0.1, 14),
        StoredCell(generator, first, "randseed", 0.1, 4, "labels"),
        StoredCell(generator, "second", "evoseed", 0.3, 1),
    ]
    facts = None, (2,), (1, 4, 4), conditional, classes, (0, 1), classes, False, "float32", "full", True, (8, 8)
    return Manifest(
        Search(),
        {generator: entry(generator, "9876fedc")},
        {first: entry(first_ref, "0123abcd"), "second": entry("toys:strong", "4567abcd")},
        {name: entry(name, "version 1") for name in ("evoseed", "randseed")},
        dict(zip(CELLS, cells, strict=True)),
        [PairFacts(generator, name, *facts) for name in (first, "second")],
        score={"judge": "toys:judge", "features": "inception", "reference": "cifar10"},
    )


def _result(index, success, classes):
    label, black = index % 2, np.zeros((1, 4, 4), np.uint8)
    prediction, calls = label ^ success, 10 * (index + 1) if success else 100
    fields = {"label": label, "label_name": classes[label], "condition": label, "target": -1, "success": success}
    fields |= {"prediction": prediction, "prediction_name": classes[prediction], "wrong_start": False}
    fields |= {"first_prediction": label ^ (index == 3), "draws": 1 + (index == 3), "generations": calls // 10}
    fields |= {"generator_calls": calls, "classifier_calls": 2 * calls, "confirmations": 1, "unconfirmed": 0}
    fields |= {"network_calls": 7 * calls, "drafts": 0, "draft_abandoned": False}
    fields |= {"start_confidence": 0.9, "confidence": 0.6, "start_id": str(index)}
    fields |= dict.fromkeys(("history", "scores", "seed", "start_seed"), np.ones(2, "f"))
    return Result(**fields, start_pixels=black, pixels=black)


def _write_scores(store, manifest, scores, cells):
    """`scores` has the rows of each wanted score, in the order of the table of measures."""
    records, digests = [], attack_digests(store)
    for at, (wanted, rows) in enumerate(
        zip(wanted_scores(score_settings(manifest, []), manifest), scores, strict=True)
    ):
        measure, table = wanted.measure, f"scores/made_up_{at}"
        inputs = expected_inputs(measure, digests, cells)
        rows = [values | {"inputs": inputs[values[measure.key]]} for values in rows]
        store.write_block(table, f"{CELLS[0]}.parquet", pa.Table.from_pylist(rows, measure.schema))
        fingerprint = Fingerprint("judge") if measure.name == "judge" else None
        records.append(ScoreRecord(*wanted.id, measure.version, table, "made up", fingerprint))
    ScoreIndex(scores=records).save(store)


def write(out, first="first", classes=("cat", "dog"), generator="toys:bands", first_ref="toys:weak", conditional=True):
    store, manifest = RunFolder(out), _manifest(first, first_ref, generator, classes, conditional)
    manifest.save(store)

    def add(cell, index, outcome):
        attack = Attack(manifest.cell(cell), index)
        store.add(TABLE_OF[type(outcome)], manifest.block_name(cell, index), [row(attack, outcome)])
        return attack.id

    ssim, judge, on_first, on_second, cells = [], [], [], [], {}
    for cell, count, fooled in zip(CELLS, (10, 4, 1), (6, 0, 1), strict=True):
        for index in range(count):
            success = index < fooled
            key = {"attack_id": add(cell, index, _result(index, success, classes))}
            cells[key["attack_id"]] = cell
            ssim.append(key | {"ssim": 0.5 + index / 100})
            judge.append(key | {"start_agrees": index not in (5, 9), "agrees": index not in (3, 4), "answer": "dog"})
            on_first.append(key | {"fooled": success and cell != CELLS[2]})
            on_second.append(key | {"fooled": success and index < 2})
    add(CELLS[0], 10, NoStart(1, classes[1], 0, 20))
    add(CELLS[0], 11, Error("ValueError: <i>broken</i>"))
    quality = [
        {"cell": CELLS[0], "images": images, "n": n, "reference_n": 50, "frechet": fid, "inception_score": 2.0}
        for images, n, fid in (("start", 10, 30.0), ("final", 10, 35.0), ("successes", 6, 44.0))
    ]
    _write_scores(store, manifest, [ssim, judge, on_first, on_second, quality], cells)
    return store
