"""Plain data about drafts and starts, which the driver stores or passes from one worker to another."""

from dataclasses import dataclass, field

from .images import Floats, Pixels


@dataclass(frozen=True)
class DraftPlan:
    """How to draft the images of one generator for one classifier, or why that is not done. Stored in `run.json`."""

    levels: tuple[int, ...] = ()  # indices into the sampler's noise levels; empty if the exact sampler is used
    weights: tuple[tuple[float, ...], ...] = ()  # one row for each of those levels, and one for the final image
    calls_per_draft: int = 0
    calls_per_image: int = 0  # of the exact sampler
    image_error: float = 0.0  # of the change of the image, relative to that change
    logit_error: float = 0.0  # the same for the logits
    tuning_calls: int = 0  # the network calls that were spent to find this plan
    declined: str = ""  # why there are no levels

    def __str__(self) -> str:
        if not self.levels:
            return f"no draft is used, because {self.declined}"
        logits = f" and {self.logit_error:.0%} of that of the logits" if self.logit_error else ""
        return (
            f"a draft takes {self.calls_per_draft} network calls in place of {self.calls_per_image}. Its error was "
            f"{self.image_error:.0%} of the change of the image{logits}. Tuning took {self.tuning_calls:,} calls"
        )


@dataclass(frozen=True)
class StartImage:
    """A start draw that has been generated."""

    pixels: Pixels
    trajectory: Floats | None  # what an anchor keeps, at the levels of its `SharedStarts`

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + (0 if self.trajectory is None else self.trajectory.nbytes)


StartImages = dict[tuple[int, int], StartImage]  # by the number of the draw and the generator's class


@dataclass
class SharedStarts:
    """The draws that the attacks with one index and one generator have in common, so that each is generated once."""

    levels: tuple[int, ...] = ()  # of all the drafts of that generator
    images: StartImages = field(default_factory=dict)
