"""Detects a user's function that changes another model while it builds its own, such as by reloading one network."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from torch import nn

from evoseed_ray.core.errors import USER_CODE_FAILURES, EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint

from .classifier import Classifier, smooth_noise
from .user_code import ImportScope


def _get_signature(classifier: Classifier) -> Fingerprint:
    """Return a checksum of the weights, and the logits of two images if the classifier has been called before."""
    tensors = (tensor for root in classifier.network.roots for tensor in (*root.parameters(), *root.buffers()))
    checksum = float(nn.utils.get_total_norm([tensor for tensor in tensors if tensor.is_floating_point()], 1))
    outputs = {}
    if classifier.image_shape:
        with suppress(*USER_CODE_FAILURES):  # a service that is down must not fail the load of another model
            outputs["logits"] = classifier(smooth_noise(2, classifier.image_shape))[:, :64].flatten().tolist()
    return Fingerprint(repr(checksum), outputs)


def _may_share_state(model: Classifier) -> bool:
    return isinstance(model.reader.scope, ImportScope) or model.network.caller_owned


def load_and_find_changed(
    load: Callable[[], Classifier], needed: Iterable[Classifier], others: Iterable[Classifier] = ()
) -> tuple[Classifier, list[Classifier]]:
    """Return `load()`, and those of `others` that it may have changed.

    Raise `EvoSeedError` if it changed one of `needed`.
    """
    needed, others = (list(filter(_may_share_state, models)) for models in (needed, others))
    # A plain function shows no weights, and two models often give the same labels to the signature's images.
    unverifiable = [model for model in others if model.is_function or model.outputs == "labels"]
    watched = needed + [model for model in others if model not in unverifiable]
    signatures = [_get_signature(model) for model in watched]
    classifier = load()
    changed = [
        model for model, before in zip(watched, signatures, strict=True) if not before.matches(_get_signature(model))
    ]
    for model in changed:
        if model in needed:
            raise EvoSeedError(
                f"building {classifier.name} changed {model.name}, and both are needed at the same time; "
                "each function must return a new network, and not reload one that they share"
            )
    return classifier, changed + unverifiable
