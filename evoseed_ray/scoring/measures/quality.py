"""How far a cell's images are from real ones: the Fréchet distance, the kernel distance and the Inception score."""

from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.scoring.measure import Batch, Columns, Measure, Request, ScorerFacts
from evoseed_ray.scoring.settings import ScoreSettings, reference_name
from evoseed_ray.storage.manifest import Manifest

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker


class MetricNames(NamedTuple):
    """What the three numbers are called. Only those of the Inception network may be called FID, IS and KID."""

    frechet: str
    inception_score: str | None
    kernel: str


METRIC_NAMES = {
    "inception": MetricNames("FID", "IS", "KID"),
    "dinov2": MetricNames("FD-DINOv2", None, "KD-DINOv2"),
    "mini-judge": MetricNames("FD-judge", "IS-judge", "KD-judge"),
}


def requests(settings: ScoreSettings, manifest: Manifest) -> list[Request]:
    features, reference = settings.features, settings.reference
    if features == "none":
        return [Request("quality", unavailable="it is turned off")]
    if features == "mini-judge" and any(pair.image_shape[0] != 1 for pair in manifest.pairs):
        reason = "mini-judge takes only grey images; give --features inception or --features dinov2"
        return [Request("quality", features=features, unavailable=reason)]
    if not features or not (reference or features == "mini-judge"):  # that network comes with real digits
        reason = "there are no real images to compare with; give --reference FOLDER"
        return [Request("quality", features=features, unavailable=reason)]
    return [Request("quality", [features, reference and reference.text], features=features, reference=reference)]


def real_images_name(request: Request) -> str:
    return reference_name(request.reference) if request.reference else "the held-out MNIST digits"


def identify(request: Request, pair: PairFacts, worker: Worker) -> ScorerFacts:
    from evoseed_ray.scoring.distances import reference_features

    return reference_features(request, pair, worker).facts


def compute(batch: Batch, worker: Worker) -> Columns:
    """Keeps only the features of the images, so that a cell's images never have to be in one place."""
    from evoseed_ray.scoring.distances import features_of

    features = {column: features_of(batch, column, worker) for column in ("start_image", "image")}
    return {"success": batch.rows["success"], **features}


def summarise(batch: Batch, worker: Worker) -> list[dict[str, Any]]:
    from evoseed_ray.scoring.distances import reference_features

    reference, rows = reference_features(batch.request, batch.pair, worker), batch.rows
    sets = {"final": rows["image"], "successes": rows["image"].filter(rows["success"]), "start": rows["start_image"]}
    return [{"images": name, **reference.distances(features)} for name, features in sets.items()]


MEASURE = Measure(
    "quality",
    version=1,
    columns={
        "images": pa.string(),  # start, final or successes
        **dict.fromkeys(("n", "reference_n"), pa.int64()),
        **dict.fromkeys(MetricNames._fields, pa.float64()),
    },
    compute=compute,
    requests=requests,
    identify=identify,
    summarise=summarise,
)
