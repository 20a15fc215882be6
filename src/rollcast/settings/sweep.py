"""The `sweep` section of an experiment file."""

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
    """How many of the best settings to train again."""
    seeds: PositiveInt = 5
    """On how many fresh seeds."""


class Sweep(Settings):
    num_samples: PositiveInt = 1
    """Draws from the random spaces, each crossed with the whole grid. For PBT, the population."""
    searcher: Literal["random", "optuna"] = "random"
    """Who proposes settings. `random` also walks grids, and `grid` is another name for it."""
    scheduler: Literal["none", "asha", "median", "pbt"] = "none"
    """Who stops or redirects trials on the way."""
    metric: str = "episode_return"
    """What to rank by: the last value of this metric. By default the return, DT's
    `held_out_loss` with no env, or ForwardDynamics's `one_step_mse`."""
    mode: Literal["max", "min"] = "max"
    """Which end of it is better. For those errors, `min` by default."""
    seed: Seed | None = None
    """Repeats the sampled settings. Without one, a seed is drawn and saved with the run."""
    max_concurrent_trials: PositiveInt | None = None
    """By default, as many as fit."""
    time_budget_s: Positive | None = None
    """End the search after this much wall time. Confirmation follows it."""
    confirm: Confirm | None = None
    """Train the best settings again on fresh seeds, and rank on those alone."""
    grace_steps: PositiveInt | None = None
    """ASHA and median: no trial is stopped before this. By default, a ninth of the budget."""
    reduction_factor: Annotated[Number, Field(gt=1)] = 3.0
    """ASHA: one in this many passes a rung, and each rung is this many times further on."""
    interval_steps: PositiveInt | None = None
    """Median and PBT: env steps (DT: updates) between decisions. By default, a tenth of all."""
    mutations: dict[str, Any] | None = None
    """PBT: a search space for each `config` key to mutate. By default, the searched ones."""
    quantile: Annotated[Number, Field(gt=0, le=0.5)] = 0.25
    """PBT: this share at the bottom takes over from this share at the top."""
    resample_probability: Fraction = 0.25
    """PBT: the chance of a fresh draw, in place of a step of 20% up or down."""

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
        defaults = {"grace_steps": -(-budget // 9), "interval_steps": -(-budget // 10)}
        return self.replace(
            **{
                name: getattr(self, name) or steps
                for name, steps in defaults.items()
                if self.scheduler in _SCHEDULER_OPTIONS[name]
            }
        )

    def milestones(self, budget: int) -> list[int]:
        """The env steps or updates at which the scheduler decides."""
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
