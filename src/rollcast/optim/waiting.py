"""Lets the host do other work in the time that it would spend waiting for an update's results.

The work is done on the learner's own thread. A second thread would share `random`, `np.random`,
torch's generator and its precision flags with the learner, and results would depend on timing.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import torch

_work = contextvars.ContextVar[Callable[[], object] | None]("work", default=None)


@contextlib.contextmanager
def meanwhile(work: Callable[[], object] | None) -> Iterator[None]:
    """Do `work` at the block's first `about_to_wait`, if it has one."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def about_to_wait() -> None:
    """Call this once an update is queued on a GPU or in other processes, before reading results.

    Call it outside any block that changes torch's precision, which the work would inherit.
    """
    if work := _work.get():
        _work.set(None)
        work()


class Interlude:
    """Runs work in the middle of an update as if it had been done before the update began."""

    def __init__(self, device: torch.device) -> None:
        """`device` is the work's. On a GPU, its short kernels go ahead of the update's."""
        self._stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None

    def mark(self) -> None:
        """Have the work come after the kernels so far. Call it before the update."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The block waits for no kernel of the update, and draws none of its random numbers."""
        stream = self._stream
        try:
            with (
                torch.random.fork_rng([stream.device] if stream else []),
                torch.cuda.stream(stream),
            ):
                yield
        finally:
            if stream:
                torch.cuda.current_stream().wait_stream(stream)
