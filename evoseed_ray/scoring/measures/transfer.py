"""Whether an attack's final image also fools each of the run's classifiers, and any further ones."""

from evoseed_ray.scoring.measure import Measure, Request
from evoseed_ray.scoring.settings import ScoreSettings
from evoseed_ray.storage.manifest import Manifest

from . import answers


def requests(settings: ScoreSettings, manifest: Manifest) -> list[Request]:
    own = [manifest.spec("classifier", name) for name in manifest.classifiers]
    return [
        Request(f"transfer to {spec.name}", [spec.ref.text, spec.options, False], spec, attacked=spec in own)
        for spec in own + settings.classifiers
    ]


MEASURE = Measure(
    "transfer",
    version=1,
    columns=answers.COLUMNS,
    compute=answers.compute,
    shown_as={},
    requests=requests,
    identify=answers.identify,
)
