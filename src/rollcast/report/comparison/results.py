"""Read from a run how one method did on one env: each seed's last score, or why it has none."""

import collections
import dataclasses
import functools
import itertools
import re
from typing import Any

from rollcast import metrics
from rollcast.formatting import parameter
from rollcast.report.contents import Curve, RunContents
from rollcast.settings import data, search
from rollcast.settings.study import Cell
from rollcast.storage.records import TrialRecord

FINISHED = "finished"
_FEWEST_POINTS = 3
_CUT_SHORT = ("running", "unfinished", "stopped early", "out of time")


@dataclasses.dataclass(frozen=True)
class Seed:
    """A trial that is to score its method. One that is `missing` has not been created."""

    run: str
    seed: int | None
    status: str = "missing"
    trial: str | None = None
    score: float | None = None
    metric: str | None = None
    steps: int = 0
    """Env steps or updates, whichever the algorithm counts."""
    time_s: float = 0.0
    error: str | None = None
    curve: Curve | None = None
    evaluation_curve: Curve | None = None
    is_rllibs: bool = False
    """Whether RLlib has trained it, and so has averaged its returns."""
    is_stale: bool = False
    """Whether it trained on after it was last scored."""
    estimate: dict[str, Any] = dataclasses.field(default_factory=dict)
    """If its score is an estimate of the return, all that came with it."""

    @property
    def is_provisional(self) -> bool:
        return self.status in _CUT_SHORT and self.score is not None


@dataclasses.dataclass(frozen=True)
class Result:
    """One setting of one method on one env, in one run."""

    contents: RunContents
    """The run's part for that method and env."""
    cell: Cell
    trials: list[TrialRecord]
    wanted: list[int | None]
    """The seeds that it is to have. None stands for one that is not drawn yet."""
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values of the search spaces."""
    tuning: list[TrialRecord] = dataclasses.field(default_factory=list)
    """The trials of the search that chose it."""
    in_study: bool = False

    @classmethod
    def best_of(cls, run: RunContents, cell: Cell) -> "Result":
        """Take a study's scoring seeds, or else the trials of the winning setting."""
        part, in_study = run.of_cell(cell), run.spec.is_study
        spec, ranking = part.spec, part.ranking
        if not in_study and not spec.is_searched:
            return cls(part, cell, part.searched, [*spec.seeds])
        best = ranking.scored if in_study else ranking.final[:1]
        trials = [trial for ranked in best for trial in ranked.trials]
        wanted: list[int | None] = [*run.spec.scoring_seeds(cell)]
        if not in_study and not ranking.is_confirmed:
            wanted = [*(spec.experiment.seeds or ())] or ([] if trials else [None])
        elif not in_study:
            wanted = [None] * (best[0].seeds_wanted - len(trials))
        tuning = [trial for trial in part.trials if trial.phase in ("search", "confirm")]
        params = searched_values(trials[0]) if trials else {}
        return cls(part, cell, trials, wanted, params, tuning, in_study)

    @property
    def tried(self) -> int:
        """The number of settings that it was chosen from."""
        return len({trial.proposal for trial in self.tuning}) or 1

    @property
    def is_flattered(self) -> bool:
        """Whether it was chosen on the very seeds that score it."""
        return self.tried > 1 and any(trial.phase == "search" for trial in self.trials)

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        """Its experiment, with the searched values and with the defaults that old runs lack."""
        spec = self.contents.spec
        values = search.fill(spec.values, spec.spaces, self.params)
        if values.get("data"):
            values = values | {"data": data.DataSettings.defaults() | values["data"]}
        return values | {"config": spec.description.settings_class.defaults() | values["config"]}

    @functools.cached_property
    def metric_without_return(self) -> str | None:
        return self.contents.metric_without_return

    @property
    def is_error(self) -> bool:
        """Whether a lower score is better."""
        return self.contents.spec.is_error(self.metric_without_return)

    @property
    def dataset(self) -> list[str]:
        return list((self.values.get("data") or {}).get("paths") or ())

    @functools.cached_property
    def what_is_earned(self) -> dict[str, Any]:
        return data.what_is_earned(self.values["data"])

    @property
    def env_id(self) -> str:
        """Its env, or else its dataset, without the folders that differ between machines."""
        given = [self.values["env"]] if self.values.get("env") else self.dataset or ["no env"]
        return ", ".join(without_folders(parameter(each)) for each in given)

    @property
    def env_code(self) -> str | None:
        """The checksum of the env's file, if it has one and the run has recorded that."""
        return self.contents.code.get(str(self.values.get("env")).rpartition(":")[0])

    @functools.cached_property
    def seeds(self) -> list[Seed]:
        taken, run = {trial.seed for trial in self.trials}, str(self.contents.run)
        missing = [Seed(run, seed) for seed in self.wanted if seed not in taken]
        return [*map(self._seed_of, sorted(self.trials, key=lambda trial: trial.id)), *missing]

    def _seed_of(self, trial: TrialRecord) -> Seed:
        """The score is from the history's end, and never from a checkpoint, which may be lucky."""
        run = self.contents
        latest, last, status = run.latest[trial.id], run.last_rows[trial.id], run.outcome(trial)
        evaluates = self.values["config"].get("evaluation_interval")
        is_evaluated = evaluates or metrics.EVALUATION_RETURN in last
        usual = metrics.EVALUATION_RETURN if is_evaluated else metrics.TRAINING_RETURN
        metric = self.metric_without_return or usual
        metric = metrics.ESTIMATED_RETURN if metric == metrics.ESTIMATE else metric
        if status == "unfinished" and last and not run.spec.stop.limits() and not run.is_live:
            status = FINISHED  # with `stop: {}`, an interruption is the end
        score = None if status == "failed" else latest.get(metric)
        return Seed(
            run=str(run.run),
            seed=trial.seed,
            status="no score" if status == FINISHED and score is None else status,
            trial=trial.id,
            score=None if score is None else float(score),
            metric=metric,
            steps=run.steps[trial.id],
            time_s=latest.get(metrics.TIME, 0.0),
            error=trial.error,
            curve=run.curves.get(trial.id),
            evaluation_curve=run.evaluation_curves.get(trial.id),
            is_rllibs=metrics.UPDATES not in last,  # which RLlib does not count
            is_stale=metric not in last,
            estimate=metrics.estimate_in(latest) if metric == metrics.ESTIMATED_RETURN else {},
        )


def searched_values(trial: TrialRecord) -> dict[str, Any]:
    return {name: value for name, value in trial.latest_params.items() if name != "env"}


def without_folders(text: str) -> str:
    return re.sub(r"^(/|\w+://).*/(?=.)", "", text)


def have_evaluation_curves(seeds: list[Seed]) -> bool:
    """Whether all of them were scored by evaluation, and often enough to draw that."""
    curves = (s.evaluation_curve if s.metric == metrics.EVALUATION_RETURN else None for s in seeds)
    return all(curve and len(curve.values) >= _FEWEST_POINTS for curve in curves)


def seeds_of(results: list[Result]) -> list[tuple[Seed, bool]]:
    """Return the seeds of one method on one env, each with whether its score counts.

    Trials that were cut short count only while none has finished. Two trials with one seed are
    not independent, so the one that got further stands for both.
    """
    seeds = list(itertools.chain.from_iterable(result.seeds for result in results))
    by_number = collections.defaultdict(list)
    for index, each in enumerate(seeds):
        if each.seed is not None and each.score is not None:
            by_number[each.seed].append(index)
    for indices in by_number.values():
        indices.sort(key=lambda index: (seeds[index].status != FINISHED, -seeds[index].steps))
        for index in indices[1:]:
            seeds[index] = dataclasses.replace(seeds[index], status="repeated")
    if any(each.status == FINISHED for each in seeds):
        return [(each, each.status == FINISHED) for each in seeds]
    return [(each, each.is_provisional) for each in seeds]
