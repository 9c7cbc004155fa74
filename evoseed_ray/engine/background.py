"""Asks a classifier that mostly waits from another thread, so that the generator can work in the meantime."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.errors import USER_CODE_FAILURES, EvoSeedError
from evoseed_ray.models.classifier import Classifier

from .requests import Reply


class BackgroundCall:
    """Gets the logits for replies that have only their images. It begins when the call `after` has ended."""

    def __init__(self, classifier: Classifier, replies: Sequence[Reply], after: BackgroundCall | None) -> None:
        self._classifier, self._replies = classifier, replies
        self._rows: Future[Tensor] = Future()
        # Python would wait for an executor's thread at exit, so a stalled service would defeat Ctrl-C.
        self._thread: threading.Thread = threading.Thread(target=self._run, args=[after and after._thread], daemon=True)
        self._thread.start()

    def _run(self, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join()
        try:
            images = torch.from_numpy(np.concatenate([reply.images for reply in self._replies]))
            self._rows.set_result(self._classifier.raw_in_background(images))
        except (*USER_CODE_FAILURES, KeyboardInterrupt) as error:
            self._rows.set_exception(error)
        self._classifier.queries.progress.set()

    def wait(self) -> bool:
        """Waits for the end or for any progress, and returns whether the call has ended.

        It does not poll, because a worker's monitor would take that for progress and never notice a hang.
        """
        progress = self._classifier.queries.progress
        progress.clear()
        if not self._rows.done():
            progress.wait()
        return self._rows.done()

    def __call__(self) -> list[Reply]:
        """Returns the whole replies, or raises what the classifier raised."""
        logits = self._classifier.logits(self._rows.result().to(self._classifier.device)).cpu()
        if not logits.isfinite().all():
            raise EvoSeedError("the classifier gave NaN or infinity")
        parts = logits.split([len(reply.images) for reply in self._replies])
        return [replace(reply, logits=part.numpy()) for reply, part in zip(self._replies, parts, strict=True)]
