"""The Tune trainable that hosts a `Trial`, and then the next one.

The run folder is the record. Tune only places and drives trials, and its own files are thrown away.
"""

import contextlib
import dataclasses
import logging.handlers
import os
import sys
import time
from typing import Any

from ray import tune

from rollcast.errors import InputError, WorkerLost, notices
from rollcast.experiment import failures
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.trial import Trial
from rollcast.storage.formats import RUN

# A round trip to Tune costs as much as a tenth of a small iteration, so one covers several.
REPORT_INTERVAL_S = 0.25
_IDLE_S = 0.05


def _unless_exiting(unraisable: Any) -> None:
    """Ray ends an actor with a SystemExit from a signal, which may land in any finaliser."""
    if not isinstance(unraisable.exc_value, SystemExit):
        sys.__unraisablehook__(unraisable)


class TrialTrainable(tune.Trainable):
    """`config["job"]` says what to train. After that it idles, until Tune reuses or ends it."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([dict(bundle) for bundle in config["job"].bundles])

    def setup(self, config: dict[str, Any]) -> None:
        self._job: TrialRequest = config["job"]
        self._training: Trial | None = None
        self._is_over = False
        self._notices = logging.handlers.BufferingHandler(capacity=1000)
        notices.handlers, notices.propagate = [self._notices], False
        sys.unraisablehook = _unless_exiting
        # Tune moves a trial into a scratch folder, which would break an env's relative paths.
        with contextlib.suppress(OSError):
            os.chdir(self._job.working_folder)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if self._is_over:
            time.sleep(_IDLE_S)
            return {"news": None}
        try:
            news = self._train()
        except Exception as error:
            with contextlib.suppress(Exception):
                self.cleanup()
            cause = failures.describe(error)
            kinds = (isinstance(error, InputError), isinstance(error, WorkerLost))
            raise failures.TrialFailure(cause, *kinds) from None
        messages = [record.getMessage() for record in self._notices.buffer]
        self._notices.flush()
        return {"news": dataclasses.replace(news, notices=messages)}

    def _train(self) -> TrialResult:
        # Built here, not in `setup`, where Ray would bury an error in an actor's death.
        if self._training is None:
            if not RUN.is_in(self._job.run):
                raise InputError(
                    f"The node of this trial cannot see {self._job.run}. On a cluster, --out "
                    "must be a folder that all nodes share, or a bucket that all can read."
                )
            self._training = Trial(self._job)
        news = self._training.run_for(REPORT_INTERVAL_S)
        if news.state != "training":
            self.cleanup()
            self._is_over = True
        return news

    def cleanup(self) -> None:
        training, self._training = self._training, None
        if training:
            training.close()
