"""The structural similarity between an attack's start image and its final image."""

from typing import TYPE_CHECKING

import pyarrow as pa

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.scoring.measure import Batch, Columns, Measure

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

WINDOW = 11


def compute(batch: Batch, _: Worker) -> Columns:
    """Follows Wang et al. 2004: an 11×11 Gaussian window with σ = 1.5, averaged over the channels."""
    from skimage.metrics import structural_similarity

    if min(batch.pair.image_shape[1:]) < WINDOW:
        raise EvoSeedError(f"SSIM needs images of at least {WINDOW}×{WINDOW} pixels")
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    pairs = zip(batch.images("start_image"), batch.images("image"), strict=True)
    return {"ssim": [structural_similarity(a.astype(float), b.astype(float), **options) for a, b in pairs]}


MEASURE = Measure("ssim", version=1, columns={"ssim": pa.float64()}, compute=compute)
