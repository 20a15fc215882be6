"""The program of a `TrialProcess`."""

import contextlib
import gc
import importlib
import logging
import os
import pickle
import queue
import signal
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from rollcast.child import connect_to_parent
from rollcast.experiment.failures import TrialFailure
from rollcast.sweep.launchers.trial_process import EXIT

if TYPE_CHECKING:
    from rollcast.sweep.messages import Orders, Report


class TrialWorker:
    def __init__(self) -> None:
        from rollcast.sweep.launchers.local_trial import LocalJob, NoticeBuffer

        self._job, self._has_job = LocalJob(), False
        self._notices = NoticeBuffer()

    def step(self, orders: "Orders", code: bytes, variables: Mapping[str, str]) -> "Report":
        if not self._has_job:
            from rollcast.experiment import callers_code

            folder = next(iter(orders.added.values())).working_folder
            os.environ.update(variables, TUNE_ORIG_WORKING_DIR=str(folder))  # as under Tune
            callers_code.unpack(code)
            self._has_job = True
        return self._notices.moved_into(self._job.step(orders))

    def close(self) -> None:
        self._has_job = False
        self._job.close()


def _receive(connection: Connection, calls: "queue.Queue[bytes]") -> None:
    """Pass the parent's calls on, and end with the parent, also in the middle of a call."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            calls.put(connection.recv_bytes())
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    connection, calls = connect_to_parent(), queue.Queue[bytes]()
    threading.Thread(target=_receive, args=(connection, calls), daemon=True).start()

    gc.disable()  # imports make many objects and no garbage
    for module in ("rollcast.engine.driver", "rollcast.sweep.launchers.local_trial"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)

    worker = TrialWorker()
    while True:
        call = calls.get()
        try:
            method, arguments = pickle.loads(call)
            if method == EXIT:
                return
            result: Any = getattr(worker, method)(*arguments)
        except Exception as error:
            result = TrialFailure.of(error)
        connection.send(result)


if __name__ == "__main__":
    main()
