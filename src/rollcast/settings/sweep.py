"""The `sweep` section of an experiment file."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollcast.settings.base import Fraction, Number, Positive, PositiveInt, Seed, Settings

MAX_TRIALS = 100_000
_SCHEDULER_OPTIONS = {
    "grace_steps": ("asha", "median"),
    "reduction_factor": ("asha",),
    "interval_steps": ("median", "pbt"),
    "mutations": ("pbt",),
    "quantile": ("pbt",),
    "resample_probability": ("pbt",),
}


class Confirm(Settings):
    top: PositiveInt = 3
    """How many of the best combinations of hyperparameters to train again."""
    seeds: PositiveInt = 5
    """The number of fresh seeds on which to train each of those combinations."""


class Sweep(Settings):
    num_samples: PositiveInt = 1
    """The number of random samples, each run with the whole grid. For PBT, the population size."""
    searcher: Literal["random", "optuna"] = "random"
    """The search algorithm. `random` also runs grids, and `grid` is another name for it."""
    scheduler: Literal["none", "asha", "median", "pbt"] = "none"
    """The trial scheduler, which stops poor trials early or, with `pbt`, replaces them."""
    metric: str = "episode_return"
    """The metric whose last value ranks the trials. By default the return, DT's
    `held_out_loss` with no env, or ForwardDynamics's `one_step_mse`."""
    mode: Literal["max", "min"] = "max"
    """Whether to maximise or minimise `metric`. By default `min` for `held_out_loss`,
    `one_step_mse` and `k_step_mse`."""
    seed: Seed | None = None
    """The seed of the search. Without one, a seed is drawn and saved with the run."""
    max_concurrent_trials: PositiveInt | None = None
    """The most trials to run at once. By default, as many as fit on the cluster."""
    time_budget_s: Positive | None = None
    """End the search after this many seconds of wall time. The `confirm` trials run afterwards."""
    confirm: Confirm | None = None
    """Train the best hyperparameters again on fresh seeds, and rank them on those runs alone."""
    grace_steps: PositiveInt | None = None
    """ASHA and median: stop no trial before this many steps. By default, a ninth of the budget."""
    reduction_factor: Annotated[Number, Field(gt=1)] = 3.0
    """ASHA: one trial in this many passes a rung, and each rung is this many times further on."""
    interval_steps: PositiveInt | None = None
    """Median and PBT: env steps (DT: updates) between decisions. By default, a tenth of all."""
    mutations: dict[str, Any] | None = None
    """PBT: a search space for each `config` key to mutate. By default, the searched ones."""
    quantile: Annotated[Number, Field(gt=0, le=0.5)] = 0.25
    """PBT: this share of the worst trials copies from the same share of the best."""
    resample_probability: Fraction = 0.25
    """PBT: the chance that a mutation resamples a value, in place of moving it by 20%."""

    @field_validator("searcher", "scheduler", mode="before")
    @classmethod
    def _other_names(cls, value: object) -> object:
        if value is None:
            return "none"
        return "random" if value == "grid" else value

    @model_validator(mode="after")
    def _options_fit_the_scheduler(self) -> Self:
        for name, schedulers in _SCHEDULER_OPTIONS.items():
            if self.scheduler not in schedulers and not self.is_default(name):
                raise ValueError(f"`{name}` needs `scheduler: {' or '.join(schedulers)}`.")
        if self.scheduler == "pbt" and self.searcher == "optuna":
            raise ValueError("PBT searches by itself, so it cannot take `searcher: optuna`.")
        return self

    def with_steps(self, budget: int) -> Self:
        """Fill in the scheduler's defaults, for trials of `budget` env steps or updates."""
        changes = {
            name: getattr(self, name) or math.ceil(budget / parts)
            for name, parts in (("grace_steps", 9), ("interval_steps", 10))
            if self.scheduler in _SCHEDULER_OPTIONS[name]
        }
        return self.replace(**changes)

    def milestones(self, budget: int) -> list[int]:
        """Return the env steps or updates at which the scheduler makes a decision."""
        if self.scheduler == "none":
            return []
        steps = self.grace_steps or self.interval_steps
        assert steps is not None, "settings are resolved before they are used"
        if self.interval_steps:
            return list(range(steps, budget, self.interval_steps))
        rungs: list[int] = []
        # ASHA's last rung is not to land a few steps short of the budget by rounding.
        while (rung := round(steps * self.reduction_factor ** len(rungs))) < 0.999 * budget:
            rungs.append(rung)
        return rungs
