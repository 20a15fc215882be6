"""ASHA and median stopping.

The rules are those of Tune's schedulers, which keep their history inside Tune's own trial objects.
Here it is a table of scores that a resume rebuilds from the run folder.
"""

import collections
import statistics
from collections.abc import Iterable, Mapping

import numpy as np

from rollcast import metrics
from rollcast.experiment.spec import ExperimentSpec
from rollcast.settings.study import Cell
from rollcast.storage.history import Row
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder

MIN_FOR_A_MEDIAN = 3


class EarlyStoppings:
    """Stops a run's trials early. Each is compared only with those of its own method and env."""

    def __init__(
        self, spec: ExperimentSpec, run: RunFolder, trials: Mapping[str, TrialRecord]
    ) -> None:
        self._spec, self._run, self._trials = spec, run, trials
        self._by_cell: dict[Cell, EarlyStopping] = {}

    def record(self, trial: TrialRecord, milestones: list[int], score: float | None) -> None:
        for milestone in milestones:
            if stopping := self._of(trial):
                stopping.record(trial.id, milestone, score)

    def should_stop(self, trial: TrialRecord, milestones: list[int]) -> bool:
        """Decide at each of the milestones, by the trial's present score. One whose return the logs
        cannot tell is below all whose return they can."""
        if not (milestones and (stopping := self._of(trial))):
            return False
        trial.scheduled_until = milestones[-1]
        if trial.why_no_estimate:
            return any(map(stopping.can_judge, milestones))
        decisions = [stopping.should_stop(trial.id, each, trial.score) for each in milestones]
        return any(decisions)

    def stops_at_its_checkpoint(self, trial: TrialRecord) -> bool:
        """A kill may have come after a trial saved at a milestone, and before the decision."""
        folder, decided = self._run.trial(trial.id), trial.scheduled_until
        if not self._of(trial) or decided is None or not (progress := folder.progress()):
            return False
        own = self._spec.spec_of(trial)
        undecided = [m for m in own.milestones if decided < m <= progress[own.clock]]
        if not undecided or own.stop.reached(progress):
            return False
        trial.take_score(folder.history.latest())
        return self.should_stop(trial, undecided)

    def forget(self, trial: TrialRecord) -> None:
        """Drop the scores from after the checkpoint of a trial that goes back to it."""
        self._by_cell.pop(trial.cell, None)

    def _of(self, trial: TrialRecord) -> "EarlyStopping | None":
        own = self._spec.spec_of(trial)
        if trial.phase != "search" or own.sweep.scheduler not in ("asha", "median"):
            return None
        if trial.cell not in self._by_cell:
            stopping = self._by_cell[trial.cell] = EarlyStopping(own)
            rivals = (t for t in self._trials.values() if t.phase == "search")
            for other in (t for t in rivals if t.cell == trial.cell):
                folder = self._run.trial(other.id)
                if progress := folder.progress():  # later rows will be written, and reported, again
                    saved = progress["iterations"]
                    rows = (row for row in folder.history if row[metrics.ITERATION] <= saved)
                    stopping.replay(other.id, rows, other.metric or "")
        return self._by_cell[trial.cell]


class EarlyStopping:
    """Decides at each milestone whether a trial of one search should stop."""

    def __init__(self, spec: ExperimentSpec) -> None:
        sweep, self._milestones = spec.sweep, spec.milestones
        self._factor, self._mode = sweep.reduction_factor, sweep.mode
        self._clock = metrics.CLOCKS[spec.clock]
        self._is_asha = sweep.scheduler == "asha"
        self._scores: dict[str, dict[int, float]] = collections.defaultdict(dict)
        # At each milestone, what a trial is compared with: each one's score, or its running mean.
        self._rungs: dict[int, dict[str, float]] = collections.defaultdict(dict)

    def record(self, trial_id: str, milestone: int, score: float | None) -> None:
        if score is not None:
            own = self._scores[trial_id]
            own[milestone] = score if self._mode == "max" else -score
            mean = statistics.fmean(value for at, value in own.items() if at <= milestone)
            self._rungs[milestone][trial_id] = own[milestone] if self._is_asha else mean

    def should_stop(self, trial_id: str, milestone: int, score: float | None) -> bool:
        """Record a score and decide. A trial with no score is neither stopped nor counted."""
        if score is None:
            return False
        self.record(trial_id, milestone, score)
        own = self._scores[trial_id]
        others = [value for other, value in self._rungs[milestone].items() if other != trial_id]
        if self._is_asha:
            return is_below_the_rung(own[milestone], others, self._factor)
        return is_below_the_median(list(own.values()), others)

    def can_judge(self, milestone: int) -> bool:
        """Whether enough trials have a score there for another to be stopped."""
        return len(self._rungs[milestone]) >= (1 if self._is_asha else MIN_FOR_A_MEDIAN)

    def replay(self, trial_id: str, rows: Iterable[Row], metric: str) -> None:
        """Record the scores that a trial reported before a resume."""
        ahead = list(self._milestones)
        for row in rows:
            while ahead and row[self._clock] >= ahead[0]:
                self.record(trial_id, ahead.pop(0), row.get(metric))


def is_below_the_rung(score: float, rung: list[float], reduction_factor: float) -> bool:
    """ASHA (Li et al. 2020, arXiv:1810.05934), in the form that stops trials, as Tune's does.

    A trial goes on if it is in the top 1/η of those that reached the rung before it.
    """
    return bool(rung and score < np.quantile(rung, 1 - 1 / reduction_factor))


def is_below_the_median(own: list[float], means: list[float]) -> bool:
    """Median stopping (Golovin et al. 2017, Google Vizier).

    A trial stops if its best score is below the median of the others' running means.
    """
    return len(means) >= MIN_FOR_A_MEDIAN and max(own) < statistics.median(means)
