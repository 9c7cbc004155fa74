"""Advances many attacks at once, and puts their requests together into batches."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

from threadpoolctl import ThreadpoolController

from evoseed_ray.core.class_matching import Labels
from evoseed_ray.core.errors import USER_CODE_FAILURES, one_line
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error, Outcome
from evoseed_ray.core.process_settings import SharedSetting
from evoseed_ray.core.specs import Attack
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.queries import ServiceDown
from evoseed_ray.models.service_errors import status_of
from evoseed_ray.search import Strategy

from .background import BackgroundCall
from .evaluator import Evaluator, PendingAnswers
from .gradients import GradientSource
from .referee import AttackCoroutine, Referee
from .requests import Answer, Fidelity, ImageGradient, Reply, Request

MAX_DEFERRED_STEPS = 8  # an exact request is delayed for others to join it, because a batch of one image is slow
MAX_PENDING_BATCHES = 2  # one is with the device or the service, and the next is ready for it
MIN_THREADED_SECONDS = 0.003  # a shorter step of a strategy would lose more to the interpreter lock than it gains

Ended = list[tuple[Attack, Outcome]]


@dataclass
class StepTimes:
    """The processor time that the steps of one strategy have taken, in all its attacks."""

    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count, self.seconds = self.count + 1, self.seconds + seconds

    @property
    def is_slow(self) -> bool:
        return self.seconds > self.count * MIN_THREADED_SECONDS


@dataclass(eq=False)
class ActiveAttack:
    """An attack that has begun and not yet ended."""

    attack: Attack
    coroutine: AttackCoroutine
    classifier: Classifier
    step_times: StepTimes

    def advance(self, reply: Answer | None) -> Request | Outcome:
        """Runs the attack until it makes its next request, or ends."""
        started = time.thread_time()
        try:
            return self.coroutine.send(reply) if reply else next(self.coroutine)
        except StopIteration as end:
            return end.value
        except USER_CODE_FAILURES as error:
            return Error.of(error)
        finally:
            self.step_times.add(time.thread_time() - started)


@cache
def _get_thread_pools() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


# The strategies' threads already use every core, and the order of BLAS's sums must not depend on timing.
_SINGLE_THREADED_BLAS = SharedSetting(lambda: _get_thread_pools().limit(limits=1).restore_original_limits)

Batch = dict[ActiveAttack, Request]


def _get_pass_key(item: tuple[ActiveAttack, Request]) -> Hashable:
    attack, request = item
    return attack.classifier, request.query and request.query.source


class Scheduler:
    """An active attack is either running its strategy or waiting for the reply to a request.

    On a GPU, the next batch is queued while one runs, and a slow strategy runs in a thread. Otherwise everything runs
    in turn, which makes the batches, and so the float32 results, the same from run to run.

    With `overlap`, one batch is classified in another thread while the next is generated. That is the default for a
    classifier that mostly waits.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        image_shape: tuple[int, ...] = (),
        *,
        in_flight: int | None = None,
        threads: int | None = None,
        overlap: bool | None = None,
    ) -> None:
        self.evaluator, self.in_flight, self.overlap = evaluator, in_flight, overlap
        self.backend, self.seed_shape = evaluator.generator.backend, evaluator.generator.seed_shape
        self.max_images_in_flight = self.backend.get_max_values_in_flight() / max(
            math.prod(self.seed_shape), math.prod(image_shape)
        )
        threads = self.backend.strategy_thread_count if threads is None else threads
        self.threads = ThreadPoolExecutor(threads, "strategy") if threads else None
        self.deferred_steps = 0
        self.classifiers: list[Classifier] = []  # those that were submitted since the scheduler was last idle
        self.queued: deque[ActiveAttack] = deque()
        self.running: dict[Future[Request | Outcome], ActiveAttack] = {}
        self.waiting: dict[ActiveAttack, Request] = {}
        self.ended: Ended = []
        self.pending: deque[tuple[Batch, PendingAnswers]] = deque()
        self._step_times: dict[str, StepTimes] = defaultdict(StepTimes)
        self._generating_seconds: dict[Hashable, float] = {}  # per request, in the last batch with each key

    @property
    def active(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.ended) + sum(len(batch) for batch, _ in self.pending)

    @property
    def is_idle(self) -> bool:
        return not (self.queued or self.active)

    def can_accept(self, classifier: Classifier) -> bool:
        """Whether `submit` may be called now. A plain function, which may be a service, shares no batch."""
        is_shareable = not any(one.is_function for one in (classifier, *self.classifiers))
        return self.is_idle or classifier in self.classifiers or is_shareable

    def submit(
        self,
        attacks: Iterable[Attack],
        strategy: Strategy,
        classifier: Classifier,
        labels: Labels,
        gradients: GradientSource | None = None,
    ) -> None:
        if classifier not in self.classifiers:
            self.classifiers = [classifier] if self.is_idle else [*self.classifiers, classifier]
            self.evaluator.leaves_logits_out = False
            if classifier.mostly_waits if self.overlap is None else self.overlap:
                self.evaluator.prepare_overlap(classifier)
        for attack in attacks:
            referee = Referee(attack, strategy, labels, self.seed_shape, gradients)
            self.queued.append(
                ActiveAttack(attack, referee.run(), classifier, self._step_times[attack.cell.strategy.name])
            )

    def steps(self) -> Iterator[Ended]:
        """Launches or finishes one batch at a time until no attack is left, and yields the attacks that ended."""
        while not self.is_idle:
            while self.queued and self.active < self._limit(self.queued[0].attack):
                self._resume(self.queued.popleft(), None)
            self._collect(block=not (self.waiting or self.ended or self.pending))
            if self._should_launch():
                self._launch(self._next_batch())
            elif self.pending:
                self._finish_oldest()
            self._collect(block=False)
            ended, self.ended = self.ended, []
            yield ended

    def _limit(self, attack: Attack) -> int:
        """Returns how many attacks may be active when this one begins."""
        fits = max(1, int(self.max_images_in_flight / attack.cell.search.population))
        return self.in_flight or min(fits, attack.cell.strategy.cost.in_flight(self.backend.limits.on_gpu))

    def _resume(self, attack: ActiveAttack, reply: Answer | None) -> None:
        if self.threads and attack.step_times.is_slow:
            self.running[self.threads.submit(self._advance, attack, reply)] = attack
        else:
            self._enqueue(attack, self._advance(attack, reply))

    def _advance(self, attack: ActiveAttack, reply: Answer | None) -> Request | Outcome:
        with _SINGLE_THREADED_BLAS if self.threads else nullcontext():
            return attack.advance(reply)

    def _should_launch(self) -> bool:
        """A small batch costs a GPU nearly as much as a large one, so it is not queued behind another."""
        if not self.waiting or len(self.pending) >= MAX_PENDING_BATCHES:
            return False
        if not self.pending or self.evaluator.leaves_logits_out:
            return True
        cost = sum(request.cost for request in self.waiting.values() if request.batch_key is not Fidelity.EXACT)
        return 2 * cost >= self.evaluator.generator.batch

    def _collect(self, block: bool) -> None:
        for future in wait(self.running, None if block else 0, FIRST_COMPLETED).done if self.running else ():
            self._enqueue(self.running.pop(future), future.result())

    def _enqueue(self, attack: ActiveAttack, step: Request | Outcome) -> None:
        if isinstance(step, Request):
            self.waiting[attack] = step
        else:
            self.ended.append((attack.attack, step))

    def _next_batch(self) -> Batch:
        """Takes the oldest request, and the others with its batch key that fit beside it. No request is split."""
        keys = [request.batch_key for request in self.waiting.values()]
        key = keys[0]
        if key is Fidelity.EXACT:
            if 2 * keys.count(key) < self.active and self.deferred_steps < MAX_DEFERRED_STEPS:
                key = next((other for other in keys if other is not Fidelity.EXACT), key)
            self.deferred_steps = 0 if key is Fidelity.EXACT else self.deferred_steps + 1
        batch: Batch = {}
        room, most = float(self.evaluator.generator.batch), self._most_requests(key)
        for attack, request in list(self.waiting.items()):
            if request.batch_key == key and len(batch) < most and (request.cost <= room or not batch):
                batch[attack] = self.waiting.pop(attack)
                room -= request.cost
        # One forward pass serves consecutive requests with the same classifier and the same source of gradients.
        passes = list(dict.fromkeys(map(_get_pass_key, batch.items())))
        return dict(sorted(batch.items(), key=lambda item: passes.index(_get_pass_key(item))))

    def _most_requests(self, key: Hashable) -> int:
        """Overlap needs two batches. The second call is worth it if generating takes longer than the quickest call."""
        seconds = self._generating_seconds.get(key, math.inf) * self.active
        if self.evaluator.leaves_logits_out and seconds > self.classifiers[0].queries.latency:
            return math.ceil(self.active / 2)
        return self.active

    def _launch(self, batch: Batch) -> None:
        requests, began = list(batch.values()), time.perf_counter()
        try:
            get_answers = self.evaluator.launch(requests, [attack.classifier for attack in batch])
            if self.evaluator.leaves_logits_out and not isinstance(requests[0], ImageGradient):
                replies = [answer for answer in get_answers() if isinstance(answer, Reply)]
                self._generating_seconds[requests[0].batch_key] = (time.perf_counter() - began) / len(batch)
                last = self.pending[-1][1] if self.pending else None
                get_answers = BackgroundCall(
                    self.classifiers[0], replies, last if isinstance(last, BackgroundCall) else None
                )
        except USER_CODE_FAILURES as error:
            self.backend.require_working()
            failure = Error.of(error)
        else:
            if self.evaluator.can_queue(self.classifiers) or isinstance(get_answers, BackgroundCall):
                self.pending.append((batch, get_answers))
            else:
                self._finish(batch, get_answers)
            return
        self._fail(batch, failure)  # outside `except`, because the traceback holds the tensors

    def _finish_oldest(self) -> None:
        get_answers = self.pending[0][1]
        if not isinstance(get_answers, BackgroundCall) or get_answers.wait():
            self._finish(*self.pending.popleft())

    def _finish(self, batch: Batch, get_answers: PendingAnswers) -> None:
        try:
            answers = get_answers()
        except USER_CODE_FAILURES as error:
            self.backend.require_working()
            if isinstance(get_answers, BackgroundCall) and not (isinstance(error, ServiceDown) or status_of(error)):
                # The model may work only in its own thread, as SQLite does, or only with images on the GPU.
                if self.evaluator.leaves_logits_out:
                    log.info(f"The generator now waits for the classifier, which failed beside it: {one_line(error)}")
                self.evaluator.leaves_logits_out = False
                self.waiting |= batch
                return
            failure = Error.of(error)
        else:
            self._answer(batch, answers)
            return
        self._fail(batch, failure)

    def _answer(self, batch: Batch, answers: Iterable[Answer]) -> None:
        for attack, answer in zip(batch, answers, strict=True):
            self._resume(attack, answer)

    def _fail(self, batch: Batch, failure: Error) -> None:
        if len(batch) == 1:
            self._enqueue(next(iter(batch)), failure)
            return
        for attack, request in batch.items():  # one at a time, to find out whose request failed
            self._launch({attack: request})
