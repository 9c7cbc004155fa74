"""The work on a worker that choosing clear starts needs: it generates draws and asks the judges about them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.class_matching import match_to_run
from evoseed_ray.core.clear_starts import CLEAR
from evoseed_ray.core.drafts import StartImage
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.images import Floats, to_pixels
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.specs import Cell
from evoseed_ray.engine.seeds import start_draws
from evoseed_ray.execution.worker import Worker
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.draft import Anchor

from .judges import fingerprint_judge, load_judge
from .measure import Request

GUESSED = 0.5  # a draw whose preview shows no class with this probability is seldom clear, so it is passed over


class StartJudge:
    """Describes a generator, its judges and its classes. It is sent to a worker, and its methods are tasks."""

    def __init__(self, cell: Cell, facts: PairFacts, judges: Sequence[Request], labels: Sequence[int]) -> None:
        self.cell, self.facts, self.judges, self.labels = cell, facts, judges, labels

    def _models(self, worker: Worker) -> list[tuple[Classifier, Fingerprint]]:
        def load() -> list[tuple[Classifier, Fingerprint]]:
            models = (load_judge(request, self.facts.image_shape, worker) for request in self.judges)
            return [(model, fingerprint_judge(model, self.facts)) for model in models]

        return worker.get_derived(("judges", self.judges, self.facts.image_shape), load)

    def _probabilities(self, images: Tensor, worker: Worker) -> Tensor:
        """Returns, for each image and each class, the lowest probability that any judge gives."""
        found = []
        for request, (model, _) in zip(self.judges, self._models(worker), strict=True):
            own = match_to_run(model.class_names, model.class_count, self.facts).indices
            indices = [own[label] for label in self.labels]
            if unknown := [self.facts.class_names[label] for label in self.labels if own[label] is None]:
                raise EvoSeedError(
                    f"the {request.title} does not know the class {unknown[0]!r}; "
                    "give it a class_map, choose another score.judge, or leave the class out with classes"
                )
            found.append(model(images).softmax(1)[:, indices].cpu())
        return torch.stack(found).amin(0)

    def _seeds(self, draws: Sequence[int]) -> Tensor:
        seeds = [next(start_draws(self.cell.search.seed, draw, self.facts.seed_shape)) for draw in draws]
        return torch.from_numpy(np.stack(seeds))

    def identify(self, worker: Worker) -> list[Fingerprint]:
        return [fingerprint for _, fingerprint in self._models(worker)]

    def guess(self, draws: Sequence[int], worker: Worker) -> list[int]:
        generator, _ = worker.generator(self.cell.generator, self.cell.search.precision)
        best = self._probabilities(generator.preview(self._seeds(draws)), worker).max(1)
        return torch.where(best.values >= GUESSED, best.indices, -1).tolist()

    def examine(
        self, draws: Sequence[tuple[int, int, int]], levels: tuple[int, ...], worker: Worker
    ) -> list[tuple[bool, StartImage]]:
        """Takes the number, the class and the condition of each draw. Returns whether it is clear, and its image."""
        generator, _ = worker.generator(self.cell.generator, self.cell.search.precision)
        numbers, places, conditions = zip(*draws, strict=True)
        seeds = self._seeds(numbers)
        kept: Sequence[Floats | None] = [None] * len(draws)
        if levels:
            images, trajectory = generator.trace(seeds, conditions)
            kept = [Anchor.of(seed, trajectory, at, levels).trajectory.cpu().numpy() for at, seed in enumerate(seeds)]
        else:
            images = generator.exact(seeds, conditions)
        clear = self._probabilities(images, worker)[range(len(draws)), list(places)] >= CLEAR
        found = zip(clear.tolist(), to_pixels(images.cpu().numpy()), kept, strict=True)
        return [(is_clear, StartImage(pixels.copy(), anchor)) for is_clear, pixels, anchor in found]
