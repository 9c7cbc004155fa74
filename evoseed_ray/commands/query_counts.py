"""Logs and stores how many images each classifier was given beyond those that the rows count."""

from collections import Counter
from collections.abc import Iterable, Mapping

from evoseed_ray.core.log import log
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder


def store_other_calls(store: RunFolder, calls: Counter[str]) -> dict[str, int]:
    """Moves `calls` into the manifest, and returns the run's totals. The calls of a judge are left out."""
    with store.locked():
        manifest = Manifest.load(store)
        totals = manifest.other_classifier_calls
        for name in manifest.classifiers.keys() & calls.keys():
            totals[name] = totals.get(name, 0) + calls[name]
        manifest.save(store)
        calls.clear()
    return totals


class OtherCalls:
    """Stores and logs the pool's count when a run ends, also by an error. `names` are the job's classifiers.

    A job that was not `admitted` must leave the folder as it is, so its calls are only logged.
    """

    def __init__(self, store: RunFolder, calls: Counter[str], names: Iterable[str]) -> None:
        self.store, self.calls, self.names = store, calls, dict.fromkeys(names)
        self.admitted = False

    def __enter__(self) -> OtherCalls:
        return self

    def __exit__(self, *_: object) -> None:
        totals: Mapping[str, int] = store_other_calls(self.store, self.calls) if self.admitted else self.calls
        if counts := ", ".join(f"{totals[name]:,} for {name}" for name in self.names if totals.get(name)):
            log.info(f"Classifier calls that are in no row (checks, tuning and retries): {counts}")
