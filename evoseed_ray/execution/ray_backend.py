"""The driver's side of a pool whose workers are Ray actors."""

import logging
import os
import secrets
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Counter, Gauge

from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.devices import MAX_STRATEGY_THREADS, USE_THE_CPU
from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import Fingerprints
from evoseed_ray.core.log import log
from evoseed_ray.core.references import Reference

from .address import wait_for_address
from .file_server import FileServer
from .messages import Heartbeat, Item, Reply, Setup
from .ray_actor import Actor, ActorSettings
from .ray_mailbox import MailboxReader

QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


class Handle:
    """The pool's handle on one actor."""

    def __init__(self, actor_class: Any, settings: ActorSettings, reader: MailboxReader) -> None:
        self._name, self._reader = secrets.token_hex(8), reader
        self._heartbeats = reader.heartbeats[self._name] = deque[Heartbeat]()
        self._actor = actor_class.remote(self._name, settings, reader.mailbox)
        self._call: Future[Reply] = Future()

    def setup(self) -> Future[Reply]:
        self._call = self._actor.setup.remote().future()
        return self._call

    def advance(self, items: list[Item], known: Fingerprints | None) -> Future[Reply]:
        self._call = self._actor.advance.remote(items, known).future()
        return self._call

    def take_heartbeats(self) -> list[Heartbeat]:
        return [self._heartbeats.popleft() for _ in range(len(self._heartbeats))]

    def stop(self) -> None:
        """An idle actor first deletes the files that it was sent. A busy one is not waited for."""
        del self._reader.heartbeats[self._name]
        if self._call.done() and not self._call.exception():
            ray.wait([self._actor.cleanup.remote()], timeout=5)
        ray.kill(self._actor)


def _local_gpus_are_hidden() -> bool:
    """Ray counts the entries of CUDA_VISIBLE_DEVICES even if they hide every GPU, and a Mac's GPU has no CUDA."""
    return sys.platform == "darwin" or os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("-")


def _get_cpus_per_gpu() -> int:
    """Return the cores that fit beside each GPU of every node, with one left for other work. It is 0 without a node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    return min(MAX_STRATEGY_THREADS, min((int((node.get("CPU", 0) - 1) / node["GPU"]) for node in nodes), default=0))


class Cluster:
    """Starts one actor per GPU, or CPU actors. The pool, not Ray, decides what is run again.

    `own` says that this process started Ray for itself, so that no other node can join.
    """

    def __init__(self, runtime: Runtime, setup: Setup, refs: Iterable[Reference], own: bool) -> None:
        self.elastic = not own
        resources = ray.cluster_resources()
        gpus, cpus = 0 if own and _local_gpus_are_hidden() else resources.get("GPU", 0), int(resources.get("CPU", 0))
        # A cluster with no resources at all is one whose GPU nodes are scaled to zero.
        self.on_gpu = runtime.device == "cuda" or (runtime.device == "auto" and bool(gpus or not cpus))
        largest = max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes())
        shared = min(largest, cpus // runtime.workers) if runtime.workers else min(4, largest // 2)
        self.cpus = runtime.cpus_per_worker or max(1, _get_cpus_per_gpu() if self.on_gpu else shared)
        self.needs = f"{self.cpus} CPU" + (" and 1 GPU" if self.on_gpu else "")
        self._capacity, self._counted_at = 0, -float("inf")
        if own and self.on_gpu and not gpus:
            raise EvoSeedError(f"the job asks for a GPU, but this machine has none. {USE_THE_CPU}")
        if own and not self.capacity():
            raise EvoSeedError(f"a worker needs {self.needs}, but this machine has {cpus} CPU and {gpus:g} GPU")

        self._settings = ActorSettings(
            setup,
            self.on_gpu,
            threads=self.cpus,
            home=Path.home() if own else None,
            shares_files=own,
            log_level=log.getEffectiveLevel(),
            heartbeat_seconds=min(1.0, (runtime.timeout or 4) / 4),
        )
        self._actor_class = ray.remote(Actor).options(num_cpus=self.cpus, num_gpus=int(self.on_gpu))
        self._attacks = Counter("evoseed_attacks", "Attacks ended, by outcome", ("outcome",))
        self._images = Counter("evoseed_images", "Images generated")
        self._workers = Gauge("evoseed_workers", "Workers that are ready")
        self._reader = MailboxReader(FileServer(refs, runtime.files))

    def close(self) -> None:
        self._reader.close()

    def capacity(self) -> int:
        """Returns how many workers fit on the nodes that are there now."""
        if time.monotonic() - self._counted_at > 1:
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            fits = [(n.get("CPU", 0) // self.cpus, n.get("GPU", 0) if self.on_gpu else float("inf")) for n in nodes]
            self._capacity, self._counted_at = int(sum(map(min, fits))), time.monotonic()
        return self._capacity

    def start(self) -> Handle:
        return Handle(self._actor_class, self._settings, self._reader)

    def record(self, outcomes: Iterable[str], images: int, workers: int) -> None:
        for outcome in outcomes:
            self._attacks.inc(tags={"outcome": outcome})
        if images:
            self._images.inc(images)
        self._workers.set(workers)


@contextmanager
def _connected(runtime: Runtime) -> Iterator[bool]:
    """Uses the caller's Ray, or joins the cluster that is named, or starts a local Ray. Yields True for the last."""
    address = runtime.address or os.environ.get("RAY_ADDRESS")
    if ray.is_initialized():
        yield False
    elif address and address != "local":
        wait_for_address(address, runtime.wait)
        try:
            ray.init(address, **QUIET)
        except Exception as error:
            raise EvoSeedError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from error
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        from .ray_local import local_ray

        with local_ray(**QUIET):
            yield True


@contextmanager
def cluster(runtime: Runtime, setup: Setup, refs: Iterable[Reference]) -> Iterator[Cluster]:
    with _connected(runtime) as own, closing(Cluster(runtime, setup, refs, own)) as backend:
        yield backend
