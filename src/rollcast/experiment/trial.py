"""One trial's training, with its history and checkpoints written to its folder."""

import contextlib
import math
import time
from typing import Any, Literal

from rollcast.errors import InputError, suggestion
from rollcast.experiment.algorithm_lookup import algorithm_class
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.tensorboard import EventFile
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.history import flatten
from rollcast.storage.runs import StopRequest

# What Tune adds to a result about the process, which is no part of a run's history.
_NOT_METRICS = {
    *("config", "date", "done", "hostname", "node_ip", "pid", "trial_id"),
    *("iterations_since_restore", "time_since_restore"),
}


class Trial:
    """Goes on from the folder's latest checkpoint, if it has one."""

    def __init__(self, job: TrialRequest) -> None:
        self._job, self._folder = job, job.folder
        self._stop_request = StopRequest(job.run)
        self._plan = plan = TrialSpec.resolve(job.experiment, [job.working_folder])
        self._evaluates = plan.settings.evaluates
        folder = job.folder
        with contextlib.ExitStack() as opened:
            opened.enter_context(folder.lock())
            latest = folder.latest_checkpoint()
            checkpoint = Checkpoint.read(latest) if latest else None
            position = checkpoint.progress[plan.settings.clock] if checkpoint else 0
            self._settings = settings = plan.settings_at(position)
            algorithm = algorithm_class(plan.experiment.run, settings.python_path)
            self.algorithm = algorithm(settings.as_dict())
            opened.callback(self.algorithm.stop)
            if checkpoint:
                self.algorithm.set_state(vars(checkpoint))
            elif plan.initial_weights:
                self.algorithm.init_from(plan.initial_weights)
            iteration = self.algorithm.iteration
            if iteration == job.inherit_at:
                self.algorithm.inherit(Checkpoint.read(folder.inheritance))
            rewound = folder.history if folder.rewind(iteration) else None
            self._events = opened.enter_context(
                contextlib.closing(EventFile(folder, iteration, rewound))
            )
            self._opened = opened.pop_all()
        self._latest = folder.history.latest()
        self._best = max(folder.scores().values(), default=-math.inf)
        self._saved = (iteration, time.monotonic())

    def run_for(self, seconds: float) -> TrialResult:
        """Train for at least that long, but return at once at a milestone or at the end."""
        deadline = time.monotonic() + seconds
        passed: list[int] = []
        while (state := self._state()) == "training" and not passed and time.monotonic() < deadline:
            passed = self.iterate()
        if state != "training":
            self._save()
        return TrialResult(
            state, self._progress, self._latest, self._latest.get(self._job.metric), passed
        )

    def iterate(self) -> list[int]:
        """Run one iteration, and return the milestones that it passed."""
        before = self._position
        if (settings := self._plan.settings_at(before)) is not self._settings:
            self._settings = settings
            self.algorithm.reconfigure(settings)
        result = self.algorithm.train()  # type: ignore[no-untyped-call]
        after = self._position
        passed = [steps for steps in self._job.milestones if before < steps <= after]
        is_judged = bool(passed) or self._is_finished()
        if is_judged and self._evaluates and "evaluation" not in result:
            result["evaluation"] = self.algorithm.evaluate()
        if self._job.records_videos and "evaluation" in result:
            self._folder.add_video(self.algorithm.iteration, self.algorithm.record_video)

        row = flatten({key: value for key, value in result.items() if key not in _NOT_METRICS})
        self._folder.history.append(row)
        self._events.add(row)
        self._latest = self._latest | row
        metric = self._job.metric
        is_waiting = row.get(f"{metric.rpartition('/')[0]}/num_updates") == 0
        if metric.startswith("learners/") and metric not in row and not is_waiting:
            raise InputError(
                f"`sweep.metric`: trials report no `{metric}`.{suggestion(metric, row)}"
            )
        if is_judged or self._checkpoint_is_due():
            self._save()
        return passed

    def close(self) -> None:
        self._opened.close()

    @property
    def _progress(self) -> dict[str, Any]:
        return dict(vars(self.algorithm.progress))

    @property
    def _position(self) -> int:
        return int(self._progress[self._settings.clock])

    def _is_finished(self) -> bool:
        return bool(self._plan.experiment.stop.reached(self._progress))

    def _state(self) -> Literal["training", "paused", "finished"]:
        if self._is_finished():
            return "finished"
        is_due = self._position >= (self._job.pause_at or math.inf)
        return "paused" if is_due or self._stop_request.poll() else "training"

    def _save(self) -> None:
        folder = self._folder
        if self.algorithm.iteration == self._saved[0]:
            return
        checkpoint = Checkpoint(**self.algorithm.get_state())
        folder.add_checkpoint(checkpoint, self._plan.experiment.checkpoint.keep_best)
        self._best = max(folder.scores().values(), default=-math.inf)
        self._saved = (self.algorithm.iteration, time.monotonic())

    def _checkpoint_is_due(self) -> bool:
        policy, score = self._plan.experiment.checkpoint, self.algorithm.progress.episode_return
        is_record = self._evaluates and score is not None and score > self._best
        return (
            self.algorithm.iteration % policy.interval == 0
            or time.monotonic() - self._saved[1] >= policy.interval_s
            or (is_record and policy.keep_best > 0)
        )
