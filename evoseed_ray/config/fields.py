"""The kinds of value that the sections of a job are made of."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from evoseed_ray.core.errors import unknown

MAX_CELLS = 10_000


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]


def _number(value: Any) -> Any:
    """Reads a number as papers write it, which may be a fraction such as 8/255."""
    if isinstance(value, str):
        above, slash, below = value.partition("/")
        try:
            return float(above) / float(below) if slash else float(value)
        except ValueError, ZeroDivisionError:
            raise ValueError(f"{value!r} is not a number; write 0.1, 8/255, or a list as [0.1, 0.3]") from None
    return value


def distinct(values: list[Any]) -> list[Any]:
    if len(values) > MAX_CELLS:
        raise ValueError(f"has {len(values):,} entries; the limit is {MAX_CELLS:,}")
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{value!r} is there twice")
        seen.add(value)
    return values


Many = BeforeValidator(as_list), Field(min_length=1)
Distinct = *Many, AfterValidator(distinct)
Number = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Texts = Annotated[list[str], *Many]


@dataclass(frozen=True)
class Folders:
    """Says where relative paths start: in the first of `folders` that has them, unless they are in `typed`."""

    folders: Sequence[Path]
    typed: Collection[str] = ()  # references from the command line, which start from the working directory


def search_folders(text: str, info: ValidationInfo) -> Sequence[Path]:
    """Returns the folders in which to look for the reference `text`."""
    return info.context.folders if info.context and text not in info.context.typed else [Path.cwd()]


class Settings(BaseModel):
    """A section of a job. It refuses a key that it does not know, unless it is set to keep them."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)
    shorthand: ClassVar[str | None] = None  # the key that a bare string stands for

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, str) and cls.shorthand:
            return {cls.shorthand: given}
        if isinstance(given, cls):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"expected KEY: VALUE pairs, not {given!r:.60}")
        for key in given:
            if key not in cls.model_fields and cls.model_config.get("extra") != "allow":
                raise unknown("key", str(key), cls.model_fields)
        return given
