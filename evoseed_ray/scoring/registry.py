"""The table of measures, and the scores that a run's settings ask of them."""

from collections import Counter
from dataclasses import dataclass

from evoseed_ray.core.fingerprint import digest
from evoseed_ray.storage.manifest import Manifest

from .measure import Measure, Request
from .measures import judge, quality, ssim, transfer
from .settings import ScoreSettings

MEASURES = [
    ssim.MEASURE,
    judge.MEASURE,
    transfer.MEASURE,
    quality.MEASURE,
]


@dataclass(frozen=True)
class Wanted:
    """A score that a run should have. `key` finds its record in the index of scores."""

    measure: Measure
    request: Request
    key: str

    @property
    def id(self) -> tuple[str, str]:
        return self.measure.name, self.key


def wanted_scores(settings: ScoreSettings, manifest: Manifest) -> list[Wanted]:
    wanted = []
    for measure in MEASURES:
        seen = Counter[str]()
        for request in measure.requests(settings, manifest) if measure.requests else [Request(measure.name)]:
            key = digest(request.settings)
            seen[key] += 1  # the same text may name two files, if they were given from two folders
            wanted.append(Wanted(measure, request, key if seen[key] == 1 else f"{key}-{seen[key]}"))
    return wanted
