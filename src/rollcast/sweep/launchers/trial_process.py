"""Child processes for a single trial with no remote workers, or for packs. They need no Ray.

An env that kills a child does not end the run. This module imports little, so that a child can
start on its own imports while the experiment is still being checked.
"""

import contextlib
import multiprocessing.connection
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rollcast.child import Child, ChildDied
from rollcast.errors import notices
from rollcast.experiment.failures import TrialFailure

EXIT = "exit"  # in place of a method's name
_EXIT_PATIENCE_S = 20
_POLL_S = 0.1


class TrialProcess:
    """Calls the methods of a `TrialWorker` in the child. A child that has died is started anew."""

    def __init__(self, shares_the_cores: bool = False) -> None:
        # As Ray does for its actors.
        self._defaults = {"OMP_NUM_THREADS": "1"} if shares_the_cores else {}
        self._child: Child | None = None
        self._was_called = False
        self.variables: Mapping[str, str] = {}
        """Environment variables for the child to set before it trains."""

    def start(self) -> Child:
        if not (self._child and self.is_running):
            folders = os.pathsep.join(folder or os.curdir for folder in sys.path)
            environment = self._defaults | dict(os.environ) | {"PYTHONPATH": folders}
            module = f"{__package__}.trial_worker"
            self._child = Child(module, environment, is_detached=True, forwards_output=True)
            self._was_called = False
        return self._child

    def send(self, method: str, *arguments: Any) -> None:
        self.start().send((method, arguments))
        self._was_called = True

    @property
    def has_answered(self) -> bool:
        """Whether `receive` would return at once, as it also does if the child has died."""
        assert self._child
        return self._child.connection.poll() or self._child.process.poll() is not None

    def receive(self, meanwhile: Callable[[], None]) -> Any:
        """Return the result, or raise `TrialFailure`. An error in `meanwhile` ends the child."""
        assert self._child
        try:
            return self._child.receive(meanwhile)
        except ChildDied as ending:
            raise TrialFailure(f"The trial's process died. It {ending}.", is_loss=True) from None
        except TrialFailure:
            raise
        except BaseException:
            self.kill()
            raise

    @property
    def is_running(self) -> bool:
        return bool(self._child and not self._child.connection.closed)

    def kill(self) -> None:
        if self._child and self.is_running:
            self._child.kill()

    def ask_to_exit(self) -> None:
        """Let the child exit as a program does, so that the files of the user's code are whole."""
        if self.is_running and self._was_called:
            self.send(EXIT)
        else:
            self.kill()

    def close(self) -> None:
        """Call `ask_to_exit` first."""
        try:
            if self._child and self.is_running and not self._child.exits_within(_EXIT_PATIENCE_S):
                notices.warning(
                    "The trial's process had not exited after %d s, and is killed. A thread or "
                    "an `atexit` function of your code may still have been running.",
                    _EXIT_PATIENCE_S,
                )
        finally:
            self.kill()


@contextlib.contextmanager
def opened(count: int, started: int, share_the_cores: bool) -> Iterator[list[TrialProcess]]:
    """Yield processes, of which so many are `started` now and the others when they are needed."""
    processes = [TrialProcess(share_the_cores) for _ in range(count)]
    with contextlib.ExitStack() as cleanup:
        for ending in (TrialProcess.close, TrialProcess.ask_to_exit):  # all exit side by side
            for process in processes:
                cleanup.callback(ending, process)
        for process in processes[:started]:
            process.start()
        yield processes


def wait(processes: Sequence[TrialProcess], meanwhile: Callable[[], None]) -> None:
    """Return once one of them has answered. `meanwhile` can raise to end the wait."""
    connections = [process.start().connection for process in processes]
    while processes and not any(process.has_answered for process in processes):
        multiprocessing.connection.wait(connections, _POLL_S)
        meanwhile()
