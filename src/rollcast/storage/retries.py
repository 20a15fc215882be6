"""Repeat requests to a bucket until an outage is over, or has lasted too long."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rollcast.errors import GaveUp, notices
from rollcast.storage import filesystems, store

T = TypeVar("T")
R = TypeVar("R")

PATIENCE_S = 120.0
_HURRIED_PATIENCE_S = 8.0  # well within the time that a process has after SIGTERM
_PAUSE_S = 1.0
_PARALLEL_REQUESTS = 8


class Retries:
    """Shared by the threads that use one store. Once one of them gives up, they all do."""

    def __init__(self) -> None:
        self.is_ending = False
        """Set when the command is ending, so that it waits for seconds and not for minutes."""
        self.failure: str | None = None

    @property
    def is_hurried(self) -> bool:
        return self.is_ending or store.hurry.is_set()

    def check(self) -> None:
        if self.failure:
            raise GaveUp(self.failure)

    def call(self, request: Callable[[], R], bucket: str) -> R:
        """Return what `request` returns. An error that is no outage is raised as it is."""
        failing_since = None
        while True:
            self.check()
            started_at = time.monotonic()
            # No signal handler can run in a thread that waits inside pyarrow.
            attempt = _in_thread(request)
            while not concurrent.futures.wait([attempt], timeout=0.1).done:
                if self.is_hurried and time.monotonic() - started_at > _HURRIED_PATIENCE_S:
                    self._give_up(bucket, failing_since or started_at, "no answer")
                self.check()
            error = attempt.exception()
            if not (isinstance(error, OSError) and filesystems.is_outage(error)):
                return attempt.result()
            patience_s = _HURRIED_PATIENCE_S if self.is_hurried else PATIENCE_S
            if failing_since is None:
                failing_since = time.monotonic()
            elif started_at - failing_since >= patience_s:
                self._give_up(bucket, failing_since, filesystems.cause_of(error))
            else:
                notices.warning("%s is unavailable. Waiting up to %g s for it.", bucket, PATIENCE_S)
            time.sleep(_PAUSE_S)

    def _give_up(self, bucket: str, since: float, cause: str) -> None:
        self.failure = self.failure or (
            f"{bucket} has been unavailable for {time.monotonic() - since:.0f} s ({cause}). Once "
            "it is back, `rollcast resume` continues a run from its last checkpoint."
        )
        self.check()


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Like `map`, with several calls at a time."""
    for start in range(0, len(items), _PARALLEL_REQUESTS):
        calls = [_in_thread(function, item) for item in items[start : start + _PARALLEL_REQUESTS]]
        yield from (call.result() for call in calls)


def _in_thread(function: Callable[..., R], *arguments: object) -> concurrent.futures.Future[R]:
    """Unlike an executor's thread, this one does not keep the process from exiting."""
    future = concurrent.futures.Future[R]()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
