"""Asks a model what an attack's two images show. The judge and the transfer to other classifiers share this."""

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.engine.objective import fooled
from evoseed_ray.scoring.measure import Batch, Columns, Request, ScorerFacts

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

COLUMNS = {
    **dict.fromkeys(("answer", "start_answer"), pa.string()),
    "confidence": pa.float32(),  # the probability of `answer`
    # These are null if the model does not know the class. The probabilities are those of the label.
    **dict.fromkeys(("agrees", "start_agrees", "fooled"), pa.bool_()),
    **dict.fromkeys(("probability", "start_probability"), pa.float32()),
}


def identify(request: Request, pair: PairFacts, worker: Worker) -> ScorerFacts:
    from evoseed_ray.scoring.judges import identify_judge

    return identify_judge(request, pair, worker)


def compute(batch: Batch, worker: Worker) -> Columns:
    from evoseed_ray.scoring.judges import ask_judge

    finals, starts = (ask_judge(batch, batch.images(column), worker) for column in ("image", "start_image"))
    labels, targets = (batch.rows[name].to_pylist() for name in ("label", "target"))
    rows: list[dict[str, Any]] = []
    for at, (run_label, run_target) in enumerate(zip(labels, targets, strict=True)):
        final, probabilities = finals.indices[at], finals.probabilities[at]
        rows.append({"answer": finals.names[at], "start_answer": starts.names[at], "confidence": probabilities[final]})
        if (label := finals.classes.indices[run_label]) is not None:
            target = -1 if run_target < 0 else finals.classes.indices[run_target]
            hit = None if target is None else fooled(final, label, target)
            rows[-1] |= {"agrees": final == label, "start_agrees": starts.indices[at] == label, "fooled": hit}
            rows[-1] |= {"probability": probabilities[label], "start_probability": starts.probabilities[at, label]}
    return {name: [row.get(name) for row in rows] for name in COLUMNS}
