"""The entries of a job that name a model."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, PrivateAttr, ValidationInfo, field_serializer, model_validator

from evoseed_ray.core.fingerprint import Role
from evoseed_ray.core.pair_facts import OutputKind
from evoseed_ray.core.references import Reference, default_names
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.models.registry import parse_model

from .fields import Many, Number, Positive, Settings, Texts, distinct, search_folders


class ModelEntry(Settings):
    """Holds the settings that every model has. The reference is parsed when the entry is validated."""

    shorthand = "model"
    role: ClassVar[Role]
    model: str = Field(repr=False)
    name: str | None = None
    class_names: Texts | None = None
    class_map: dict[str, Texts] | None = None
    _ref: Reference = PrivateAttr()

    @model_validator(mode="after")
    def _parse(self, info: ValidationInfo) -> Self:
        self._ref = parse_model(self.model, self.role, search_folders(self.model, info))
        return self

    @field_serializer("model")
    def _without_secrets(self, _: str) -> str:
        return self._ref.text

    @property
    def ref(self) -> Reference:
        return self._ref

    @property
    def spec(self) -> ModelSpec:
        return model_specs([self])[0]


def model_specs(entries: Sequence[ModelEntry]) -> list[ModelSpec]:
    """Gives each entry its own name, or else a default one that tells it from the others."""
    names = default_names([entry.ref.text for entry in entries])
    return [
        ModelSpec(entry.name or name, entry.ref, entry.model_dump(exclude={"model", "name"}, exclude_none=True))
        for entry, name in zip(entries, names, strict=True)
    ]


def distinct_names(entries: list[ModelEntry]) -> list[ModelEntry]:
    try:
        distinct([spec.name for spec in model_specs(entries)])
    except ValueError as error:
        raise ValueError(f"{error}; give one of them another name") from None
    return entries


class GeneratorEntry(ModelEntry):
    """One generator of a job, with its options."""

    role = "generator"
    steps: Annotated[int, Field(gt=0, le=1000)] | None = None
    sampler: Literal["heun", "dpm++"] | None = None
    guidance: Number | None = None
    prompts: dict[str, str] | None = None
    seed_shape: Annotated[list[PositiveInt], *Many] | None = None


class ClassifierEntry(ModelEntry):
    """One classifier of a job, with its options. docs/own-models.md explains them."""

    role: ClassVar[Role] = "classifier"
    size: Annotated[list[Annotated[int, Field(gt=0, le=4096)]], *Many, Field(max_length=2)] | None = None
    mean: Annotated[list[Number], *Many] | None = None
    std: Annotated[list[Positive], *Many] | None = None
    unmapped: Literal["other", "ignore"] | None = None
    outputs: OutputKind | None = None
    output_key: str | None = None
    unround: bool | None = None


class JudgeEntry(ClassifierEntry):
    """A classifier, or a built-in judge, that says whether an image still shows its class."""

    role = "judge"
