"""The folder where a machine keeps what it has downloaded or computed."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("EVOSEED_CACHE") or Path.home() / ".cache" / "evoseed").expanduser().absolute()
