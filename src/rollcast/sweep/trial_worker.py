"""The program of a `TrialProcess`. Its standard input is the connection to the parent."""

import contextlib
import dataclasses
import faulthandler
import gc
import importlib
import logging.handlers
import os
import pickle
import queue
import signal
import threading
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from rollcast.errors import notices
from rollcast.experiment.failures import TrialFailure

if TYPE_CHECKING:
    from rollcast.experiment.messages import TrialRequest, TrialResult
    from rollcast.sweep.local_trial import LocalTrial


class TrialWorker:
    def __init__(self) -> None:
        self._trial: LocalTrial | None = None
        self._notices = logging.handlers.BufferingHandler(capacity=1000)
        notices.handlers, notices.propagate = [self._notices], False

    def step(self, request: "TrialRequest", code: bytes, pauses: bool) -> "TrialResult":
        if self._trial is None:
            from rollcast.envs import watchdog
            from rollcast.experiment import callers_code
            from rollcast.sweep.local_trial import LocalTrial

            watchdog.report_to_stderr()  # a trial that hangs sends no notices
            os.environ["TUNE_ORIG_WORKING_DIR"] = str(request.working_folder)  # as under Tune
            callers_code.unpack(code)
            self._trial = LocalTrial(request)
        result = self._trial.step(pauses)
        messages = [record.getMessage() for record in self._notices.buffer]
        self._notices.flush()
        return dataclasses.replace(result, notices=messages)

    def close(self) -> None:
        trial, self._trial = self._trial, None
        if trial:
            trial.close()


def _receive(connection: Connection, calls: "queue.Queue[bytes]") -> None:
    """Pass the parent's calls on, and end with the parent, also in the middle of a call."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.put(connection.recv_bytes())
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    connection, calls = Connection(os.dup(0)), queue.Queue[bytes]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_receive, args=(connection, calls), daemon=True).start()
    faulthandler.enable()
    # A cluster manager signals every process. The parent then has the trial save and stop.
    signal.signal(signal.SIGTERM, lambda *_: None)

    gc.disable()  # imports make many objects and no garbage
    for module in ("rollcast.algorithms.base.algorithm", "rollcast.sweep.local_trial"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)

    worker = TrialWorker()
    while True:
        call = calls.get()
        try:
            method, arguments = pickle.loads(call)
            result: Any = getattr(worker, method)(*arguments)
        except Exception as error:
            result = TrialFailure.of(error)
        connection.send(result)


if __name__ == "__main__":
    main()
