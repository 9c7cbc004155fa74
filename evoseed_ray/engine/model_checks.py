"""Checks a generator and a classifier for faults that would otherwise give a wrong number without any error."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.class_matching import CIFAR10, Labels, Names, match_classes
from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import Fingerprint, same_output
from evoseed_ray.core.log import log
from evoseed_ray.core.pair_facts import OutputKind, is_upscaled
from evoseed_ray.core.specs import Access, Search
from evoseed_ray.models.classifier import Classifier, smooth_noise
from evoseed_ray.models.generator import ImageGenerator

from . import accuracy, output_checks
from .trial_images import ROUND, fixed_seeds, generated


def _text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _fingerprint(model: ImageGenerator | Classifier, shape: tuple[int, ...], output: Tensor) -> Fingerprint:
    numbers = [float(f"{number:.6g}") for number in output.flatten().tolist()]
    return Fingerprint(model.network.weights_digest(), {_text(shape): numbers})


def _require_steady(
    role: str, call: Callable[[Tensor], Tensor], inputs: Tensor, first: Tensor, half: bool = False
) -> None:
    """`first` is what `call` gave for `inputs`. In `half` precision, another batch size may round differently."""

    def same(a: Tensor, b: Tensor) -> bool:
        return same_output(a.flatten().tolist(), b.flatten().tolist())

    if not same(first, call(inputs)):
        raise EvoSeedError(f"the {role} is random: it gave two outputs for one input; look for dropout or fresh noise")
    alone = call(inputs[:1])
    if not same(first[:1], alone) and not (half and (first[:1] - alone).norm() <= 0.03 * alone.norm()):
        raise EvoSeedError(
            f"the {role}'s output depends on the rest of the batch; look for a batch norm in training mode"
        )


def identify_generator(generator: ImageGenerator) -> tuple[Fingerprint, tuple[int, ...]]:
    """Checks the generator. Returns its fingerprint and the shape of its images."""
    classes = len(generator.class_names)
    seeds = fixed_seeds(2 if generator.is_opaque or classes else 1, generator.seed_shape)

    def generate(seeds: Tensor) -> Tensor:
        return generator.unrounded(seeds, [0, classes - 1][: len(seeds)])

    try:
        images = generate(seeds)
    except Exception as error:
        raise EvoSeedError(
            f"the generator failed on seeds of {_text(generator.seed_shape)}: {one_line(error)}"
        ) from error
    if images.ndim != 4 or len(images) != len(seeds) or images.shape[1] not in (1, 3):
        raise EvoSeedError(f"the generator gave {_text(images.shape)}, not N×C×H×W images with 1 or 3 channels")
    if not images.isfinite().all():
        raise EvoSeedError("the generator gave NaN or infinity")
    if generator.is_opaque:
        if images.min() < -0.25 or images.max() > 1.5:
            raise EvoSeedError(f"the generator's images span {images.min():.3g} to {images.max():.3g}, not 0 to 1")
        _require_steady("generator", generate, seeds, images)
    summary = F.adaptive_avg_pool2d(images.float().clamp(0, 1), 8)
    return _fingerprint(generator, generator.seed_shape, summary), tuple(images.shape[1:])


def identify_classifier(classifier: Classifier, shape: tuple[int, ...], class_names: Names = ()) -> Fingerprint:
    """Checks the classifier on images of `shape`. `class_names` are the classes that it is expected to know."""
    classifier.expected_classes = class_names
    images = smooth_noise(4, shape)
    try:
        logits = classifier(images)
        if not logits.isfinite().all():
            raise EvoSeedError("the classifier gave NaN or infinity")
        half = classifier.returns_half or classifier.network.has_other_floats
        _require_steady("classifier", classifier, images, logits, half)
    except EvoSeedError:
        raise
    except Exception as error:
        raise EvoSeedError(f"the classifier failed on images of {_text(shape)}: {one_line(error)}") from error
    return _fingerprint(classifier, shape, logits[:, :64])


@dataclass(frozen=True)
class CheckedPair:
    """A generator and a classifier that have passed the basic checks, with their classes matched.

    What needs generated images is found out on first use, because a worker that only attacks does not need it.
    """

    generator: ImageGenerator
    classifier: Classifier
    labels: Labels
    image_shape: tuple[int, ...]
    generator_fingerprint: Fingerprint
    classifier_fingerprint: Fingerprint

    @cached_property
    def trial_images(self) -> Tensor:
        labels = np.random.default_rng(0).choice(self.labels.attacked, ROUND // 2).repeat(2)
        return generated(self.generator, [self.labels.conditions.get(label, (0,))[0] for label in labels], 1)

    @cached_property
    def doubt_about_outputs(self) -> str | None:
        """Why the classifier's output may be misread, or None if its meaning is clear."""
        return output_checks.doubt_about_kind(self.classifier, self.trial_images)

    @cached_property
    def why_coarse(self) -> str | None:
        """Why the classifier's scores cannot guide a search, or None if they can."""
        return output_checks.why_coarse(self.classifier, self.trial_images)

    @property
    def outputs(self) -> OutputKind | None:
        """The kind of the classifier's output. One-hot rows count as labels."""
        return "labels" if (self.why_coarse or "").startswith(output_checks.ONLY_LABELS) else self.classifier.outputs


def drawn_classes(generator: ImageGenerator, dataset: str | None) -> tuple[str, ...]:
    """Returns the classes that the generator's images show, as far as they are known."""
    return tuple(name for name, _ in generator.classes) or (CIFAR10 if dataset == "cifar10" else ())


def check_pair(
    generator: ImageGenerator,
    classifier: Classifier,
    search: Search,
    identified: tuple[Fingerprint, tuple[int, ...]] | None = None,
) -> CheckedPair:
    """`identified` is what `identify_generator` gave earlier, so that a slow generator is checked only once."""
    fingerprint, shape = identified or identify_generator(generator)
    drawn = drawn_classes(generator, generator.dataset)
    other = identify_classifier(classifier, shape, drawn)
    partial = generator.mapped or bool(classifier.class_map)
    labels = match_classes(
        generator.classes, classifier.class_names, classifier.class_count, search, partial=partial, dataset_names=drawn
    )
    return CheckedPair(generator, classifier, labels, shape, fingerprint, other)


def require_access(pair: CheckedPair, strategy: str, access: Access) -> None:
    """Refuses a strategy that needs more than the classifier can give, as its failures would look like robustness."""
    if pair.doubt_about_outputs:
        raise EvoSeedError(f"the classifier's output {pair.doubt_about_outputs}")
    skips_rounding = access == "gradients" and pair.classifier.reader.unround
    if access != "labels" and not skips_rounding and pair.why_coarse:
        raise EvoSeedError(
            f"strategy {strategy} needs exact scores, but the classifier {pair.why_coarse}. The search would fail, "
            "and that would look like robustness. Return the logits as they are, or use a strategy that needs only "
            "labels, such as gradient with surrogates, or randseed"
        )


def check_accuracy(generator: ImageGenerator, classifier: Classifier, labels: Labels) -> tuple[int, int] | None:
    """Returns the numbers of right answers and of images, where no reference images and no judge are at hand."""
    found = accuracy.against_generator(generator, classifier, labels)
    if found is None:
        log.warning(
            f"the accuracy of {classifier.name} was not checked, because the generator is unconditional, so a wrong "
            "normalisation would go unnoticed. run() checks it against score.reference or score.judge"
        )
    return (found.right, found.count) if found else None


def note_upscaling(name: str, image_shape: tuple[int, ...], input_size: tuple[int, int] | None) -> None:
    """Tells the user if a classifier was made for larger images than the generator draws."""
    if input_size and is_upscaled(image_shape, input_size):
        log.warning(
            f"{name} sees images of {_text(image_shape[1:])} that are upscaled to {_text(input_size)}. "
            "They are blurrier than those it was trained on, so it may be easier to fool"
        )
