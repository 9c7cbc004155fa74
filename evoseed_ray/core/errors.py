"""The exception that users see as one line of text, and the functions that describe other exceptions."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches

from .redaction import hide_secrets, is_library

# A model or a strategy may call sys.exit(). That is a failure of its own, and must not end our process with code 0.
USER_CODE_FAILURES = (Exception, SystemExit)


class EvoSeedError(Exception):
    """A problem that the user can fix. The message names the cause, and never holds the secrets of a URL."""

    def __init__(self, message: str) -> None:
        super().__init__(hide_secrets(message))


def unknown(kind: str, name: str, known: Iterable[str]) -> EvoSeedError:
    """Returns the error for a name that does not exist. It suggests another name only if that one is similar."""
    choices = list(known)
    endings = [choice for choice in choices if choice.endswith((f":{name}", f"/{name}"))]
    if nearest := endings or get_close_matches(name, choices, n=1):
        return EvoSeedError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?")
    listed = f"; the choices are {', '.join(choices)}" if 0 < len(choices) <= 12 else ""
    return EvoSeedError(f"unknown {kind} {name!r}{listed}")


def user_line(error: BaseException) -> str | None:
    """Returns the last file and line of the user's own code that the exception passed through, if there is one."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename.endswith(".py") and not is_library(frame.filename)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


def one_line(error: BaseException) -> str:
    """Describes an exception in one line, with its type and its place in the user's code unless it is one of ours."""
    text = " ".join(str(error).split())
    if isinstance(error, EvoSeedError):
        return text
    if isinstance(error, SystemExit):
        text = f"the code called sys.exit({text})"
    place = user_line(error)
    return f"{type(error).__name__}: {hide_secrets(text)[:400]}" + (f" (at {place})" if place else "")


def is_caused_by(error: BaseException | None, error_type: type[BaseException]) -> bool:
    """Whether `error`, or any error in its chain of causes, is an `error_type`."""
    return error is not None and (isinstance(error, error_type) or is_caused_by(error.__cause__, error_type))
