"""An experiment with its search spaces. A single run is one with no spaces and one trial."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcast import registry
from rollcast.engine.description import AlgorithmDescription
from rollcast.experiment.trial_spec import TrialSpec
from rollcast.settings import overrides, search, yaml_io
from rollcast.settings.algorithm import Clock
from rollcast.settings.experiment import Experiment, Stop, Wandb
from rollcast.settings.search import Space
from rollcast.settings.sweep import Sweep
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder

Params = dict[str, Any]
_FEWEST_TO_PACK = 8
_WHOLE_RUN = ("seeds", "sweep", "wandb")


@dataclasses.dataclass(frozen=True)
class ExperimentSpec:
    values: dict[str, Any]
    """In the layout of an experiment file."""

    @classmethod
    def of(cls, run: RunFolder) -> "ExperimentSpec":
        """Read a run's saved experiment, without importing any of the user's code."""
        return cls(yaml_io.load(run.experiment_file.path, str(run.experiment_file)))

    @functools.cached_property
    def experiment(self) -> Experiment:
        env = self.values.get("env")
        return Experiment.parse({**self.values, "env": None if search.is_space(env) else env})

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
        return bool(self.spaces or self.experiment.seeds or self.experiment.sweep)

    @property
    def sweep(self) -> Sweep:
        by_error = {"metric": self.default_metric, "mode": "min"} if self.default_metric else {}
        return self.experiment.sweep or Sweep.parse(by_error)

    @functools.cached_property
    def description(self) -> AlgorithmDescription:
        experiment = self.experiment
        has_runners = self.values.get("env") and "num_env_runners" in experiment.config
        return registry.describe_run(experiment.run, bool(experiment.data and not has_runners))

    @property
    def default_metric(self) -> str | None:
        """The error metric to rank by if trials earn no return, and otherwise None."""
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
        return self.num_proposals * len(self.seeds)

    @property
    def num_confirm_trials(self) -> int:
        confirm = self.sweep.confirm
        return min(confirm.top, self.num_proposals) * confirm.seeds if confirm else 0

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
        values = {key: value for key, value in values.items() if key not in _WHOLE_RUN}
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
        values = self.trial_values(trial.params, trial.seed, trial.changes)
        return TrialSpec.resolve(values, [Path.cwd()])

    def as_yaml(self) -> str:
        return yaml_io.dumps(self.values)
