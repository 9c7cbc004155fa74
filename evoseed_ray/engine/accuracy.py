"""Stops a classifier that is plainly broken, as its high rate of hits would say nothing about its robustness."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from evoseed_ray.core.class_matching import Labels
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.pair_facts import AccuracySource
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.generator import ImageGenerator

from .trial_images import ROUND, fixed_seeds, generated

MAX_IMAGES = 64
ADVICE = (
    "likely causes: normalisation (mean, std), input size, class order, or weights that were not loaded. "
    "To run it anyway, set check_accuracy: false"
)


@dataclass(frozen=True)
class Accuracy:
    """How often a classifier gave the right answer, and how often guessing would."""

    right: int
    count: int
    chance: float
    against: AccuracySource

    @property
    def needed(self) -> float:
        """The lowest accuracy that passes, which is a quarter of the way from chance to 100%."""
        return self.chance + (1 - self.chance) / 4

    @property
    def passes(self) -> bool:
        return self.right >= self.needed * self.count

    @property
    def clearly_passes(self) -> bool:
        """Whether more images are unlikely to change the result."""
        return self.right > self.needed * self.count + 2.5 * math.sqrt(self.needed * (1 - self.needed) * self.count)


def measure(answers: Iterable[Iterable[bool]], chance: float, against: AccuracySource) -> Accuracy:
    """Takes batches of answers, each of them right or wrong, only until it is clear that the classifier passes."""
    found = Accuracy(0, 0, chance, against)
    for batch in map(list, answers):
        found = Accuracy(found.right + int(sum(batch)), found.count + len(batch), chance, against)
        if found.clearly_passes:
            break
    return found


def generated_rounds(generator: ImageGenerator, labels: Labels) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yields batches of images, each with the labels that a conditional generator was asked for."""
    rng = np.random.default_rng(0)
    for stream in range(ROUND, MAX_IMAGES + 1, ROUND):
        wanted = rng.choice(labels.attacked, ROUND)
        conditions = [int(rng.choice(labels.conditions.get(label, (0,)))) for label in wanted]
        yield generated(generator, conditions, stream), wanted


def against_generator(generator: ImageGenerator, classifier: Classifier, labels: Labels) -> Accuracy | None:
    """Returns None for an unconditional generator, where only a classifier that has one answer can be caught."""
    rounds = generated_rounds(generator, labels)
    answers = ((classifier(images).argmax(1).cpu().numpy(), wanted) for images, wanted in rounds)
    if not labels.conditions:
        _require_variety((predictions for predictions, _ in answers), labels)
        return None
    found = measure((predictions == wanted for predictions, wanted in answers), 1 / len(labels.names), "generator")
    if not found.passes:
        _require_conditioning(generator)
        raise EvoSeedError(
            f"the classifier is right on {found.right} of {found.count} generated images, "
            f"near chance ({found.chance:.0%}); {ADVICE}"
        )
    return found


def _require_conditioning(generator: ImageGenerator) -> None:
    """A generator that draws any class, whatever it is asked for, would make a sound classifier look broken."""
    seed, last = fixed_seeds(1, generator.seed_shape), len(generator.class_names) - 1
    if last and generator.exact(seed, 0).equal(generator.exact(seed, last)):
        raise EvoSeedError(
            "the generator ignores its labels: one seed gives the same image for two classes. "
            "If it is unconditional, remove its class_names and num_classes"
        )


def _require_variety(batches: Iterable[np.ndarray], labels: Labels) -> None:
    answers = Counter[int]()
    for predictions in batches:
        answers.update(predictions.tolist())
        if max(answers.values()) <= 0.75 * answers.total():
            return
    answer, times = answers.most_common(1)[0]
    if times >= 0.9 * answers.total():
        raise EvoSeedError(
            f"the classifier says {labels.names[answer]!r} for {times} of {answers.total()} generated images; {ADVICE}"
        )
