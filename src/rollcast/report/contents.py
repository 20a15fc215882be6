"""Read what the report shows of a run, without running any of the user's code."""

import collections
import contextlib
import copy
import dataclasses
import shlex
from typing import Any

import numpy as np

from rollcast import metrics
from rollcast.engine.description import ESTIMATED, Metric
from rollcast.errors import InputError
from rollcast.experiment import users_code
from rollcast.experiment.spec import ExperimentSpec
from rollcast.preprocessing.spaces import Array
from rollcast.settings import redaction, yaml_io
from rollcast.settings.study import Cell, cell_in
from rollcast.storage import saved_code
from rollcast.storage.formats import CHECKPOINT
from rollcast.storage.history import Row
from rollcast.storage.records import TrialRecord
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import RunFolder
from rollcast.sweep.ranking import RankedSetting, Ranking, rankings

_MOST_AGENTS = 9  # and as many policies


@dataclasses.dataclass(frozen=True)
class Curve:
    steps: Array
    """Env steps or updates, whichever the algorithm counts."""
    time_s: Array
    values: Array

    @classmethod
    def of(cls, rows: list[dict[str, Any]], clock: str, key: str) -> "Curve | None":
        columns = (clock, metrics.TIME, key)
        points = [[row[c] for c in columns] for row in rows if row.get(key) is not None]
        return cls(*np.array(points, float).T) if points else None


CurvesByName = dict[str, dict[str, Curve]]  # by the metric's name, and then by trial id


class RunContents:
    def __init__(self, run: RunFolder) -> None:
        self._values = ExperimentSpec.of(run).values
        self._secrets: dict[Any, str] = {}
        self.run, self.is_live = run, run.is_locked()
        self.spec = ExperimentSpec(self._without_secrets(self._values))
        self.name = run.name
        code = run.launches()[-1].get("code", [])
        self.code: dict[str, str] = {entry["path"]: entry["sha256"] for entry in code}
        """The checksum of each of the user's files, as it last ran them."""
        self.trials: list[TrialRecord] = []
        self.curves: dict[str, Curve] = {}
        self.evaluation_curves: dict[str, Curve] = {}
        self.steps: dict[str, int] = {}
        self.info: dict[str, dict[str, float | None]] = {}
        """The latest values of the `info_metrics`, by trial id."""
        self.info_curves: CurvesByName = {}
        """Their curves in training."""
        self.agent_curves: CurvesByName = {}
        """With several agents, their returns and their policies', and the results of self-play."""
        self.estimate_curves: CurvesByName = {}
        """The estimated return, where there are several and they are not what `curves` has."""
        self.latest: dict[str, Row] = {}
        """The last value of every metric, by trial id."""
        self.last_rows: dict[str, Row] = {}
        self._by_cell = collections.defaultdict[Cell, list[TrialRecord]](list)
        for folder in run.trials():
            trial, rows = self._shareable(folder.record()), list(folder.history)
            spec = self.spec.spec_of(trial)
            clock = metrics.CLOCKS[spec.clock]
            self.trials.append(trial)
            self._by_cell[cell_in(self.spec.values, trial.cell)].append(trial)
            self.steps[trial.id] = rows[-1][clock] if rows else 0
            self.last_rows[trial.id] = rows[-1] if rows else {}
            latest = self.latest.setdefault(trial.id, {})
            for row in rows:
                latest |= row
            if curve := Curve.of(rows, clock, plotted(spec).key):
                self.curves[trial.id] = curve
            if curve := Curve.of(rows, clock, metrics.EVALUATION_RETURN):
                self.evaluation_curves[trial.id] = curve
            curve = None if plotted(spec) == ESTIMATED else Curve.of(rows, clock, ESTIMATED.key)
            if curve and len(curve.values) > 1:
                self.estimate_curves.setdefault(ESTIMATED.label, {})[trial.id] = curve
            self.info[trial.id] = metrics.info_in(latest)
            for name in self.info[trial.id]:
                if curve := Curve.of(rows, clock, metrics.TRAINING_INFO + name):
                    self.info_curves.setdefault(name, {})[trial.id] = curve
            for key, label in _agent_metrics(latest).items():
                if curve := Curve.of(rows, clock, key):
                    self.agent_curves.setdefault(label, {})[trial.id] = curve
            if trial.status != "TERMINATED" and trial.metric:
                trial.take_score(latest)
        self.rankings = rankings(self.trials, self.spec)

    def of_cell(self, cell: Cell) -> "RunContents":
        """Return the part of it that is one method on one env, whose trials can be ranked."""
        part = copy.copy(self)
        part.spec, part.rankings = self.spec.cells[cell], {cell: self.rankings[cell]}
        part.trials = self._by_cell[cell]
        return part

    def outcome(self, trial: TrialRecord) -> str:
        """Say in a word or two how the trial has ended, or that it has not."""
        ends = {"stop": "finished", "scheduler": "stopped early", "time_budget": "out of time"}
        others = {"ERROR": "failed", "RUNNING": "running" if self.is_live else "unfinished"}
        return ends[trial.ended_by] if trial.ended_by else others.get(trial.status, "unfinished")

    def _without_secrets(self, values: Any) -> Any:
        """Number the secrets, so that trials which differ in one can still be told apart."""
        labels = {
            keys: self._secrets.setdefault(secret, f"<secret {len(self._secrets) + 1}>")
            for keys, secret in redaction.secrets_in(values).items()
        }
        return redaction.replaced(values, labels)

    def _shareable(self, trial: TrialRecord) -> TrialRecord:
        error = trial.error and redaction.redacted_text(trial.error, trial.config)
        return TrialRecord(**self._without_secrets(vars(trial) | {"error": error}))

    def launches(self) -> list[dict[str, Any]]:
        """Return each launch with its command as one `line`, which shows no secret."""
        launches = self.run.launches()
        for launch in launches:
            earlier = launch.get("experiment")
            values = yaml_io.loads(earlier, str(self.run)) if earlier else self._values
            words = redaction.redacted_command(launch["command"])
            launch["line"] = shlex.join(redaction.redacted_text(word, values) for word in words)
        return launches

    def changed_files(self) -> list[str]:
        """Return a sentence for each of the user's files that differs from what the run ran."""
        texts = users_code.texts_of(Relocation(self.run.path).settings(self._values))
        return saved_code.changes(self.run, texts, self.run.launches())

    @property
    def ranking(self) -> Ranking:
        """The ranking of one cell. A run that has several must be split by `of_cell`."""
        (only,) = self.rankings.values()
        return only

    @property
    def metric_without_return(self) -> str | None:
        """What scores one cell's trials if they earn no return. That is `held_out_loss` if it ranks
        them, or if they ended with no estimate tried, as those of earlier releases did."""
        ended = (self.latest[trial.id] for trial in self.trials if trial.ended_by == "stop")
        if self.spec.default_metric == metrics.ESTIMATE and (
            any(trial.metric == metrics.HELD_OUT_LOSS for trial in self.trials)
            or any(ESTIMATED.key not in latest for latest in ended)
        ):
            return metrics.HELD_OUT_LOSS
        return self.spec.default_metric

    @property
    def searched(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.phase == "search"]

    def example(self) -> dict[str, Any] | None:
        """Return a held-out episode and the best model's predictions, if the run has no policy."""
        if self.spec.description.has_policy:
            return None
        return dict(self._best_trials_state().get("example", {})) or None

    def matches(self) -> list[dict[str, Any]]:
        """Return the best trial's table of matches, if the run has self-play."""
        if not self.spec.experiment.config.get(metrics.SELF_PLAY):
            return []
        return list(self._best_trials_state().get(metrics.SELF_PLAY, {}).get("matches", []))

    def _best_trials_state(self) -> dict[str, Any]:
        own = {trial.id for trial in self.trials}
        for trial in (each for each in self.run.ranked_trials() if each.name in own):
            with contextlib.suppress(InputError):  # a live trial may be replacing it
                if folder := trial.latest_checkpoint():
                    return dict(CHECKPOINT.read(folder)["state"])
        return {}

    def curves_of(self, ranked: RankedSetting) -> list[Curve]:
        return [self.curves[trial.id] for trial in ranked.trials if trial.id in self.curves]


def plotted(spec: ExperimentSpec) -> Metric:
    return spec.description.learning_curve(spec.experiment)


def _agent_metrics(latest: Row) -> dict[str, str]:
    """Return the keys to plot for several agents, each with its label."""
    labels = {
        metrics.ELO: "Elo rating",
        f"{metrics.SELF_PLAY}/win_rate": "win rate against the pool",
    }
    for group, kind in ((metrics.POLICY_RETURNS, "policy"), (metrics.AGENT_RETURNS, "agent")):
        prefix = f"env_runners/{group}/"
        own = [key for key in latest if key.startswith(prefix)][:_MOST_AGENTS]
        if len(own) > 1:  # a single one's return is the training return
            labels |= {key: f"return of {kind} {key.removeprefix(prefix)}" for key in own}
    return labels
