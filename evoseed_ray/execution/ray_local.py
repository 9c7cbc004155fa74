"""Starts a Ray on this machine that contacts nothing outside it.

By default Ray listens on every network interface, reports its usage, and asks the cloud's metadata services where it
runs. Some of the switches that stop this are private. All use of Ray's private API is in this file, and this file is
imported only for a local start: joining a cluster needs none of it.
"""

import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from evoseed_ray.core.errors import EvoSeedError, one_line

# Before you add a release, run tests/execution/test_local_ray.py on it. That test watches every connection.
OLDEST, NEWEST = (2, 55), (2, 61)
TESTED_RANGE = f">={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # otherwise Ray still reports that its statistics are turned off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps the node's address on loopback, on Linux too
    "RAY_AUTH_MODE": "token",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # the default of newer releases; without it, older ones print a warning
}
# Ray has read these two from the environment when it was imported, so variables cannot change them in this process.
_CONSTANTS = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")


def _refusal(reason: str) -> EvoSeedError:
    return EvoSeedError(
        f"Ray was not started, because it might contact addresses outside this machine: {reason}. "
        f'Install a tested release with `pip install "ray[default]{TESTED_RANGE}"`, '
        "or set runtime.workers=0 to run in this process, "
        "or start Ray yourself and give its address in RAY_ADDRESS"
    )


def _require_tested_release() -> None:
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+", ray.__version__)
    if not release or not OLDEST <= (int(release[1]), int(release[2])) <= NEWEST:
        raise _refusal(f"the local start has not been tested with Ray {ray.__version__}")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


@contextmanager
def _quiet_settings() -> Iterator[None]:
    """Gives Ray the quiet settings and a new token, and afterwards gives it back the settings of the caller."""
    try:
        from ray._private import ray_constants
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        before = {name: getattr(ray_constants, name) for name in _CONSTANTS}
        read_variables, forget_token = Config.initialize, AuthenticationTokenLoader.instance().reset_cache
    except (ImportError, AttributeError) as error:
        raise _refusal(f"Ray {ray.__version__} lacks a switch that prevents this ({one_line(error)})") from error

    def apply(constants: Mapping[str, bool]) -> None:
        vars(ray_constants).update(constants)
        read_variables("")  # Ray's C++ core has read the authentication mode already, when it was imported
        forget_token()

    try:
        with _environment(_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            apply(dict.fromkeys(_CONSTANTS, False))
            yield
    finally:
        apply(before)


@contextmanager
def local_ray(**options: Any) -> Iterator[None]:
    """Runs a Ray that listens and connects on loopback only, or refuses to start one. `options` go to `ray.init`."""
    _require_tested_release()
    with _quiet_settings(), tempfile.TemporaryDirectory(prefix="evoseed-ray-") as home:
        # Ray sends no request to the cloud's metadata services if this file is in its home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with _environment({"HOME": home}):
                # Only specs and rows pass between processes, so the object store can be small.
                ray.init("local", include_dashboard=False, object_store_memory=1 << 29, **options)
            yield
        finally:
            ray.shutdown()
