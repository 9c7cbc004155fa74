"""Brings a worker's warnings and log records to the user, once each."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import is_library, library_folders

from .messages import Notice

MAX_TEXTS_PER_LINE = 5  # a warning that quotes a number may have a new text on every call
_FOR_DEVELOPERS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning, ImportWarning, ResourceWarning)


class NoticeLog:
    """Sends notices and Python's warnings to the package's log, and lets each text through only once."""

    def __init__(self) -> None:
        self._seen: set[Notice] = set()
        self._texts: dict[tuple[str, int], set[str]] = defaultdict(set)

    def _is_new(self, notice: Notice) -> bool:
        new = notice not in self._seen
        self._seen.add(notice)
        return new

    def filter(self, record: logging.LogRecord) -> bool:
        return self._is_new(Notice(record.levelno, record.getMessage()))

    def show(self, notices: Iterable[Notice]) -> None:
        """Logs the notices that came from another process."""
        for notice in filter(self._is_new, notices):
            log.log(notice.level, notice.text)

    def _warn(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: object = None,
        line: object = None,
    ) -> None:
        ours = Path(filename).is_relative_to(library_folders()[-1])
        if issubclass(category, _FOR_DEVELOPERS) and is_library(filename):
            return
        texts = self._texts[filename, lineno]
        if len(texts) < MAX_TEXTS_PER_LINE:
            texts.add(str(message))
            # The folder is left out, since each worker may have its own copy of the file.
            log.warning(str(message) if ours else f"{message} ({Path(filename).name}, line {lineno})")

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Covers the work that is done in this process. The program's warning filters still apply."""
        before, warnings.showwarning = warnings.showwarning, self._warn
        log.addFilter(self)
        try:
            yield
        finally:
            log.removeFilter(self)
            warnings.showwarning = before


class NoticeCollector(logging.Handler):
    """Keeps the log records of a worker's process until they are sent to the driver."""

    def __init__(self) -> None:
        super().__init__()
        self.notices: list[Notice] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.notices.append(Notice(record.levelno, self.format(record)))
