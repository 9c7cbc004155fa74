"""Remembers which starts the user has exported, because a model may since have been trained on them.

The record is kept in the user's cache, since the next audit has another run folder.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from evoseed_ray.core.atomic import replacing
from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.log import log

from .manifest import Manifest, StoredEntry

if TYPE_CHECKING:
    import pandas as pd


def _identity(entry: StoredEntry) -> str:
    return (entry.fingerprint and entry.fingerprint.digest) or digest([entry.ref, repr(entry.fingerprint)])


def _start_keys(manifest: Manifest, attacks: pd.DataFrame) -> pd.Series:
    """A photograph is known by its file's digest, and a generated start by its seed."""
    return attacks.photograph.map(manifest.photographs) if manifest.search.starts else attacks.start_id


def record_export(manifest: Manifest, attacks: pd.DataFrame, files: Iterable[str]) -> None:
    """`files` are the digests of the exported images, which may come back as photographs."""
    keys = sorted({*_start_keys(manifest, attacks), *files})
    record = {"keys": keys, "older_models": sorted(map(_identity, manifest.classifiers.values()))}
    # The first record of these images stays, so that exporting them again cannot clear a model that came later.
    path = cache_folder() / "exported" / f"{digest(keys)}.json"
    try:
        if keys and not path.exists():
            with replacing(path, str(os.getpid())) as unfinished:
                unfinished.write_text(json.dumps(record))
    except OSError as error:
        log.warning(f"a later audit will not notice this export, because the cache cannot be written: {error.strerror}")


def _records() -> Iterator[tuple[set[str], set[str]]]:
    for path in sorted((cache_folder() / "exported").glob("*.json")):
        with suppress(OSError, ValueError, KeyError):
            record = json.loads(path.read_text())
            yield set(record["keys"]), set(record["older_models"])


def exported_before(manifest: Manifest, attacks: pd.DataFrame) -> dict[str, int]:
    """Returns, for each classifier that could have been trained on exported starts, how many of them there are."""
    starts = set(_start_keys(manifest, attacks))
    shared = [(starts & keys, older) for keys, older in _records()]
    found = {
        name: set().union(*(keys for keys, older in shared if _identity(entry) not in older))
        for name, entry in manifest.classifiers.items()
    }
    return {name: len(keys) for name, keys in found.items() if keys}
