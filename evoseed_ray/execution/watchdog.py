"""Decides on the driver whether a worker hangs, from the heartbeats that `monitor.py` sends."""

from collections.abc import Sequence

from .messages import Heartbeat

# The limits of `runtime.timeout: auto`. docs/cluster.md states them.
IDLE_SECONDS = 600.0  # with no activity at all, as in a sleep, a deadlock or a stalled socket
BUSY_SECONDS = 3600.0  # with activity but no progress, as in an endless loop
SLOW_FACTOR = 10  # a worker that once needed a long time for a step may take this many times as long


class Watchdog:
    """Counts how long one worker has shown no progress. `timeout` is in seconds, or None for `auto`."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        self._no_progress = self._no_activity = self._longest = 0.0
        self._place = ""

    def reset(self) -> None:
        """Records progress, such as the end of a call."""
        self._longest = max(self._longest, self._no_progress)
        self._no_progress = self._no_activity = 0.0

    def verdict(self, seconds: float, heartbeats: Sequence[Heartbeat], starting: bool = False) -> str | None:
        """Takes the time and the heartbeats since the last call. Returns a description if the worker hangs."""
        self._no_progress += seconds
        self._no_activity += seconds
        for heartbeat in heartbeats:
            self._place = heartbeat.place
            if heartbeat.progress:
                self.reset()
            elif heartbeat.activity:
                self._no_activity = 0.0
        idle, busy = (max(limit, SLOW_FACTOR * self._longest) for limit in (IDLE_SECONDS, BUSY_SECONDS))
        if self.timeout:  # it is meant for the user's models, so a short one must not stop PyTorch from being imported
            idle, busy = (max(limit * starting, self.timeout) for limit in (idle, busy))
        if self._no_activity <= idle and self._no_progress <= busy:
            return None
        place = f" at {self._place}" if self._place else ""
        return f"no progress for {self._no_progress:.0f} s{place}; if it is only slow, raise runtime.timeout"
