"""One trial's training, with its history and checkpoints written to its folder."""

import contextlib
import math
import time
from typing import Any

from rollcast.experiment import registry
from rollcast.experiment.plan import Plan
from rollcast.experiment.tensorboard import EventFile
from rollcast.storage import locks
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.history import Row, flatten
from rollcast.storage.runs import TrialFolder

# What Tune adds to a result about the process, which is no part of a run's history.
_NOT_METRICS = {
    "config",
    "date",
    "done",
    "hostname",
    "iterations_since_restore",
    "node_ip",
    "pid",
    "time_since_restore",
    "trial_id",
}


class Training:
    """Goes on from the folder's latest checkpoint, if it has one."""

    def __init__(self, plan: Plan, folder: TrialFolder) -> None:
        self._experiment, self._folder = plan.experiment, folder
        self._evaluates = plan.settings.evaluation_interval is not None
        with contextlib.ExitStack() as opened:
            # After a `kill -9` of the driver, its trial can live on for a moment.
            opened.enter_context(locks.acquire(folder.path, patience_s=30))
            folder.update("RUNNING")
            algorithm_class = registry.algorithm_class(
                plan.experiment.run, plan.settings.python_path
            )
            self.algorithm = algorithm_class(plan.settings.as_dict())
            opened.callback(self.algorithm.stop)
            if latest := folder.latest_checkpoint():
                self.algorithm.restore_from_path(latest)
            elif plan.initial_weights:
                self.algorithm.init_from(plan.initial_weights)
            folder.rewind(self.algorithm.iteration)
            self._events = EventFile(folder.path, folder.history)
            opened.callback(self._events.close)
            self._opened = opened.pop_all()
        self._best = max(folder.scores().values(), default=-math.inf)
        self._saved = (self.algorithm.iteration, time.monotonic())

    @property
    def progress(self) -> dict[str, Any]:
        return dict(vars(self.algorithm.progress))

    @property
    def is_finished(self) -> bool:
        return bool(self._experiment.stop.reached(self.progress))

    def iterate(self) -> Row:
        result = self.algorithm.train()  # type: ignore[no-untyped-call]
        finished = self.is_finished
        if finished and self._evaluates and "evaluation" not in result:
            result["evaluation"] = self.algorithm.evaluate()  # or the last weights had no score
        row = flatten({key: value for key, value in result.items() if key not in _NOT_METRICS})
        self._folder.history.append(row)
        self._events.add(row)
        if finished or self._checkpoint_is_due():
            self.save()
        return row

    def save(self) -> None:
        if self.algorithm.iteration != self._saved[0]:
            checkpoint = Checkpoint(**self.algorithm.get_state())
            self._folder.add_checkpoint(checkpoint, self._experiment.checkpoint.keep_best)
            self._best = max(self._folder.scores().values(), default=-math.inf)
            self._saved = (self.algorithm.iteration, time.monotonic())

    def close(self) -> None:
        self._opened.close()

    def _checkpoint_is_due(self) -> bool:
        policy, score = self._experiment.checkpoint, self.algorithm.progress.episode_return
        is_record = self._evaluates and score is not None and score > self._best
        return (
            self.algorithm.iteration % policy.interval == 0
            or time.monotonic() - self._saved[1] >= policy.interval_s
            or (is_record and policy.keep_best > 0)
        )
