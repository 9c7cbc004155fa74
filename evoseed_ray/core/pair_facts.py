"""What the checks find out about a generator and a classifier."""

from dataclasses import dataclass
from typing import Literal

# What gave the right answers: the class that the generator was asked for, labelled reference images, or the judge.
AccuracySource = Literal["generator", "reference", "judge"]
OutputKind = Literal["logits", "log_probabilities", "probabilities", "percentages", "sigmoids", "labels"]


@dataclass(frozen=True)
class PairFacts:
    """The facts about one pair that scores and reports need.

    They are stored in `run.json`, so a new field needs a default that is true of the runs that lack it.
    """

    generator: str
    classifier: str
    dataset: str | None  # chooses the default judge and reference images
    seed_shape: tuple[int, ...]
    image_shape: tuple[int, ...]
    conditional: bool
    class_names: tuple[str, ...]  # of the classifier's scores
    attacked: tuple[int, ...]
    generator_classes: tuple[str, ...]
    gives_probabilities: bool
    precision: str
    covariance: str
    check_accuracy: bool  # whether the job asked for the check
    accuracy: tuple[int, int] | None  # right answers and images; None if the accuracy was not checked
    accuracy_against: AccuracySource = "generator"  # has no meaning while `accuracy` is None
    outputs: OutputKind | None = None  # None if it was not recorded
    classifier_size: tuple[int, int] | None = None  # the height and width that it receives; None if not recorded

    @property
    def upscaled(self) -> bool:
        """Whether the images are enlarged before the classifier sees them."""
        return is_upscaled(self.image_shape, self.classifier_size)


def is_upscaled(image_shape: tuple[int, ...], size: tuple[int, int] | None) -> bool:
    return size is not None and size[0] > image_shape[1] and size[1] > image_shape[2]
