"""Computes the gradients that a strategy asks for, from the attacked classifier or from surrogate models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.models.backends.batches import Chunked
from evoseed_ray.models.backends.constants import get_indices
from evoseed_ray.models.backends.float32 import true_float32
from evoseed_ray.models.classifier import Classifier

_NO_COUNTERPART = -1e4  # the logit of a class that a surrogate does not have
_CHECK_STEPS = (0.25 / 255, 1 / 255)  # as a root mean square; the larger also passes through a rounded input


@dataclass(frozen=True, eq=False)
class GradientSource:
    """The models whose mean logits are differentiated. `orders` gives each model's index for each attacked class."""

    models: Sequence[Classifier]
    orders: Sequence[Sequence[int | None]]
    is_attacked: bool  # whether it is the attacked classifier itself, whose calls are counted
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # of the surrogates, by name

    @classmethod
    def of(cls, classifier: Classifier) -> GradientSource:
        return cls([classifier], [range(classifier.class_count)], is_attacked=True)

    @property
    def gives_logits(self) -> bool:
        """Whether its forward pass is the attacked classifier's own, and so can classify the image too."""
        return self.is_attacked and not self.models[0].reader.unround

    def _logits(self, images: Tensor) -> Tensor:
        parts = []
        for model, order in zip(self.models, self.orders, strict=True):
            logits = torch.nn.functional.pad(model.differentiable(images), (0, 1), value=_NO_COUNTERPART)
            indices = get_indices(
                tuple(model.class_count if index is None else index for index in order), logits.device
            )
            parts.append(logits.gather(1, indices.expand(len(logits), -1)))
        return torch.stack(parts).mean(0)

    def _differentiate(self, images: Tensor, labels: Tensor, targets: Tensor, rival_counts: Tensor) -> Tensor:
        """Return the four outputs of `__call__`, flattened and concatenated. `rival_counts` is N×R, for its shape."""
        images = images.detach().clone().requires_grad_()
        logits, fixed = self._logits(images), torch.where(targets < 0, labels, targets)[:, None]
        rivals = logits.detach().scatter(1, fixed, -torch.inf).argsort(1, descending=True)[:, : rival_counts.shape[1]]
        margins = (logits.gather(1, fixed) - logits.gather(1, rivals)) * torch.where(targets < 0, 1, -1)[:, None]
        gradients = [torch.autograd.grad(margin.sum(), images, retain_graph=True)[0] for margin in margins.T]
        return torch.cat([logits.detach(), rivals.float(), margins.detach(), torch.cat(gradients, 1).flatten(1)], dim=1)

    @cached_property
    def _run_in_passes(self) -> Chunked:
        """It persists, and so does the limit that it learns when the device runs out of memory."""
        sizes = [model.fixed_batch_size for model in self.models if model.fixed_batch_size]
        return Chunked(self._differentiate, min(sizes, default=64), fixed=bool(sizes))

    def __call__(self, images: Tensor, labels: Tensor, targets: Tensor, rival_count: int = 1) -> tuple[Tensor, ...]:
        """Return the N×K logits, and N×R rival classes, margins and gradients, from one forward and R backward passes.

        Without a target (−1), the rivals are the likeliest wrong classes, and a margin is the label's logit minus the
        rival's. With one, the first rival is the best other class, and the margin is its logit minus the target's.
        """
        inputs = images, labels, targets, labels.new_empty(len(labels), rival_count)
        with torch.inference_mode(False), torch.enable_grad(), true_float32():
            rows = self._run_in_passes(*(tensor.to(self.models[0].device) for tensor in inputs))
        sizes = [len(self.orders[0]), rival_count, rival_count, rival_count * images[0].numel()]
        logits, rivals, margins, gradients = rows.split(sizes, dim=1)
        return logits, rivals.long(), margins, gradients.unflatten(1, (rival_count, *images.shape[1:]))


def require_useful_gradient(classifier: Classifier, images: Tensor, subject: str, remedy: str) -> None:
    """Refuses a model whose gradient is missing, or does not say what a small step along it really does."""

    def refusal(fault: str) -> EvoSeedError:
        return EvoSeedError(f"{subject} {fault}. The search would fail, and that would look like robustness. {remedy}")

    labels = classifier(images).argmax(1)
    try:
        _, rivals, _, gradients = GradientSource.of(classifier)(images, labels, -torch.ones_like(labels))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise refusal(f"gives no gradient ({one_line(error)})") from error
    rivals, gradients = rivals[:, 0], gradients[:, 0]
    sizes = gradients.flatten(1).square().mean(1).sqrt()
    if not gradients.isfinite().all():
        raise refusal("gives a gradient of NaN or infinity")
    if not sizes.median() > 0:
        raise refusal("gives a gradient of zero")

    def margins(moved: Tensor) -> Tensor:
        moved = moved.clamp(0, 1)
        with torch.enable_grad(), true_float32():
            unround = classifier.reader.unround
            logits = classifier.differentiable(moved.requires_grad_()).detach() if unround else classifier(moved)
        return (logits.gather(1, labels[:, None]) - logits.gather(1, rivals[:, None]))[:, 0]

    shares = []
    for step in _CHECK_STEPS:
        change = step * gradients / sizes.clamp(min=1e-30).view(-1, 1, 1, 1)
        predicted = (gradients * ((images + change).clamp(0, 1) - (images - change).clamp(0, 1))).flatten(1).sum(1)
        shares.append(float(((margins(images + change) - margins(images - change)) / predicted).nanmedian()))
    if not any(0.25 < share < 4 for share in shares):
        raise refusal(f"gives a gradient that finite differences contradict: they show {shares[-1]:.0%} of its slope")
    if classifier.returns_half or classifier.network.has_other_floats:
        return  # its rounding is larger than what a random step does

    # A part of the gradient may be missing, as with a detached member of an ensemble. Only other directions show it.
    signs = torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], (4, *images.shape))).to(images)
    errors = []
    for step in _CHECK_STEPS:
        ends = [((images + step * sign).clamp(0, 1), (images - step * sign).clamp(0, 1)) for sign in signs]
        measured = torch.stack([margins(up) - margins(down) for up, down in ends])
        predicted = torch.stack([(gradients * (up - down)).flatten(1).sum(1) for up, down in ends])
        errors.append(float(((predicted - measured).norm(dim=0) / measured.norm(dim=0)).nanmedian()))
    if all(error > 0.7 for error in errors):
        raise refusal("gives a gradient that finite differences contradict: a part of the model seems to be detached")
