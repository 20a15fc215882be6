"""Describe what a run has saved."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from rollcast.errors import InputError

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped]

    from rollcast.policy.policy import Policy
    from rollcast.settings.overrides import Overrides
    from rollcast.storage.records import TrialRecord
    from rollcast.storage.runs import RunFolder

_TRIAL_COLUMNS = ("status", "ended_by", "phase", "seed", "score", "error")


@dataclasses.dataclass(frozen=True)
class Run:
    """A saved run or sweep. Each method reads it afresh, so it may still be training."""

    path: str
    """The run's folder or URL."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open a run. This needs neither Ray nor the code that the run names."""
        from rollcast.storage.runs import RunFolder

        return cls(str(RunFolder.open(os.fspath(path))))

    def __fspath__(self) -> str:
        return self.path

    def trials(self) -> "pd.DataFrame":
        """Return a row for each trial, best first: its status, params and last metrics.

        With several methods or envs, each one's trials are ranked among themselves, one block after
        another, and have the columns `method` and `env_name`.
        """
        import pandas as pd

        from rollcast.report.summary import inspect_run

        run, rows = self._folder(), []
        for summary in inspect_run(run)["trials"]:
            trial = run.trial(summary["id"])
            own = {name: summary[name] for name in _TRIAL_COLUMNS}
            record = trial.record()
            params, latest = record.latest_params, trial.history.latest()
            best = {"best_checkpoint": summary["best_checkpoint"]}
            rows.append(
                {"trial": trial.name, **_names_of(record), **own, **params, **latest, **best}
            )
        return pd.DataFrame(rows, columns=None if rows else ["trial", *_TRIAL_COLUMNS])

    def history(self) -> "pd.DataFrame":
        """Return a row for each trial and iteration: the params then, and the metrics."""
        import pandas as pd

        from rollcast.experiment.spec import ExperimentSpec
        from rollcast.metrics import CLOCKS

        run, rows = self._folder(), []
        spec = ExperimentSpec.of(run)
        for trial in run.trials():
            record, position = trial.record(), 0
            clock, names = spec.spec_of(record).clock, _names_of(record)
            for row in trial.history:
                params = record.params_at(clock, position)
                rows.append({"trial": record.id, **names, "seed": record.seed, **params, **row})
                position = row[CLOCKS[clock]]
        return pd.DataFrame(rows, columns=None if rows else ["trial", "seed"])

    def policy(self, trial: str | int | None = None, **options: Any) -> "Policy":
        """Load the best checkpoint of the best trial, or of `trial`. See `Policy.load`."""
        from rollcast.policy.policy import Policy

        if trial is None:
            return Policy.load(self.path, **options)
        folder = self._folder().trial(str(trial).zfill(5))
        if not folder.exists():
            raise InputError(f"{self.path} has no trial {trial}.")
        return Policy.load(str(folder), **options)

    def _folder(self) -> "RunFolder":
        from rollcast.storage.runs import RunFolder

        return RunFolder.open(self.path)


def _names_of(record: "TrialRecord") -> dict[str, str]:
    return {key: name for key, name in record.cell._asdict().items() if name is not None}


def inspect(path: str, overrides: "Overrides") -> dict[str, Any]:
    """Describe a run, a trial, a checkpoint, a policy or a dataset, as plain data."""
    from rollcast.report import summary

    return summary.inspect(path, overrides)


def list_runs(folder: str, patterns: dict[str, Sequence[str]], order: str) -> list[dict[str, Any]]:
    """Describe the runs in a folder that match the patterns. See `listing.select`."""
    from rollcast.report import listing

    return [vars(run) for run in listing.select(listing.runs_in(folder), patterns, order)]
