"""The package's logger, `evoseed_ray`. Its messages go to standard error until the program sets up logging itself."""

import logging
import sys

from .redaction import shareable

log = logging.getLogger("evoseed_ray")


class _DefaultHandler(logging.Handler):
    """Prints a message, unless the program has added a handler of its own that receives it."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers == [self] and not (log.propagate and logging.root.handlers):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _redact(record: logging.LogRecord) -> bool:
    record.msg, record.args = shareable(record.getMessage()), None
    return True


log.addHandler(_DefaultHandler())
log.addFilter(_redact)
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
