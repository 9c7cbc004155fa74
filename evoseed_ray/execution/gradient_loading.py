"""Loads and checks the models whose gradients a strategy gets."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from evoseed_ray.core.class_matching import match_to_classes
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.specs import ModelSpec, StrategySpec
from evoseed_ray.engine.gradients import GradientSource, require_useful_gradient
from evoseed_ray.engine.model_checks import CheckedPair, drawn_classes, identify_classifier
from evoseed_ray.models.classifier import Classifier


def gradient_source(
    pair: CheckedPair, strategy: StrategySpec, load: Callable[[ModelSpec], Classifier]
) -> GradientSource | None:
    """Returns None for a strategy that may see no gradients. `load` is called for each surrogate."""
    if not strategy.surrogates:
        return GradientSource.of(pair.classifier) if strategy.access == "gradients" else None
    models, orders = [], []
    names, drawn = pair.labels.names, drawn_classes(pair.generator, pair.generator.dataset)
    fingerprints = {}
    for spec in strategy.surrogates:
        models.append(model := load(spec))
        try:
            fingerprints[spec.name] = identify_classifier(model, pair.image_shape, drawn)
            orders.append(match_to_classes(model.class_names, model.class_count, names, drawn).indices)
        except EvoSeedError as error:
            raise EvoSeedError(f"surrogate {spec.name}: {error}") from error
        if fingerprints[spec.name].matches(pair.classifier_fingerprint):
            raise EvoSeedError(
                f"surrogate {spec.name} is the attacked classifier itself, so the search would see more than labels; "
                "choose other surrogates, or use gradient without any"
            )
        needed = [*pair.labels.attacked, *([pair.labels.target] if pair.labels.target >= 0 else [])]
        if missing := [names[label] for label in needed if orders[-1][label] is None]:
            raise EvoSeedError(f"surrogate {spec.name} has no class {missing[0]!r}; give it class_names or a class_map")
    return GradientSource(models, orders, is_attacked=False, fingerprints=fingerprints)


def with_surrogates(fingerprint: Fingerprint, source: GradientSource | None) -> Fingerprint:
    """A strategy's fingerprint covers its surrogates, since other weights make it another search."""
    found = source.fingerprints if source else {}
    outputs = {f"{name} {shape}": row for name, one in found.items() for shape, row in one.outputs.items()}
    files = {f"the surrogate {name}": one.digest or "" for name, one in found.items()}
    return replace(fingerprint, outputs=fingerprint.outputs | outputs, files=fingerprint.files | files)


def check_gradients(pair: CheckedPair, surrogates: Sequence[ModelSpec], source: GradientSource | None) -> None:
    """Refuses a source whose gradient is missing or useless."""
    if source and source.is_attacked:
        remedy = "Use probe, which needs only scores, or give gradient some surrogates"
        require_useful_gradient(pair.classifier, pair.trial_images, "the classifier", remedy)
    elif source:
        for spec, model in zip(surrogates, source.models, strict=True):
            require_useful_gradient(model, pair.trial_images, f"surrogate {spec.name}", "Choose another surrogate")
