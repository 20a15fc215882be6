"""An experiment with its search spaces. A single run is one with no spaces and one trial.

A study has such an experiment for each of its cells, which is one method on one env.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcast import registry, seeding
from rollcast.engine.description import AlgorithmDescription
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings import overrides, search, study, yaml_io
from rollcast.settings.algorithm import Clock
from rollcast.settings.experiment import LABELS, Experiment, Stop, Wandb
from rollcast.settings.search import Space
from rollcast.settings.study import Cell
from rollcast.settings.sweep import Sweep
from rollcast.storage.formats import STUDY
from rollcast.storage.records import TrialRecord
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import RunFolder

Params = dict[str, Any]
_FEWEST_TO_PACK = 8
WHOLE_RUN = ("seeds", "sweep", *LABELS)
RESOLVED = "resolved"


@dataclasses.dataclass(frozen=True)
class ExperimentSpec:
    values: dict[str, Any]
    """In the layout of an experiment file. A study's are as they were written, and have each
    cell's, with every default, under `RESOLVED`. A run keeps those in `study.json`."""

    @classmethod
    def of(cls, run: RunFolder) -> "ExperimentSpec":
        """Read a run's saved experiment, without importing any of the user's code."""
        spec = cls(yaml_io.load(run.experiment_file.path, str(run.experiment_file)))
        if spec.is_study and STUDY.is_in(run):
            return cls(spec.values | {RESOLVED: STUDY.read(run)["cells"]})
        return spec

    @classmethod
    def relocated(cls, run: RunFolder) -> "ExperimentSpec":
        """Like `of`, but with the paths of code that has moved together with the run."""
        return cls(Relocation(run.path).settings(cls.of(run).values))

    def save_cells(self, run: RunFolder) -> None:
        if self.is_study:
            STUDY.write(run, {"cells": self.values[RESOLVED]})

    @property
    def written(self) -> dict[str, Any]:
        """What `experiment.yaml` holds."""
        return {key: value for key, value in self.values.items() if key != RESOLVED}

    @property
    def is_study(self) -> bool:
        return any(self.values.get(key) for key in study.KEYS)

    @property
    def summary(self) -> str:
        """Say what trains, as in "PPO on CartPole-v1". A study goes by its own names."""
        cells = study.cells_of(self.values) if self.is_study else list(self.cells)
        methods, envs = (
            ", ".join(filter(None, dict.fromkeys(n))) for n in zip(*cells, strict=True)
        )
        envs = envs or self.values.get("env", "")
        without = "" if self.is_study else " with no env"
        return (methods or self.experiment.run) + (f" on {envs}" if envs else without)

    def values_of(self, method: str | None, env_name: str | None) -> dict[str, Any]:
        """Return one cell's experiment. Its `seeds` are those by which it is scored."""
        if not self.is_study:
            return self.values if env_name is None else self.values | {"env": env_name}
        if (cell := Cell(method, env_name)) in self._resolved:
            return self._resolved[cell]
        return study.merged(*study.layers(self.written, cell))

    @functools.cached_property
    def _resolved(self) -> dict[Cell, dict[str, Any]]:
        entries = self.values.get(RESOLVED, ())
        return {Cell(each["method"], each["env_name"]): each["values"] for each in entries}

    @functools.cached_property
    def cells(self) -> dict[Cell, "ExperimentSpec"]:
        """Each method on each env, as the sweep that it is. A plain sweep is its own one cell."""
        if self.is_study:
            cells = study.cells_of(self.values)
            return {cell: ExperimentSpec(self.values_of(*cell)).for_tuning() for cell in cells}
        envs = next((space.extremes() for space in self.spaces if space.name == "env"), [])
        by_env = {Cell(None, env): ExperimentSpec(self.values_of(None, env)) for env in envs}
        return by_env or {Cell(): self}

    def spec_of(self, trial: TrialRecord) -> "ExperimentSpec":
        """Return the experiment of a trial's own method and env."""
        return self.cells.get(study.cell_in(self.values, trial.cell), self)

    @functools.cached_property
    def searches(self) -> dict[Cell, "ExperimentSpec"]:
        """The cells that have `search` trials. A study only scores those with nothing to tune."""
        return {k: own for k, own in self.cells.items() if own.is_searched or not self.is_study}

    @property
    def uses_tune_parts(self) -> bool:
        return any(own.sweep.uses_tune_parts for own in self.cells.values())

    def for_tuning(self) -> "ExperimentSpec":
        """Return a study's cell with a seed of its own in place of `seeds`, if it is searched."""
        if not self.is_searched:
            return self
        rng = seeding.generator(self.sweep_seed, seeding.Stream.SWEEP, 1)
        draws = map(seeding.draw_seed, itertools.repeat(rng))
        seed = next(seed for seed in draws if seed not in (self.experiment.seeds or ()))
        values = {key: value for key, value in self.values.items() if key != "seeds"}
        return ExperimentSpec(values | {"config": values["config"] | {"seed": seed}})

    @property
    def is_searched(self) -> bool:
        """Whether a setting is tuned. Several envs are no search."""
        if self.is_study:
            return any(cell.is_searched for cell in self.cells.values())
        return self.sweep.is_population or any(space.name != "env" for space in self.spaces)

    def scoring_seeds(self, cell: Cell) -> list[int]:
        """Return the seeds on which a study scores this cell. Other experiments have none."""
        return list(self.values_of(*cell)["seeds"]) if self.is_study else []

    def counts_in_comparison(self, trial: TrialRecord) -> bool:
        """Whether the trial is one of the seeds that score its method, and did not just tune it.

        Outside a study, a search's are those of `sweep.confirm`, for each of its finalists.
        """
        if self.is_study:
            return trial.phase == "score"
        return trial.phase == ("confirm" if self.is_searched else "search")

    @functools.cached_property
    def experiment(self) -> Experiment:
        env = self.values.get("env")
        return Experiment.parse({**self.written, "env": None if search.is_space(env) else env})

    @functools.cached_property
    def spaces(self) -> list[Space]:
        return list(search.find({key: self.values.get(key) for key in ("env", "data", "config")}))

    @functools.cached_property
    def mutations(self) -> list[Space]:
        if not self.sweep.is_population:
            return []
        given = self.sweep.mutations
        return self.spaces if given is None else list(search.find({"config": given}))

    @property
    def is_sweep(self) -> bool:
        return bool(self.is_study or self.spaces or self.experiment.seeds or self.experiment.sweep)

    @property
    def sweep(self) -> Sweep:
        return self.experiment.sweep or Sweep.parse(self.with_default_metric({}))

    def with_default_metric(self, sweep: dict[str, Any]) -> dict[str, Any]:
        """Give a `sweep` the metric of trials that earn no return, and an error its mode."""
        sweep = ({"metric": self.default_metric} if self.default_metric else {}) | sweep
        return ({"mode": "min"} if self.is_error(sweep.get("metric")) else {}) | sweep

    def is_error(self, metric: object) -> bool:
        """Whether it is one of the algorithm's metrics for which lower is better."""
        return any(metric == each.key for each in self.description.error_metrics)

    @functools.cached_property
    def description(self) -> AlgorithmDescription:
        experiment = self.experiment
        has_runners = self.values.get("env") and "num_env_runners" in experiment.config
        return registry.describe_run(experiment.run, bool(experiment.data and not has_runners))

    @property
    def default_metric(self) -> str | None:
        """What to rank by if trials earn no return: its estimate, or an error. Otherwise None."""
        return self.description.default_metric(has_env=self.values.get("env") is not None)

    @property
    def sweep_seed(self) -> int:
        return self.sweep.seed or 0

    @property
    def stop(self) -> Stop:
        return self.experiment.stop

    @property
    def wandb(self) -> Wandb | None:
        return self.experiment.wandb

    @property
    def logs_videos(self) -> bool:
        return bool(self.wandb and self.wandb.log_videos)

    @property
    def seeds(self) -> list[int]:
        return self.experiment.seeds or [self.experiment.config["seed"]]

    @property
    def grid(self) -> list[Space]:
        return [space for space in self.spaces if space.kind == "grid_search"]

    @property
    def grid_size(self) -> int:
        return math.prod(len(space.arguments) for space in self.grid)

    @property
    def num_proposals(self) -> int:
        return self.grid_size * self.sweep.num_samples

    @property
    def num_search_trials(self) -> int:
        if self.is_study:
            return sum(own.num_search_trials for own in self.searches.values())
        return self.num_proposals * len(self.seeds)

    @property
    def num_confirm_trials(self) -> int:
        return sum(
            min(confirm.top, own.num_proposals) * confirm.seeds
            for own in self.searches.values()
            if (confirm := own.sweep.confirm)
        )

    @property
    def num_score_trials(self) -> int:
        return sum(len(self.scoring_seeds(cell)) for cell in self.cells)

    @property
    def num_trials(self) -> int:
        return self.num_search_trials + self.num_confirm_trials + self.num_score_trials

    def may_pack(self, trials: int) -> bool:
        """Whether `sweep.pack` asks for packs of so many trials, where those are possible."""
        return trials >= _FEWEST_TO_PACK if self.sweep.pack == "auto" else self.sweep.pack > 1

    @property
    def clock(self) -> Clock:
        """The unit that schedulers and `changes` count in: env steps or updates."""
        return self.description.settings_class.clock

    @functools.cached_property
    def budget(self) -> int | None:
        """A trial's length in env steps or updates, if `stop` determines it."""
        stated: int | None = getattr(self.stop, self.clock)
        if stated or not self.stop.iterations:
            return stated
        settings = self.trial_spec(next(self.extremes())).settings
        return self.stop.iterations * settings.iteration_length

    @functools.cached_property
    def milestones(self) -> list[int]:
        return self.sweep.milestones(self.budget or 0) if self.sweep.has_milestones else []

    def extremes(self) -> Iterator[Params]:
        """Return params that together try every listed value and both ends of every range."""
        return search.extremes(self.spaces)

    def grid_points(self) -> Iterator[Params]:
        for values in itertools.product(*(space.extremes() for space in self.grid)):
            yield {space.name: value for space, value in zip(self.grid, values, strict=True)}

    def trial_values(
        self, params: Params, seed: int | None = None, changes: list[dict[str, Any]] | None = None
    ) -> dict[str, Any]:
        values = self._filled(params)
        values = {key: value for key, value in values.items() if key not in WHOLE_RUN}
        values["config"] = {**values["config"], "seed": self.seeds[0] if seed is None else seed}
        if changes:
            names = [s.name for s in self.mutations] + [n for c in changes for n in c["params"]]
            keys = dict.fromkeys(name.split(".")[1] for name in names)
            values["changes"] = []
            for change in changes:
                config = self._filled(params | change["params"])["config"]
                changed = {key: config[key] for key in keys if key in config}
                values["changes"].append({self.clock: change[self.clock], "config": changed})
        return values

    def _filled(self, params: Params) -> dict[str, Any]:
        """One of Tune's schedulers may also set a key that has no search space."""
        spaces = self.spaces + self.mutations
        values, names = search.fill(self.values, spaces, params), {space.name for space in spaces}
        others = {tuple(name.split(".")): v for name, v in params.items() if name not in names}
        return overrides.apply(values, others) if others else values

    def trial_spec(self, params: Params, folders: list[Path] | None = None) -> TrialSpec:
        return TrialSpec.resolve(self.trial_values(params), folders or [Path.cwd()])

    def trial_spec_of(self, trial: TrialRecord) -> TrialSpec:
        own = self.spec_of(trial) if self.is_study else self
        values = own.trial_values(trial.params, trial.seed, trial.changes)
        return TrialSpec.resolve(values, [Path.cwd()])

    def as_yaml(self) -> str:
        return yaml_io.dumps(self.written)
