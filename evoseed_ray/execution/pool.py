"""Feeds workers, replaces those that die or hang, and grows and shrinks with the work. It knows nothing of Ray."""

import math
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.devices import USE_THE_CPU, DeviceLimits
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprints
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.specs import Attack

from .backlog import GIVE_UP_AFTER, Assignment, Backlog
from .messages import Fatal, FetchFailed, Heartbeat, Item, Ready, Reply, Task, Update
from .notices import NoticeLog
from .watchdog import Watchdog

FAILED_STARTS, FAILED_FETCHES = 8, 3  # so many in a row stop the job, unless another worker is ready
POLL_SECONDS, IDLE_SECONDS, REMIND_SECONDS = 0.5, 5.0, 30.0
PAUSE_SECONDS = 60.0  # before a worker that could not begin is replaced, since the next may get the same node


class TaskFailed(EvoSeedError):
    """A worker could not do a task. `outcome` has the error with its traceback."""

    def __init__(self, outcome: Error) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome
        self.add_note(outcome.traceback)


def require(outcome: Any) -> Any:
    """Returns the outcome of a task, or raises if it is an error."""
    if isinstance(outcome, Error):
        raise TaskFailed(outcome)
    return outcome


class Remote(Protocol):
    """The pool's handle on one worker. A call whose future holds an exception means that the worker is dead."""

    def setup(self) -> Future[Reply]: ...
    def advance(self, items: list[Item], known: Fingerprints | None) -> Future[Reply]: ...
    def take_heartbeats(self) -> list[Heartbeat]: ...
    def stop(self) -> None: ...


class Backend(Protocol):
    """Starts workers, in this process or on a cluster."""

    on_gpu: bool
    elastic: bool  # asking for more workers may bring nodes, and stopping one may free a node
    needs: str  # the resources of one worker, in words

    def capacity(self) -> int: ...
    def start(self) -> Remote: ...
    def record(self, outcomes: Iterable[str], images: int, workers: int) -> None: ...


@dataclass(eq=False)
class Slot(Assignment):
    """What the pool knows about one worker."""

    remote: Remote
    call: Future[Reply] | None
    watchdog: Watchdog
    placed: bool = False  # it has a node, and has sent a first sign of life
    ready: bool = False
    known: Fingerprints | None = None
    busy_at: float = field(default_factory=time.monotonic)


@dataclass
class Step:
    """What happened since the pool last yielded."""

    ended: list[tuple[Any, Any]] = field(default_factory=list)  # an item, and its outcome
    images: int = 0


class Pool:
    """Runs attacks and tasks on workers. Each item ends exactly once, whichever workers are lost."""

    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        self.backend, self.runtime = backend, runtime
        self.known: Fingerprints = {}  # when a new dict is assigned, the workers compare their models with it
        self.devices: set[str] = set()
        self.limits = DeviceLimits()  # as the workers report them
        self.slots: list[Slot] = []
        self.other_calls: Counter[str] = Counter()  # by classifier: the images that it was given and no row counts
        self._notices = NoticeLog()
        self._loaded: set[Hashable] = set()  # the groups whose models some worker has loaded
        self._failed_starts = self._failed_fetches = 0
        self._paused_until = -math.inf

    def close(self) -> None:
        while self.slots:
            self.slots.pop().remote.stop()

    def _in_flight(self, attack: Attack) -> int:
        return self.runtime.in_flight or attack.cell.strategy.cost.in_flight(self.limits.on_gpu)

    def run(self, items: Iterable[Item], upcoming: int = 0) -> Iterator[Step]:
        """Yields when items end, and at least once per second. Workers start early for `upcoming` later attacks."""
        backlog, patience = Backlog(items, self._in_flight), self.runtime.wait
        served = reminded = watched = time.monotonic()
        while backlog or any(slot.held for slot in self.slots):
            self._resize(len(backlog) + upcoming)
            self._feed(backlog)
            wait([slot.call for slot in self.slots if slot.call], POLL_SECONDS, FIRST_COMPLETED)
            step, now = Step(), time.monotonic()
            # If the driver itself was stopped for a while, it could not hear the workers, so that time does not count.
            seconds, watched = min(now - watched, 4 * POLL_SECONDS), now
            for slot in self.slots[:]:
                self._attend(slot, seconds, backlog, step)
            if any(slot.placed for slot in self.slots):
                served = reminded = now
            elif now - served > patience:
                raise EvoSeedError(
                    f"no worker came in {patience:g} s; each needs {self.backend.needs}. Add nodes, or change "
                    "runtime.cpus_per_worker or runtime.wait" + f". {USE_THE_CPU}" * self.backend.on_gpu
                )
            elif now - reminded > min(REMIND_SECONDS, patience / 2):
                reminded = now
                log.info(f"Waiting for a worker with {self.backend.needs} ({now - served:.0f} of {patience:g} s)")
            yield step

    def results(self, tasks: Iterable[Task], upcoming: int = 0) -> Iterator[tuple[Task, Any]]:
        """Yields each task with what it returned, or with an `Error`, in the order in which they end."""
        return (ended for step in self.run(tasks, upcoming) for ended in step.ended)

    def ask(self, task: Task) -> Any:
        """Runs one task and returns its result, or raises `TaskFailed`."""
        ((_, outcome),) = self.results([task])
        return require(outcome)

    def _resize(self, waiting: int) -> None:
        ready, now = [slot for slot in self.slots if slot.ready], time.monotonic()
        room = self.backend.capacity()
        if self.backend.elastic:  # an autoscaler adds nodes for the actors that cannot be placed yet
            room += min(max(4, room), math.ceil(waiting / 8))
        wanted = min(self.runtime.workers or room, sum(bool(slot.held) for slot in ready) + waiting)
        while len(self.slots) < wanted and (now >= self._paused_until or not ready):
            remote = self.backend.start()
            self.slots.append(Slot(remote, remote.setup(), Watchdog(self.runtime.timeout)))
        # Workers that are not ready go first, so that a worker that has its models is not given up for them.
        for slot in sorted(self.slots, key=lambda slot: (slot.ready, slot.placed, -slot.busy_at)):
            spare = not slot.held and now - slot.busy_at > IDLE_SECONDS
            last = slot.ready and sum(other.ready for other in self.slots) == 1
            if self.backend.elastic and spare and not last and len(self.slots) > max(wanted, 1):
                self._drop(slot)

    def _feed(self, backlog: Backlog) -> None:
        # Near the end each worker gets only its share, so that all stay busy.
        workers = max(1, sum(slot.ready for slot in self.slots), min(len(self.slots), self.backend.capacity()))
        share = math.ceil((len(backlog) + sum(len(slot.held) for slot in self.slots)) / workers)
        for slot in self.slots:
            if slot.call is None:
                items = backlog.take(slot, self.slots, share, mixes_classifiers=self.limits.on_gpu)
                slot.held |= {item.id: item for item in items}
                if slot.held:
                    slot.call = slot.remote.advance(items, None if slot.known is self.known else self.known)
                    slot.known = self.known

    def _attend(self, slot: Slot, seconds: float, backlog: Backlog, step: Step) -> None:
        """Handles what one worker has sent, or its silence."""
        heartbeats = slot.remote.take_heartbeats()
        slot.placed |= bool(heartbeats)
        for heartbeat in heartbeats:
            self._notices.show(heartbeat.notices)
        if slot.call and slot.call.done():
            call, slot.call, slot.busy_at = slot.call, None, time.monotonic()
            slot.watchdog.reset()
            if error := call.exception():
                self._lose(slot, Error.of(error), backlog, step)
            else:
                self._receive(slot, call.result(), backlog, step)
        elif slot.call and slot.placed and (hang := slot.watchdog.verdict(seconds, heartbeats, not slot.ready)):
            self._lose(slot, Error(hang), backlog, step)

    def _receive(self, slot: Slot, reply: Reply, backlog: Backlog, step: Step) -> None:
        self._notices.show(reply.notices)
        self.other_calls.update(reply.other_calls)
        match reply:
            case Ready(device, limits):
                self.limits = limits
                if device not in self.devices:
                    log.info(f"Working on: {device}")
                self.devices.add(device)
                slot.placed, slot.ready, self._failed_starts = True, True, 0
            case Update(ended, images):
                step.images += images
                step.ended += [(slot.held.pop(key), outcome) for key, outcome in ended]
                self._loaded.add(slot.group)
                self._failed_fetches = 0
            case FetchFailed(error):
                self._fetch_failed(slot, error, backlog, step)
            case Fatal(error):
                raise error.exception()

    def _fetch_failed(self, slot: Slot, error: Error, backlog: Backlog, step: Step) -> None:
        """Gives the work to other workers if the file is known to exist. The items are not to blame."""
        self._failed_fetches += 1
        alone = not any(other.ready for other in self.slots if other is not slot)
        give_up = self._failed_fetches >= FAILED_FETCHES and alone
        tasks = [item for item in slot.held.values() if isinstance(item, Task)]
        if tasks and (give_up or slot.group not in self._loaded):
            step.ended += [(slot.held.pop(task.id), error) for task in tasks]
            self._failed_fetches = 0
        elif give_up:
            raise error.exception()
        else:
            log.warning(f"a worker could not get a file, so the job goes on without it: {error.error}")
            self._drop(slot)
            backlog.put_back(slot.held.values(), suspected=False)
            self._paused_until = time.monotonic() + PAUSE_SECONDS

    def _lose(self, slot: Slot, cause: Error, backlog: Backlog, step: Step) -> None:
        self._drop(slot)
        self._failed_starts += not slot.ready
        if not slot.ready and self._failed_starts >= FAILED_STARTS:
            if not any(other.ready for other in self.slots):
                raise cause.exception("workers keep dying as they start: ")
            self._paused_until = time.monotonic() + PAUSE_SECONDS
        log.info(f"Lost a worker ({cause.error[:200]}). Attacks or tasks to run elsewhere: {len(slot.held)}")
        error = replace(
            cause, error=f"{GIVE_UP_AFTER} workers died on it, the last with {cause.error}", unexpected=False
        )
        step.ended += [(item, error) for item in backlog.put_back(slot.held.values(), suspected=True)]

    def _drop(self, slot: Slot) -> None:
        self.slots.remove(slot)
        slot.remote.stop()
