"""Lets a worker reach the driver during a call. Ray has no way to call a driver, so an actor relays."""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evoseed_ray.core.errors import one_line
from evoseed_ray.models.downloads import DownloadFailed

from .file_server import FileServer
from .messages import Heartbeat


@dataclass(frozen=True)
class Report:
    """A heartbeat, with the worker that sent it."""

    worker: str
    heartbeat: Heartbeat


@dataclass(frozen=True)
class Question:
    """A call of the driver's file server."""

    ticket: str
    call: Callable[[FileServer], Any]


class Mailbox:
    """The actor that holds the workers' messages until the driver collects them."""

    def __init__(self) -> None:
        self._messages: asyncio.Queue[Report | Question] = asyncio.Queue()
        self._answers: dict[str, asyncio.Future[Any]] = {}

    async def report(self, report: Report) -> None:
        self._messages.put_nowait(report)

    async def ask(self, call: Callable[[FileServer], Any]) -> Any:
        ticket = secrets.token_hex(8)
        self._answers[ticket] = answer = asyncio.get_running_loop().create_future()
        self._messages.put_nowait(Question(ticket, call))
        return await answer

    async def collect(self) -> list[Report | Question]:
        return [await self._messages.get(), *(self._messages.get_nowait() for _ in range(self._messages.qsize()))]

    async def answer(self, ticket: str, value: Any) -> None:
        if waiting := self._answers.pop(ticket, None):  # nobody waits if this actor was restarted
            waiting.set_result(value)


class MailboxReader:
    """The driver's end of the mailbox. A thread of its own files the heartbeats, and has the questions answered."""

    def __init__(self, server: FileServer) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_restarts": -1, "max_concurrency": 100_000}
        self.mailbox = ray.remote(Mailbox).options(scheduling_strategy=here, **options).remote()
        self.heartbeats: dict[str, deque[Heartbeat]] = {}  # for each worker that the driver still listens to
        self._server, self._closed, self._lock = server, False, threading.Lock()
        self._thread = threading.Thread(target=self._read, name="mailbox", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """After this no thread calls Ray, which would start a new Ray if the caller has shut it down."""
        with self._lock:
            self._closed = True
        ray.kill(self.mailbox)
        self._thread.join(5)

    def _read(self) -> None:
        while True:
            with self._lock:
                if self._closed:
                    return
                collected = self.mailbox.collect.remote().future()
            try:
                messages = collected.result()
            except RayError:
                time.sleep(0 if self._closed else 1)
                continue
            for message in messages:
                if isinstance(message, Question):  # a download may take an hour, and must not delay Ctrl-C
                    threading.Thread(target=self._answer, args=(message,), daemon=True).start()
                elif (heartbeats := self.heartbeats.get(message.worker)) is not None:
                    heartbeats.append(message.heartbeat)

    def _answer(self, question: Question) -> None:
        try:
            value = question.call(self._server)
        except Exception as error:
            value = error if isinstance(error, DownloadFailed) else DownloadFailed(f"on the driver: {one_line(error)}")
        with self._lock:
            if not self._closed:
                self.mailbox.answer.remote(question.ticket, value)
