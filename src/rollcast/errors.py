"""The errors Rollcast raises on purpose, and the logger for its notices."""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator

notices = logging.getLogger("rollcast")


class InputError(ValueError):
    """A setting, file or argument cannot be used. The message names the cause."""


class NonFiniteError(ArithmeticError):
    """A NaN or an infinity appeared in training. The message names its source."""


class WorkerLost(RuntimeError):
    """A remote process died or hung. Trying again may work."""


class CannotPack(Exception):
    """A trial has to train alone. The message says why, as in "it has remote workers"."""


class GaveUp(RuntimeError):
    """The work cannot go on, and a traceback would add nothing to the message."""


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Put `place` before the message of an `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place} {error}") from None


@contextlib.contextmanager
def told_once() -> Iterator[None]:
    """Show each of the block's notices once, however often it is repeated."""
    shown: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_shown = record.getMessage() in shown
        shown.add(record.getMessage())
        return not was_shown

    notices.addFilter(is_new)
    try:
        yield
    finally:
        notices.removeFilter(is_new)


def missing_extra(what: str, extra: str) -> InputError:
    return InputError(
        f"{what} needs the `{extra}` extra. In Rollcast's folder: pip install '.[{extra}]'"
    )


def suggestion(word: object, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the nearest known word, or "" if none is near."""
    nearest = difflib.get_close_matches(str(word), list(known), n=1, cutoff=0.7)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""
