"""Lets the host do other work in the time that it would spend waiting for an update's results.

The work is done on the learner's own thread. A second thread would share `random`, `np.random`,
torch's generator and its precision flags with the learner, and results would depend on timing.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_work = contextvars.ContextVar[Callable[[], object] | None]("work", default=None)


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Do `work` at the block's first `about_to_wait`, if it has one."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def about_to_wait() -> None:
    """Call this once an update is queued on a GPU or in other processes, before reading results."""
    if work := _work.get():
        _work.set(None)
        work()
