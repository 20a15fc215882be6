"""The `sweep` section of an experiment file."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollcast.settings import references
from rollcast.settings.base import Fraction, Items, Number, Positive, PositiveInt, Seed, Settings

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


class TunePart(Settings):
    name: str
    """A class of Tune's or your own: `package.module:Class` or `file.py:Class`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The class's keyword arguments."""
    is_object: bool = False
    """Set by `rollcast.train` if it was given an object, which a resume must be given again."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value


class GivenNames(Settings):
    renamed: dict[str, str] = Field(default_factory=dict)
    """Rollcast's dotted key for each of RLlib's that the experiment was written with."""
    left_out: dict[str, Any] = Field(default_factory=dict)
    """The value of each key of `config` that was written, and is no setting here."""


_Part = Annotated[TunePart, BeforeValidator(TunePart.from_short_form)]
_BUILT_IN = {"searcher": ("random", "optuna"), "scheduler": ("none", "asha", "median", "pbt")}


class Sweep(Settings):
    num_samples: PositiveInt = 1
    """The number of random samples, each run with the whole grid. For PBT, the population size."""
    searcher: Literal["random", "optuna"] | TunePart = "random"
    """The search algorithm: `random` (or `grid`), `optuna`, or a Tune searcher as
    `module:Class` or `{name: ..., kwargs: {...}}`."""
    scheduler: Literal["none", "asha", "median", "pbt"] | TunePart = "none"
    """The trial scheduler, which stops poor trials early or, with `pbt`, replaces them. It can be
    a Tune scheduler, written like a Tune `searcher`."""
    stopper: _Part | None = None
    """A Tune stopper, written like a Tune `searcher`, that can end trials before `stop` does."""
    callbacks: Items[_Part] = Field(default_factory=list)
    """Tune callbacks, each written like a Tune `searcher`. RLlib's go in `config.callbacks`."""
    metric: str = "episode_return"
    """The metric whose last value ranks the trials. By default the return,
    `estimated_return` with no env, or ForwardDynamics's `one_step_mse`."""
    mode: Literal["max", "min"] = "max"
    """Whether to maximise or minimise `metric`. By default `min` for `held_out_loss`,
    `one_step_mse` and `k_step_mse`."""
    seed: Seed | None = None
    """The seed of the search. Without one, a seed is drawn and saved with the run."""
    max_concurrent_trials: PositiveInt | None = None
    """The most trials to run at once. By default, as many as fit on the cluster."""
    pack: Literal["auto"] | PositiveInt = "auto"
    """The most trials to train together in one learner. `auto` packs a sweep of 8 or more where
    that is faster, and 1 turns it off."""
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
    given_names: GivenNames = Field(default_factory=GivenNames)
    """Set by Rollcast, so that Tune's classes find the keys of an RLlib experiment as written."""

    @field_validator("searcher", "scheduler", mode="before")
    @classmethod
    def _built_in_or_tunes(cls, value: object, field: ValidationInfo) -> object:
        names = _BUILT_IN[str(field.field_name)]
        value = "none" if value is None else "random" if value == "grid" else value
        if isinstance(value, TunePart) or value in names:
            return value
        if isinstance(value, dict):
            return TunePart.parse(value)
        if isinstance(value, str) and references.split(value)[0]:
            return TunePart(name=value)
        raise ValueError(
            f"should be {', '.join(map(repr, names))} or a class of Tune's as `module:Class`, not "
            f"{value!r}."
        )

    @field_validator("pack", mode="wrap")
    @classmethod
    def _auto_or_size(cls, value: object, validate: Callable[[object], object]) -> object:
        try:
            return validate(value)
        except ValidationError:  # which would complain once for each kind of value
            raise ValueError(
                f"should be `auto` or a whole number from 1 up, not {value!r}."
            ) from None

    @model_validator(mode="after")
    def _pack_has_room(self) -> Self:
        if self.pack not in ("auto", 1) and self.max_concurrent_trials == 1:
            raise ValueError("`pack` has no effect with `max_concurrent_trials: 1`.")
        return self

    @model_validator(mode="after")
    def _options_fit_the_scheduler(self) -> Self:
        for name, schedulers in _SCHEDULER_OPTIONS.items():
            if name == "mutations" and isinstance(self.scheduler, TunePart):
                continue  # filled in from the scheduler's arguments
            if self.scheduler not in schedulers and not self.is_default(name):
                raise ValueError(f"`{name}` needs `scheduler: {' or '.join(schedulers)}`.")
        if self.is_population and self.searcher != "random":
            raise ValueError(
                "PBT searches by itself, so it cannot take `searcher: optuna` or one of Tune's."
            )
        return self

    @property
    def is_population(self) -> bool:
        """Whether trials take over each other's weights, as under PBT and PB2."""
        return self.scheduler == "pbt" or self.mutations is not None

    @property
    def goes_by_results(self) -> bool:
        """Whether the first trials' results decide which later ones run, or how far."""
        return self.searcher != "random" or (self.scheduler != "none" and not self.is_population)

    @property
    def has_milestones(self) -> bool:
        """Whether the scheduler is a built-in one. Tune's decide after every iteration."""
        return self.scheduler in ("asha", "median", "pbt")

    def tune_parts(self) -> dict[str, list[TunePart]]:
        """Return the Tune classes under each key that can name some."""
        given = {key: [getattr(self, key)] for key in ("searcher", "scheduler", "stopper")}
        return {
            key: [part for part in parts if isinstance(part, TunePart)]
            for key, parts in (given | {"callbacks": self.callbacks}).items()
        }

    @property
    def uses_tune_parts(self) -> bool:
        return any(self.tune_parts().values())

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
        if not self.has_milestones:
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
