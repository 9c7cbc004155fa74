"""Computes the distances between generated and real images on a worker, by torch-fidelity's formulas.

Its `calculate_metrics` is not used, because that extracts the features three times and caches them by name alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor
from torch_fidelity import metric_fid, metric_isc, metric_kid

from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.execution.worker import Worker
from evoseed_ray.models.adapters import mini

from .features import Extractor, load_extractor
from .measure import Batch, Request, ScorerFacts
from .real_images import load_images


@dataclass(frozen=True)
class ReferenceFeatures:
    """A network that extracts features, with its features of the real images."""

    extractor: Extractor
    real: Tensor
    facts: ScorerFacts

    @cached_property
    def _statistics(self) -> dict[str, Any]:
        return metric_fid.fid_features_to_statistics(self.real.double())

    def distances(self, outputs: pa.ChunkedArray) -> dict[str, float]:
        """Takes what `features_of` gave for a set of images."""
        count, width = len(outputs), self.extractor.width
        found: dict[str, float] = {"n": count, "reference_n": len(self.real)}
        if count < 2:
            return found
        values = torch.tensor(outputs.combine_chunks().flatten().to_numpy()).view(count, -1)
        vectors, logits = values[:, :width], values[:, width:]
        statistics = metric_fid.fid_features_to_statistics(vectors.double())
        frechet = metric_fid.fid_statistics_to_metric(statistics, self._statistics, False)
        size = min(1000, count, len(self.real))
        kernel = metric_kid.kid_features_to_metric(vectors, self.real, kid_subset_size=size, verbose=False)
        found["frechet"] = max(frechet[metric_fid.KEY_METRIC_FID], 0)
        found["kernel"] = kernel[metric_kid.KEY_METRIC_KID_MEAN]
        if logits.shape[1]:
            score = metric_isc.isc_features_to_metric(logits, splits=min(10, max(1, count // 100)))
            found["inception_score"] = score[metric_isc.KEY_METRIC_ISC_MEAN]
        return found


def reference_features(request: Request, pair: PairFacts, worker: Worker) -> ReferenceFeatures:
    def load() -> ReferenceFeatures:
        assert request.features
        extractor = load_extractor(request.features, worker.device)
        if request.reference:
            images = load_images(worker.local(request.reference))
            real, inputs = extractor.of_reference(images, range(len(images.labels)), pair.image_shape), images.digest
        else:
            real, inputs = mini.tensors("mini-reference")["features"], ""
        return ReferenceFeatures(extractor, real, ScorerFacts(Fingerprint(extractor.weights_digest), inputs))

    key = "features", request.features, request.reference, pair.image_shape
    return worker.models.get_or_load(key, load, lambda one: one.extractor.model.network.weight_bytes + one.real.nbytes)


def features_of(batch: Batch, column: str, worker: Worker) -> pa.Array:
    """Returns, for each image, its features followed by its logits."""
    outputs = reference_features(batch.request, batch.pair, worker).extractor.outputs(batch.images(column))
    return pa.FixedSizeListArray.from_arrays(outputs.flatten().numpy(), outputs.shape[1])
