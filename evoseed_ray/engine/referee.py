"""The course of one attack: its start, its search and its result."""

import hashlib
from dataclasses import asdict

import numpy as np

from evoseed_ray.core.class_matching import Labels
from evoseed_ray.core.clear_starts import ClearStart
from evoseed_ray.core.drafts import SharedStarts, StartImage
from evoseed_ray.core.images import Floats, to_pixels
from evoseed_ray.core.outcomes import NoStart, Result, change
from evoseed_ray.core.photographs import (
    MISCLASSIFIED,
    NO_CLEAR_DRAW,
    NO_CORRECT_DRAW,
    NOT_REPRODUCED,
    START_MISCLASSIFIED,
    PhotographStart,
)
from evoseed_ray.core.specs import Attack
from evoseed_ray.search import Strategy

from .candidate import Candidate, Spending
from .gradients import GradientSource
from .objective import Objective, confidence
from .requests import Asking, ExactImage
from .search_loop import SearchLoop
from .seeds import start_draws

AttackCoroutine = Asking[Result | NoStart]


class Referee:
    """Draws the start, runs the strategy under the rules of `SearchLoop`, and declares the result."""

    def __init__(
        self,
        attack: Attack,
        strategy: Strategy,
        labels: Labels,
        seed_shape: tuple[int, ...],
        gradients: GradientSource | None = None,
    ) -> None:
        self.gradients = gradients
        self.attack, self.strategy, self.labels, self.seed_shape = attack, strategy, labels, seed_shape
        self.search, plan = attack.cell.search, attack.cell.draft
        self.plan = plan if plan and plan.levels else None
        self.starts = attack.starts or SharedStarts(self.plan.levels if self.plan else ())
        self.new_starts = SharedStarts().images
        self.label = self.condition = self.first_prediction = -1
        self.draws, self.spent, self.draft_abandoned = 0, Spending(), False
        self.photograph = attack.photograph
        self.start_error: float | None = None
        if self.photograph:
            self.label, self.condition = self.photograph.label, self.photograph.found.condition
        elif attack.clear_start:
            self.label, self.condition = attack.clear_start.label, attack.clear_start.condition
        elif labels.conditions:
            rng = np.random.default_rng([self.search.seed, attack.index, 0])
            self.label = int(rng.choice(labels.attacked))
            self.condition = int(rng.choice(labels.conditions[self.label]))

    def run(self) -> AttackCoroutine:
        if self.photograph:
            start = yield from self._photograph_start(self.photograph)
        elif self.attack.clear_start:
            start = yield from self._clear_start(self.attack.clear_start)
        else:
            start = yield from self._draw_start()
        if isinstance(start, NoStart):
            return start
        objective = Objective(self.label, self.labels.target)
        if objective.hits(start.logits):
            return self._result(start, start, [])
        loop = SearchLoop(self.attack, start, self.condition, objective, self.spent, self.plan, self.gradients)
        final = yield from loop.run(self.strategy)
        if final is None:  # the search starts again without drafts, so that a poor draft can never cost a success
            self.draft_abandoned = True
            loop = SearchLoop(self.attack, start, self.condition, objective, self.spent, None, self.gradients)
            final = yield from loop.run(self.strategy)
        assert final
        return self._result(start, final, loop.history)

    def _start_image(self, seed: Floats) -> Asking[Candidate]:
        """Generates and classifies the next start, or takes its image from another cell."""
        key = self.draws, self.condition
        known = self.starts.images.get(key)
        reply = yield ExactImage(seed, self.condition, self.starts.levels, known, is_shared=bool(self.attack.starts))
        self.spent.add(reply)  # a shared start counts in every row, so that the costs of cells can be compared
        start = Candidate.exact(seed, reply)
        if self.attack.starts and not known:
            self.new_starts[key] = StartImage(to_pixels(start.image), reply.trajectory)
        self.draws += 1
        return start

    def _photograph_start(self, photograph: PhotographStart) -> Asking[Candidate | NoStart]:
        """With `redraw`, the classifier must be right about both the photograph and the generator's copy."""
        found = photograph.found
        reply = yield ExactImage(found.seed, self.condition, known=StartImage(found.pixels, None))
        self.spent.classifier_calls += 1
        self.spent.network_calls += found.network_calls
        self.first_prediction, self.start_error = int(reply.logits[0].argmax()), found.error
        if self.first_prediction != self.label and self.search.redraw:
            return self._no_start(MISCLASSIFIED)
        if found.error > self.search.max_start_error:
            return self._no_start(NOT_REPRODUCED)
        start = yield from self._start_image(found.seed)
        self.start_error = change(found.pixels, to_pixels(start.image))
        if start.logits.argmax() != self.label and self.search.redraw:
            return self._no_start(START_MISCLASSIFIED)
        return start

    def _clear_start(self, chosen: ClearStart) -> Asking[Candidate | NoStart]:
        """The judge has given the label, so the start is kept even if the classifier is wrong about it."""
        if chosen.draw is None:
            return self._no_start(NO_CLEAR_DRAW)
        if chosen.known and set(self.plan.levels if self.plan else ()) <= set(chosen.known.levels):
            self.starts = chosen.known
        start = yield from self._start_image(next(start_draws(self.search.seed, chosen.draw, self.seed_shape)))
        self.first_prediction = int(start.logits.argmax())
        return start

    def _draw_start(self) -> Asking[Candidate | NoStart]:
        draws = start_draws(self.search.seed, self.attack.index, self.seed_shape)
        while self.draws < self.search.max_draws:
            start = yield from self._start_image(next(draws))
            prediction = int(start.logits.argmax())
            if self.draws == 1:
                self.first_prediction = prediction
            if not self.labels.conditions:
                self.label = prediction
                if prediction in self.labels.attacked:
                    return start
            elif prediction == self.label or not self.search.redraw:
                return start
        return self._no_start(NO_CORRECT_DRAW)

    def _no_start(self, reason: str) -> NoStart:
        return NoStart(
            label=self.label,
            label_name=self.labels.names[self.label],
            first_prediction=self.first_prediction,
            draws=self.draws,
            new_starts=self.new_starts,
            reason=reason,
            photograph=self.photograph.name if self.photograph else None,
            start_error=self.start_error,
        )

    def _result(self, start: Candidate, final: Candidate, history: list[float]) -> Result:
        prediction = int(final.logits.argmax())
        return Result(
            label=self.label,
            label_name=self.labels.names[self.label],
            condition=self.condition,
            target=self.labels.target,
            prediction=prediction,
            prediction_name=self.labels.names[prediction],
            success=bool(Objective(self.label, self.labels.target).hits(final.logits)),
            wrong_start=int(start.logits.argmax()) != self.label,
            first_prediction=self.first_prediction,
            draws=self.draws,
            generations=len(history),
            **asdict(self.spent),
            draft_abandoned=self.draft_abandoned,
            start_confidence=confidence(start.logits, self.label),
            confidence=confidence(final.logits, prediction),
            history=np.array(history, np.float32),
            scores=final.logits.copy(),
            start_id=hashlib.sha256(start.seed.tobytes() + b"%d" % self.condition).hexdigest()[:16],
            start_seed=start.seed.flatten(),
            seed=final.seed.flatten(),
            start_pixels=to_pixels(start.image),
            pixels=to_pixels(final.image),
            new_starts=self.new_starts,
            photograph=self.photograph.name if self.photograph else None,
            start_error=self.start_error,
        )
