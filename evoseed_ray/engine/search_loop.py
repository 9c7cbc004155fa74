"""Runs a strategy from one start. This loop, not the strategy, enforces the ball and the budget and confirms hits."""

import zlib
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.images import Floats
from evoseed_ray.core.specs import Attack
from evoseed_ray.search import Classify, Gradient, Gradients, Problem, Render, Scores, Strategy

from .candidate import Candidate, Spending, seed_key
from .draft_monitor import FINAL_CONFIRMATIONS, DraftMonitor
from .gradients import GradientSource
from .objective import Objective
from .requests import (
    Asking,
    ClassifyImages,
    DraftImages,
    ExactImage,
    Fidelity,
    GenerateImages,
    GradientQuery,
    ImageGradient,
)
from .seeds import into_ball

MAX_GRADIENTS = 20_000  # ends a strategy that asks for nothing else
MAX_PENDING = 64  # candidates that are kept for the end of a search; the best are the likeliest to hold


class SearchLoop:
    """Passes a strategy's requests on, as drafts if there is a `plan`, and keeps the best that the search has seen."""

    def __init__(
        self,
        attack: Attack,
        start: Candidate,
        condition: int,
        objective: Objective,
        spent: Spending,
        plan: DraftPlan | None,
        gradients: GradientSource | None = None,
    ) -> None:
        self.attack, self.start, self.condition, self.objective, self.spent = attack, start, condition, objective, spent
        self.cell, self.search = attack.cell, attack.cell.search
        self.monitor = DraftMonitor(plan, start, objective, self.cell.strategy.access != "labels") if plan else None
        self.gradients = gradients
        self.rendered = self.probed = self.differentiated = 0
        self.prefetched: list[tuple[Floats, Gradients]] = []  # the images of the last `Render`, with gradients
        self.history: list[float] = []
        self.refuted: dict[bytes, Floats] = {}  # the exact logits of the confirmed seeds that are no hit
        self.held: dict[bytes, Candidate] = {}  # confirmed hits at which the strategy did not stop
        self.pending: dict[bytes, Candidate] = {}  # what may be a hit, and has not been confirmed
        self.best: Candidate | None = None  # of all the other candidates

    def run(self, strategy: Strategy) -> Asking[Candidate | None]:
        """Returns the first hit that holds, or else the closest candidate. None means that the drafts were poor."""
        steps: Any = strategy(self._problem(), **self.cell.strategy.options)
        if not isinstance(steps, Generator):
            raise EvoSeedError(f"strategy {self.cell.strategy.name} must yield its requests, but it has no yield")
        scores: Scores | Gradients | list[Gradients] | Candidate | None = None
        while self.rendered < self.search.budget:
            try:
                request = steps.send(scores)
            except StopIteration:
                break
            if isinstance(request, Classify):
                images = self._checked(request.images, self.start.image.shape)
                if self.probed + len(images) > self.search.max_probes:
                    break
                self.probed += len(images)
                reply = yield ClassifyImages(images.astype(np.float32, copy=False))
                self.spent.add(reply)
                scores = self._scores(reply.logits, reply.images)
            elif isinstance(request, Gradient):
                if self.differentiated >= MAX_GRADIENTS:
                    break
                scores = yield from self._gradient(request)
            elif isinstance(request, Render):
                seeds, stop, query = self._seeds(request), request.stop, self._get_render_query(request)
                request = scores = None  # with large images, each of these holds hundreds of megabytes
                scores = yield from self._render(seeds, stop, query)
                del seeds
                if isinstance(scores, Candidate):
                    return scores
                if self.monitor and self.monitor.is_poor(finished=False) and not self.held:
                    return None
            else:
                kind = type(request).__name__
                raise EvoSeedError(f"strategy {self.cell.strategy.name} yielded a {kind}, not a request such as Render")
        steps.close()
        return (yield from self._finish())

    def _make_query(self, rivals: int, source: GradientSource) -> GradientQuery:
        rivals = max(1, min(rivals, len(self.start.logits) - 1)) if self.objective.target < 0 else 1
        return GradientQuery(self.objective, rivals, source)

    def _get_render_query(self, request: Render) -> GradientQuery | None:
        source = self.gradients
        return self._make_query(request.rivals, source) if request.rivals and source and source.gives_logits else None

    def _gradient(self, request: Gradient) -> Asking[Gradients | list[Gradients]]:
        if not self.gradients:
            raise EvoSeedError(
                f"strategy {self.cell.strategy.name} asked for a gradient, but it may see only "
                f'{self.cell.strategy.access}; give it surrogates, or declare access="gradients" in its StrategyInfo'
            )
        is_stack = np.ndim(request.image) == self.start.image.ndim + 1
        images = self._checked(request.image if is_stack else [request.image], self.start.image.shape).astype(
            np.float32
        )
        query = self._make_query(request.rivals, self.gradients)
        self.spent.classifier_calls += len(images) * query.rivals * self.gradients.is_attacked
        found: list[Gradients] = self._take_prefetched(images, query) or (yield ImageGradient(images, query))
        if not self.differentiated and not found[0].slopes.any():
            raise EvoSeedError("the gradient is zero or NaN at the start; let the model return its logits as they are")
        self.differentiated += len(images) * query.rivals
        return found if is_stack else found[0]

    def _take_prefetched(self, images: Floats, query: GradientQuery) -> list[Gradients]:
        """Return the gradients that the last `Render` computed for this one image, if any. Each is used once."""
        for index, (image, gradients) in enumerate(self.prefetched):
            if len(gradients.rivals) == query.rivals and np.array_equal(image[None], images):
                return [self.prefetched.pop(index)[1]]
        return []

    def _seeds(self, request: Render) -> Floats:
        offsets = self._checked(request.offsets, self.start.seed.shape)[: self.search.budget - self.rendered]
        return into_ball(self.start.seed, offsets, self.cell.eps)

    def _render(self, seeds: Floats, stop: bool, query: GradientQuery | None) -> Asking[Scores | Candidate]:
        """Runs one generation. Returns the hit that ends the attack, or else the scores for the strategy."""
        drafted_from = None
        if self.monitor:
            anchor = self.monitor.anchor
            chosen = self.pending.get(seed_key(seeds[0])) if stop and len(seeds) == 1 else None
            # The strategy has chosen one of its earlier hits, and drafting that again would tell nothing.
            if chosen and self.objective.hits(chosen.logits) and self.monitor.may_confirm:
                found = yield from self._confirm(chosen)
                return found if found.key in self.held else self._scores(found.logits[None], found.image[None].copy())
            assert anchor.anchor
            drafted_from = anchor.image, anchor.logits
            reply = yield DraftImages(seeds, self.condition, self.monitor.plan, anchor.anchor, query=query)
            self.monitor.count(len(seeds))
        else:
            reply = yield GenerateImages(seeds, self.condition, query=query)
        self.prefetched = list(zip(reply.images.copy(), reply.gradients, strict=True)) if reply.gradients else []
        self.spent.add(reply)
        self.rendered += len(seeds)
        logits, winner, stop = reply.logits.copy(), None, stop or self.rendered == self.search.budget
        hits, losses = self.objective.hits(logits), self.objective.losses(logits)
        best = int(np.where(hits | ~hits.any(), self._scores(logits, reply.images).losses, np.inf).argmin())
        # A draft may be wrong either way, so the best one is followed up even if it is a miss.
        for index in [best] if self.monitor else np.flatnonzero(hits):
            candidate = Candidate(seeds[index], reply.images[index], logits[index], reply.fidelity, None, drafted_from)
            if exact := (yield from self._follow_up(candidate, stop)):
                logits[index] = exact.logits
                if stop and self.objective.hits(exact.logits):
                    winner = exact
                    break
        if not self.monitor and not hits.all():
            index = np.where(hits, np.inf, losses).argmin()
            self._consider(Candidate(seeds[index], reply.images[index], logits[index], reply.fidelity))
        self.history.append(self.objective.progress(logits))
        return winner or self._scores(logits, reply.images)

    def _follow_up(self, candidate: Candidate, stop: bool) -> Asking[Candidate | None]:
        """Returns the exact form of a candidate if it is known or is needed now. Otherwise keeps it for the end."""
        if candidate.key in self.refuted:
            return replace(candidate, logits=self.refuted[candidate.key])
        if candidate.key in self.held or candidate.fidelity is Fidelity.EXACT:
            self._consider(exact := self.held.get(candidate.key, candidate))
            return exact
        wanted = stop and self.objective.hits(candidate.logits)
        if self.monitor:
            wanted = (wanted or self.monitor.anchor_is_due) and self.monitor.may_confirm
        if wanted:
            return (yield from self._confirm(candidate))
        self.pending[candidate.key] = candidate.detached()
        if len(self.pending) > (4 * FINAL_CONFIRMATIONS if self.monitor else MAX_PENDING):
            del self.pending[max(self.pending.values(), key=self._promise).key]
        return None

    def _finish(self) -> Asking[Candidate | None]:
        """Confirms the pending candidates that may still be a hit, the best first."""
        latest_first = reversed(self.pending.values())  # this order decides among equals
        pending = sorted(latest_first, key=self._promise)
        for place, candidate in enumerate(pending[:FINAL_CONFIRMATIONS] if self.monitor else pending):
            if self.held or (place and self.monitor and not self.monitor.could_be_hit(candidate)):
                break
            yield from self._confirm(candidate)
        if self.monitor and not self.held and self.monitor.is_poor(finished=True):
            return None
        closest = self.best or self.start
        return closest if closest.fidelity is Fidelity.EXACT else (yield from self._confirm(closest))

    def _confirm(self, candidate: Candidate) -> Asking[Candidate]:
        """Generates and classifies a candidate exactly, and remembers the answer."""
        reply = yield ExactImage(candidate.seed, self.condition, self.monitor.plan.levels if self.monitor else ())
        self.spent.add(reply)
        self.spent.confirmations += 1
        exact = Candidate.exact(candidate.seed, reply)
        self.pending.pop(candidate.key, None)
        if self.objective.hits(exact.logits):
            self.held[candidate.key] = exact
        else:
            self.refuted[candidate.key] = exact.logits
            self.spent.unconfirmed += bool(self.objective.hits(candidate.logits))
        if self.monitor:
            self.monitor.observe(candidate, exact)
        self._consider(exact)
        return exact

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        return self.objective.rank(candidate.logits)

    def _promise(self, candidate: Candidate) -> tuple[bool, float]:
        """Ranks the candidates that wait for a confirmation. Scores that the search may not see have no say."""
        miss, loss = self._rank(candidate)
        return miss, 0.0 if self.cell.strategy.access == "labels" else loss

    def _consider(self, candidate: Candidate) -> None:
        if self.best is None or self._rank(candidate) < self._rank(self.best):
            self.best = candidate.detached()

    def _problem(self) -> Problem:
        start, stream = self.start, zlib.crc32(self.cell.strategy.ref.text.encode())
        rng = np.random.default_rng([self.search.seed, self.attack.index, 2, stream])
        loss = float(self._scores(start.logits[None], start.image[None]).losses[0])
        label, target = self.objective.label, None if self.objective.target < 0 else self.objective.target
        problem = Problem(start.seed.copy(), start.image.copy(), loss, self.cell.eps, self.search, rng, label, target)
        if not self.gradients:
            return problem
        return replace(problem, gradients="classifier" if self.gradients.is_attacked else "surrogates")

    def _scores(self, logits: Floats, images: Floats) -> Scores:
        """Returns what the strategy may see of a reply."""
        if self.cell.strategy.access == "labels":
            logits = (np.arange(logits.shape[1]) == logits.argmax(1)[:, None]).astype(np.float32)
        return Scores(self.objective.losses(logits), self.objective.hits(logits), logits, images)

    def _checked(self, asked: Any, shape: tuple[int, ...]) -> NDArray[Any]:
        array = np.asarray(asked)
        if array.shape[1:] not in (shape, (np.prod(shape),)) or not len(array) or not np.isfinite(array).all():
            raise EvoSeedError(
                f"strategy {self.cell.strategy.name} must ask for one or more finite arrays of shape {shape}, "
                f"stacked; it asked for {array.shape}"
            )
        return array.reshape(-1, *shape)
