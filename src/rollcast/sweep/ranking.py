"""Rank hyperparameter settings by their interquartile mean over seeds (Agarwal et al. 2021)."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from rollcast.experiment.spec import ExperimentSpec
from rollcast.metrics import ESTIMATE, ESTIMATE_ENDS
from rollcast.settings import study
from rollcast.settings.study import Cell
from rollcast.settings.sweep import Sweep
from rollcast.storage.records import TrialRecord
from rollcast.sweep import estimates


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% interval of the interquartile mean, or None for one score."""
    if len(scores) < 2:
        return None
    ends = estimates.iqm([scores], estimates.RESAMPLES_OF_ONE_ENV).interval
    return (ends[0], ends[1]) if ends else None


@dataclasses.dataclass(frozen=True)
class RankedSetting:
    trials: list[TrialRecord]
    """One setting's trials, best first."""
    seeds_wanted: int = 1

    @property
    def scores(self) -> list[float]:
        return [trial.score or 0.0 for trial in self._scored]

    @property
    def _scored(self) -> list[TrialRecord]:
        return [t for t in self.trials if t.score is not None and t.status != "ERROR"]

    @property
    def score(self) -> float | None:
        scores = self.scores
        if len(scores) < 2:  # the usual case in a search
            return next(iter(scores), None)
        return float(estimates.interquartile_mean(scores))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The score's 95% interval. Seeds share the error of an estimate from the same logs, so
        that does not show in their spread. It is added to it, as an independent error."""
        score, ends = self.score, bootstrap_interval(self.scores)
        if score is None or not (
            own := [trial.estimate for trial in self._scored if trial.estimate]
        ):
            return ends
        below, above = (
            math.hypot(end - score, statistics.fmean(e[key] - e[ESTIMATE] for e in own))
            for end, key in zip(ends or (score, score), ESTIMATE_ENDS, strict=True)
        )
        return score - below, score + above

    @property
    def is_complete(self) -> bool:
        """Whether every seed ran to its end and has a score."""
        all_finished = all(t.ended_by == "stop" and t.score is not None for t in self.trials)
        return all_finished and len(self.trials) >= self.seeds_wanted

    def as_dict(self) -> dict[str, Any]:
        best = self.trials[0]
        return {
            "params": best.latest_params,
            "score": self.score,
            "interval": self.interval,
            "scores": self.scores,
            "complete": self.is_complete,
            "trials": [trial.id for trial in self.trials],
        }


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The ranking of one method on one env. See `rankings` for a run that has several."""

    search: list[RankedSetting]
    confirmed: list[RankedSetting]
    scored: list[RankedSetting]
    """In a study, the chosen setting on the study's seeds."""

    @classmethod
    def of(cls, trials: Iterable[TrialRecord], spec: ExperimentSpec) -> "Ranking":
        return next(iter(rankings(trials, spec).values()))

    @property
    def is_confirmed(self) -> bool:
        return any(ranked.is_complete for ranked in self.confirmed)

    @property
    def tuned(self) -> list[RankedSetting]:
        return self.confirmed if self.is_confirmed else self.search

    @property
    def chosen(self) -> RankedSetting | None:
        """The setting that the tuning found best. The study's seeds have no say in it."""
        return next((ranked for ranked in self.tuned if ranked.scores), None)

    @property
    def final(self) -> list[RankedSetting]:
        return self.scored or self.tuned

    @property
    def winner(self) -> RankedSetting | None:
        return next((ranked for ranked in self.scored if ranked.scores), self.chosen)

    def trial_ids(self) -> list[str]:
        rest = self.search if self.is_confirmed else self.confirmed
        return [t.id for ranked in (*self.scored, *self.tuned, *rest) for t in ranked.trials]


def rankings(trials: Iterable[TrialRecord], spec: ExperimentSpec) -> dict[Cell, Ranking]:
    """Rank each method on each env by itself, since returns of different envs do not compare."""
    groups, found = collections.defaultdict(list), {}
    for trial in trials:
        groups[study.cell_in(spec.values, trial.cell), trial.phase].append(trial)
    for cell, own in spec.cells.items():
        sweep = own.sweep
        searched = _ranked(groups[cell, "search"], sweep, len(own.seeds))
        wanted = {ranked.trials[0].setting for ranked in finalists(searched, sweep)}
        retrained = [trial for trial in groups[cell, "confirm"] if trial.setting in wanted]
        confirmed = _ranked(retrained, sweep, sweep.confirm.seeds if sweep.confirm else 1)
        scored = _ranked(groups[cell, "score"], sweep, len(spec.scoring_seeds(cell)))
        found[cell] = Ranking(searched, confirmed, scored)
    return found


def trial_ids(found: dict[Cell, Ranking]) -> list[str]:
    """Return the trials of one cell after another, each cell's best first."""
    return [trial_id for ranking in found.values() for trial_id in ranking.trial_ids()]


def finalists(searched: list[RankedSetting], sweep: Sweep) -> list[RankedSetting]:
    return [s for s in searched if s.scores][: sweep.confirm.top] if sweep.confirm else []


def _ranked(trials: list[TrialRecord], sweep: Sweep, seeds: int) -> list[RankedSetting]:
    """Rank best first. A setting that stopped early or lacks seeds goes below complete ones."""
    sign = -1 if sweep.mode == "max" else 1

    def sort_key(is_complete: bool, score: float | None) -> tuple[bool, bool, float]:
        return score is None, not is_complete, sign * (score or 0.0)

    def trial_key(trial: TrialRecord) -> tuple[bool, bool, float]:
        return sort_key(trial.ended_by == "stop", None if trial.status == "ERROR" else trial.score)

    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.setting].append(trial)
    settings = [RankedSetting(sorted(group, key=trial_key), seeds) for group in groups.values()]
    return sorted(settings, key=lambda ranked: sort_key(ranked.is_complete, ranked.score))
