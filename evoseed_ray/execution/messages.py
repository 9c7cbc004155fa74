"""The messages between a pool and its workers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evoseed_ray.core.devices import DeviceLimits
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.specs import Attack


@dataclass(frozen=True)
class Setup:
    """The runtime settings that every worker gets."""

    batch: int | None = None
    compile: bool | None = None
    in_flight: int | None = None


@dataclass(frozen=True)
class Task:
    """Work other than an attack. `function` is given the worker, and what it raises comes back as an `Error`."""

    id: str
    group: Hashable  # tasks of one group need the same models
    function: Callable[[Any], Any]


Item = Attack | Task


class Notice(NamedTuple):
    """A log record or a warning of a worker."""

    level: int
    text: str


@dataclass(frozen=True)
class Heartbeat:
    """What a worker reports about itself, about once per second, while a call is running."""

    progress: bool  # since the last heartbeat, some step of the work has finished
    activity: bool  # since the last heartbeat, the worker or a child process has been computing or writing
    place: str = ""  # the file and line at which it is
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The answer to a call. Each subclass is one way in which a call can end."""

    notices: tuple[Notice, ...] = ()
    # By classifier: the images that it was given during the call, minus those in the rows that the call returns.
    other_calls: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Ready(Reply):
    """The worker has started, and can take work."""

    device: str
    limits: DeviceLimits = field(default_factory=DeviceLimits)


@dataclass(frozen=True)
class Update(Reply):
    """The worker has made progress."""

    ended: list[tuple[str, Any]] = field(default_factory=list)  # the id of an item, and its outcome
    images: int = 0


@dataclass(frozen=True)
class FetchFailed(Reply):
    """The worker could not get a file that it needs. Another worker may have it."""

    error: Error


@dataclass(frozen=True)
class Fatal(Reply):
    """The job must stop, because another worker would fail in the same way."""

    error: Error
