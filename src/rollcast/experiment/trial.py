"""Train one trial, and write its history and checkpoints to its folder."""

import contextlib
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from rollcast import metrics
from rollcast.errors import InputError, notices
from rollcast.experiment import sweep_metric, users_code
from rollcast.experiment.messages import TrialRequest, TrialResult
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.metrics import ESTIMATED_RETURN
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.user_code import with_main_code
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.history import Row, flatten
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import StopRequest, score_in
from rollcast.storage.trial_writer import TrialWriter

if TYPE_CHECKING:
    from rollcast.engine.state import Progress

State = Literal["training", "paused", "finished"]
_UPDATES_BETWEEN_ESTIMATES = 5000  # by default, so that they take a small share of a trial's time

# What Tune adds to a result about the process, which is no part of a run's history.
_NOT_METRICS = {
    "config",
    "date",
    "done",
    "hostname",
    "node_ip",
    "pid",
    "trial_id",
    "iterations_since_restore",
    "time_since_restore",
}


class TrialAlgorithm(Protocol):
    """What a trial needs of an algorithm. The engine's `Driver` describes the methods."""

    @property
    def progress(self) -> "Progress": ...
    @property
    def iteration(self) -> int: ...
    @property
    def scored_on(self) -> str: ...
    def train(self) -> dict[str, Any]: ...
    def evaluate(self) -> dict[str, Any]: ...
    def record_video(self, file: Path) -> None: ...
    def reconfigure(self, settings: Any) -> None: ...
    def to_checkpoint(self) -> Checkpoint: ...
    def resume_from(self, checkpoint: Checkpoint) -> None: ...
    def init_from(self, path: str) -> None: ...
    def inherit(self, donor: Checkpoint) -> None: ...
    def stop(self) -> None: ...


class Trial:
    """Trains from the folder's latest checkpoint, or from the start if it has none."""

    def __init__(
        self, request: TrialRequest, paused: TrialAlgorithm | None = None, in_actor: bool = False
    ) -> None:
        """`paused` is this trial's algorithm from `detach`, to reuse in place of a new one.

        `in_actor` says that this process is a Ray actor, and so shares its node.
        """
        self._request = request
        self._pause_at: float = request.pause_at or math.inf
        self._folder = folder = request.folder
        self._stop_request = StopRequest(request.run)
        experiment = Relocation(request.run.path).settings(request.experiment)  # a searched `env`
        self._spec = TrialSpec.resolve(experiment, [request.working_folder])
        if not paused:  # a file may be edited while a sweep is still starting trials
            users_code.tell_of_changes(request.run, experiment, since_first_launch=False)
        settings = self._spec.settings
        self._evaluates, self._clock = settings.evaluates, settings.clock
        self._estimates_by_default = False
        if settings.estimates_return and not settings.evaluation_interval:  # only if it ranks
            self._evaluates = self._estimates_by_default = request.metric == ESTIMATED_RETURN
        is_known = request.metric in sweep_metric.rankable(self._spec)
        self._is_users_metric, self._has_warned = bool(request.mode) and not is_known, False
        with contextlib.ExitStack() as files, contextlib.ExitStack() as workers:
            files.enter_context(self._lock())
            if folder.has_only_damaged_checkpoints():  # starting over would replace its history
                raise InputError(
                    f"Every checkpoint of {folder} is damaged. To train it again from the start, "
                    "move its `checkpoints` folder away."
                )
            progress = folder.progress()
            position = progress[self._clock] if progress else 0
            self._settings = settings = self._spec.settings_at(position)
            self.algorithm = paused or self._build(settings, in_actor)
            workers.callback(self.algorithm.stop)
            if paused:
                paused.reconfigure(with_main_code(settings))
            elif latest := folder.latest_checkpoint():
                self.algorithm.resume_from(Checkpoint.read(latest))
            elif self._spec.initial_weights:
                self.algorithm.init_from(self._spec.initial_weights)
            iteration = self.algorithm.iteration
            if iteration == request.inherit_at:
                self.algorithm.inherit(Checkpoint.read(folder.inheritance))
            self.writer = self._open_writer(iteration)
            self._files = files.pop_all()
            workers.pop_all()
        self._latest = folder.history.latest()
        self._best = max(folder.scores().values(), default=-math.inf)
        self._ranked_on = progress and (progress.get("score_metric"), progress["scored_on"])
        if progress and progress["scored_on"] != self.algorithm.scored_on:
            self._start_new_ranking()
        self._saved_iteration, self._saved_at = iteration, time.monotonic()
        self._is_finished = self._has_reached_stop()

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return self._folder.lock()

    def _build(self, settings: AlgorithmSettings, in_actor: bool) -> TrialAlgorithm:
        return self._spec.build_algorithm(settings, in_actor)

    def _open_writer(self, iteration: int) -> TrialWriter:
        return TrialWriter(self._folder, iteration, self._spec.experiment.checkpoint)

    def _start_new_ranking(self) -> None:
        self._best = -math.inf
        best = next(iter(self._folder.scores()), None)
        if best and self._spec.experiment.checkpoint.keep_best:
            notices.warning(
                "The task or its scoring has changed, so the best checkpoint is chosen among those "
                "from here on. The best so far is kept, in %s.",
                best,
            )

    def run_for(self, seconds: float) -> TrialResult:
        """Train for at least that long, but return at once at a milestone or at the end."""
        deadline = time.monotonic() + seconds
        passed: list[int] = []
        while (state := self._polled_state()) == "training" and not passed:
            if time.monotonic() >= deadline:
                break
            passed = self.iterate()
            if self._request.reports_each_iteration:
                deadline = 0.0
        return self.report(state, passed)

    def report(self, state: State, passed: list[int]) -> TrialResult:
        """Return the result for the scheduler. A trial that does not train on is saved first."""
        if state != "training":
            self._save()
        if state == "finished" and self._lacks_metric:
            raise InputError(sweep_metric.not_reported(self._request.metric, self._latest))
        score, progress = self._latest.get(self._request.metric), vars(self.algorithm.progress)
        return TrialResult(state, dict(progress), dict(self._latest), score, passed)

    def iterate(self) -> list[int]:
        """Run one iteration, and return the milestones that it passed."""
        self.prepare()
        result = self.algorithm.train()
        if self.is_due_to_evaluate() and "evaluation" not in result:
            result["evaluation"] = self.algorithm.evaluate()
        row = flatten({key: value for key, value in result.items() if key not in _NOT_METRICS})
        return self.record(row, "evaluation" in result)

    def prepare(self) -> None:
        """Before an iteration, apply `changes` and evaluate the weights of `init_from`."""
        self._started_from = position = self._position
        if (
            self._spec.phases[1:]
            and (due := self._spec.settings_at(position)) is not self._settings
        ):
            self._settings = due
            self._reconfigure(with_main_code(due))
        self._initial: Row = {}
        if not self.algorithm.iteration and self._spec.initial_weights and self._evaluates:
            self._initial = flatten({"initial_evaluation": self.algorithm.evaluate()})

    def _reconfigure(self, settings: AlgorithmSettings) -> None:
        self.algorithm.reconfigure(settings)

    def is_due_to_evaluate(self) -> bool:
        """Note whether the iteration just trained ends the trial or passes a milestone, and return
        whether it is evaluated even if `evaluation_interval` does not ask for that."""
        before, after, milestones = self._started_from, self._position, self._request.milestones
        self._passed = [steps for steps in milestones if before < steps <= after]
        self._is_finished = self._has_reached_stop()
        is_round = before // _UPDATES_BETWEEN_ESTIMATES < after // _UPDATES_BETWEEN_ESTIMATES
        is_due = self._is_finished or self._passed or (self._estimates_by_default and is_round)
        return self._evaluates and bool(is_due)

    def record(self, row: Row, is_evaluated: bool) -> list[int]:
        """After `is_due_to_evaluate`, record the iteration, save if due, and return milestones."""
        if self._request.records_videos and is_evaluated:
            self._folder.add_video(self.algorithm.iteration, self.algorithm.record_video)
        self._is_finished = self._has_reached_stop() if is_evaluated else self._is_finished
        row |= self._initial
        self.writer.add_row(row)
        self._latest |= row
        self._check_metric(row)
        score = self._record_score(row)
        if self._is_finished or self._passed or self._checkpoint_is_due(score):
            self._save()
        return self._passed

    def pause(self) -> None:
        """Have the next `run_for` save and return, without training."""
        self._pause_at = 0

    def detach(self) -> TrialAlgorithm:
        """Release the trial's folder, and hand over the algorithm with its workers running."""
        self._files.close()
        return self.algorithm

    def close(self) -> None:
        with self._files:
            self.algorithm.stop()

    @property
    def _position(self) -> int:
        position: int = getattr(self.algorithm.progress, self._clock)
        return position

    @property
    def _lacks_metric(self) -> bool:
        """Whether the sweep's metric is one for the user's code to log, which has not yet."""
        return self._is_users_metric and self._request.metric not in self._latest

    def _check_metric(self, row: Row) -> None:
        """Tell of a misspelt metric early. A callback may log rarely, so that is only a notice."""
        if (metric := self._request.metric) in row:
            return
        group = metric.rpartition("/")[0]
        is_due = row.get(f"{group}/num_updates") != 0 and not self._settings.callbacks
        if metric.startswith("learners/") and is_due:
            raise InputError(sweep_metric.not_reported(metric, row))
        episodes = (
            metrics.EVALUATION_RETURN if group.startswith("evaluation") else metrics.TRAINING_RETURN
        )
        if self._lacks_metric and not self._has_warned and row.get(episodes) is not None:
            self._has_warned = True
            message = sweep_metric.not_reported(metric, row)
            notices.warning("%s A trial that ends without it fails.", message)

    def _has_reached_stop(self) -> bool:
        return bool(self._spec.experiment.stop.reached(vars(self.algorithm.progress)))

    def state(self) -> State:
        """Whether it trains on, unless the whole run is asked to stop."""
        if self._is_finished:
            return "finished"
        return "paused" if self._position >= self._pause_at else "training"

    def _polled_state(self) -> State:
        state = self.state()
        return "paused" if state == "training" and self._stop_request.poll() else state

    def _save(self) -> None:
        if self.algorithm.iteration == self._saved_iteration:
            return
        progress = self._add_checkpoint()
        if (ranked_on := (progress.get("score_metric"), progress["scored_on"])) != self._ranked_on:
            self._best, self._ranked_on = -math.inf, ranked_on
        if (score := score_in(progress)) is not None:
            self._best = max(self._best, score)
        self._saved_iteration, self._saved_at = self.algorithm.iteration, time.monotonic()

    def _add_checkpoint(self) -> dict[str, Any]:
        """Return its counters."""
        self.writer.add_checkpoint(checkpoint := self.algorithm.to_checkpoint())
        return checkpoint.progress

    def _record_score(self, row: Row) -> float | None:
        """Return the score of the current weights, which their checkpoint will be ranked by."""
        progress, request = self.algorithm.progress, self._request
        usual = metrics.EVALUATION_RETURN if self._evaluates else metrics.TRAINING_RETURN
        if request.mode is None or (request.metric, request.mode) == (usual, "max"):
            progress.score_metric = progress.score = None
            return progress.episode_return
        value, sign = row.get(request.metric), 1 if request.mode == "max" else -1
        progress.score_metric = request.metric
        progress.score = None if value is None else sign * value
        return progress.score

    def _checkpoint_is_due(self, score: float | None) -> bool:
        settings = self._spec.experiment.checkpoint
        # A metric of training may improve in every iteration, which would be too often to save.
        is_evaluated = self._request.metric.startswith("evaluation/")
        is_best = is_evaluated and score is not None and score > self._best
        return (
            self.algorithm.iteration % settings.interval == 0
            or time.monotonic() - self._saved_at >= settings.interval_s
            or (is_best and settings.keep_best > 0)
        )
