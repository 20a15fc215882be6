"""Says where an env is when one call to it takes very long, since it may be hanging."""

import bdb
import faulthandler
import functools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import TypeVar

from rollcast.errors import notices

logger = notices.getChild("watchdog")
PATIENCE_S = 15.0
_CHECKS_PER_PATIENCE = 10
_STDERR = 2
_watched: set[CodeType] = set()
FunctionT = TypeVar("FunctionT", bound=Callable[..., object])


def watched(function: FunctionT) -> FunctionT:
    """Mark a function that calls into an env. It is returned as it is, so calls cost no more."""
    _watched.add(function.__code__)
    return function


def start() -> None:
    """Watch every thread of this process from now on."""
    _start_once(os.getpid())  # a forked process has none of its parent's threads


def report_to_stderr() -> None:
    """In a worker process, write at once, and also if compiled code hangs with the GIL held."""
    logger.handlers, logger.propagate = [logging.StreamHandler()], False


@functools.cache
def _start_once(pid: int) -> None:
    threading.Thread(target=_watch, name="rollcast-env-watchdog", daemon=True).start()


def _watch() -> None:
    checks: dict[FrameType, int] = {}  # counted and not timed, since a laptop may sleep
    reported: set[CodeType] = set()
    while True:
        if not logger.propagate:  # there is one such timer, which a user's process may need
            faulthandler.dump_traceback_later(2 * PATIENCE_S, file=_STDERR)
        time.sleep(PATIENCE_S / _CHECKS_PER_PATIENCE)
        stacks = list(filter(None, map(_calls_into_an_env, sys._current_frames().values())))
        checks = {stack[0][0]: checks.get(stack[0][0], 0) + 1 for stack in stacks}
        for stack in stacks:
            call = stack[0][0]
            if checks[call] > _CHECKS_PER_PATIENCE and call.f_code not in reported:
                reported.add(call.f_code)  # an env that is only slow is reported once
                logger.warning(
                    "A call to the env has not returned in %g s. If it hangs, this is where:\n%s",
                    PATIENCE_S,
                    "".join(traceback.StackSummary.extract(stack[1:] or stack).format()).rstrip(),
                )


def _calls_into_an_env(innermost: FrameType) -> list[tuple[FrameType, int]]:
    """Return a thread's frames from a watched function on, or none if it is in no such call."""
    stack = []
    for frame, line in traceback.walk_stack(innermost):
        if frame.f_code.co_filename == bdb.__file__:  # it has stopped in a debugger
            break
        stack.append((frame, line))
        if frame.f_code in _watched:
            return stack[::-1]
    return []
