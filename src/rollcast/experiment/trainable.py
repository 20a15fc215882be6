"""The Tune trainable that hosts a `Training`.

The run folder is the record. Tune only schedules, and its own files are thrown away.
"""

import contextlib
import logging
import logging.handlers
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray import tune

from rollcast.errors import InputError, notices
from rollcast.experiment import failures
from rollcast.experiment import plan as planning
from rollcast.experiment.training import Training
from rollcast.storage.formats import RUN
from rollcast.storage.runs import RunFolder, TrialFolder

# A round trip to Tune costs as much as a tenth of a small iteration, so one covers several.
REPORT_INTERVAL_S = 0.25


class HostedTrial(tune.Trainable):
    """`config` holds three paths: `run`, `trial` and `working_folder`."""

    def setup(self, config: dict[str, Any]) -> None:
        self._run, self._folder = RunFolder(Path(config["run"])), TrialFolder(Path(config["trial"]))
        self._training: Training | None = None
        self._notices = logging.handlers.BufferingHandler(capacity=1000)
        notices.handlers, notices.propagate = [self._notices], False
        # Tune moves a trial into a scratch folder, which would break an env's relative paths.
        with contextlib.suppress(OSError):
            os.chdir(config["working_folder"])

    def step(self) -> dict[str, Any]:
        with self._describing_failure():
            if not RUN.is_in(self._run.path):
                raise InputError(
                    f"The node of this trial cannot see {self._run.path}. On a cluster, --out must "
                    "be a folder that all nodes share."
                )
            # Built here, not in `setup`, where Ray would bury an error in an actor's death.
            if self._training is None:
                self._training = Training(
                    planning.load(self._run.experiment_file, {}), self._folder
                )
            return self._train(self._training)

    def _train(self, training: Training) -> dict[str, Any]:
        report_at = time.monotonic() + REPORT_INTERVAL_S
        rows, done = [], False
        while not done and time.monotonic() < report_at:
            if training.is_finished or self._run.stop_request.exists():
                training.save()
                self._folder.update("TERMINATED" if training.is_finished else "PAUSED")
                done = True
            else:
                rows.append(training.iterate())
        messages = [record.getMessage() for record in self._notices.buffer]
        self._notices.flush()
        return {"done": done, "news": [training.progress, rows, messages]}

    @contextlib.contextmanager
    def _describing_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = failures.describe(error)
            raise failures.TrialFailure(cause, isinstance(error, InputError)) from None

    def cleanup(self) -> None:
        if self._training:
            self._training.close()
