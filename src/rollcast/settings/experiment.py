"""The layout of an experiment file."""

import itertools
import os
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollcast.errors import InputError
from rollcast.settings.base import Count, Items, Number, Positive, PositiveInt, Seed, Settings
from rollcast.settings.default_run import DEFAULT_RUN
from rollcast.settings.sweep import Sweep

FORMAT_VERSION = 1
STUDY_VERSION = 2  # only a study has it, so that earlier releases can read every other experiment
LABELS = ("tags", "wandb")
"""The keys that say how a whole run is filed, and change nothing that it trains."""
WANDB_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "group": "WANDB_RUN_GROUP",
    "tags": "WANDB_TAGS",
    "notes": "WANDB_NOTES",
}
_Tag = Annotated[str, Field(min_length=1, max_length=64)]  # W&B's limit


class Stop(Settings):
    """A trial ends with the iteration that reaches one of these, and so can pass it. With `{}`, it
    runs until interrupted."""

    env_steps: PositiveInt | None = None
    """Stop after this many steps in all training envs together, or trained on from a dataset."""
    episode_return: Number | None = None
    """Stop at this mean return: of evaluation if there is an interval, otherwise of training."""
    training_return: Number | None = None
    """Stop at this mean return in training, even if there is evaluation."""
    time_s: Positive | None = None
    """Stop after this many seconds spent in training iterations."""
    iterations: PositiveInt | None = None
    """Stop after this many iterations: batches sampled, or rounds of updates from a dataset."""
    updates: PositiveInt | None = None
    """Stop after this many optimiser steps."""

    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in vars(self).items() if limit is not None}

    def reached(self, progress: dict[str, Any]) -> list[str]:
        return [
            name
            for name, limit in vars(self).items()
            if limit is not None and progress[name] is not None and progress[name] >= limit
        ]


class Checkpoints(Settings):
    """A trial also saves when it ends or is interrupted, and at each new best evaluation."""

    interval: PositiveInt = 10
    """Save a checkpoint once in this many iterations."""
    interval_s: Positive = 60.0
    """Save a checkpoint after this many seconds, if that comes sooner than `interval`."""
    keep_best: Count = 3
    """Keep this many checkpoints with the best return, or a sweep's metric, beside the latest."""
    keep_latest: PositiveInt = 1
    """Keep this many of the latest checkpoints."""


class InitFrom(Settings):
    path: str
    """A run, trial, checkpoint or policy whose weights and normalisers the new run starts with."""
    carry: Items[str] = Field(default_factory=list)
    """Sections or keys to copy from the old run's settings, unless this experiment sets them."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class Change(Settings):
    env_steps: PositiveInt | None = None
    updates: PositiveInt | None = None
    config: dict[str, Any]

    @property
    def at(self) -> int:
        return self.env_steps or self.updates or 0

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().as_dict().items() if value is not None}


class Wandb(Settings):
    project: str = "rollcast"
    """The W&B project. If it is left out, `WANDB_PROJECT` comes before the default."""
    entity: str | None = None
    """The W&B team or user that owns the project. By default, `WANDB_ENTITY`."""
    group: str | None = None
    """The W&B group. By default, `WANDB_RUN_GROUP`, or else the run's name and id."""
    tags: Items[_Tag] = Field(default_factory=list)
    """Tags for every trial. By default, those in `WANDB_TAGS`."""
    notes: str | None = None
    """Notes for every trial. By default, `WANDB_NOTES`."""
    mode: Literal["online", "offline"] | None = None
    """`online` or `offline`. By default, what `WANDB_MODE` or wandb's own settings say."""
    api_key_file: str | None = None
    """A file that holds the API key, in place of `WANDB_API_KEY` or `wandb login`."""
    log_policy: bool = False
    """Upload each finished trial's best policy as an artifact."""
    log_videos: bool = False
    """Record an episode at each evaluation, and upload it."""

    @model_validator(mode="before")
    @classmethod
    def _with_variables(cls, values: object) -> object:
        """Fill in missing keys from wandb's variables. A run saves them, so a resume keeps them."""
        if not isinstance(values, dict):
            return values
        for key, variable in WANDB_VARIABLES.items():
            if key not in values and (text := os.environ.get(variable)):
                tags = [tag.strip() for tag in text.split(",") if tag.strip()]
                given = {key: tags if key == "tags" else text}
                try:
                    cls.parse(cls.defaults() | given)
                except InputError as error:
                    raise ValueError(f"{variable} cannot be used. {error}") from None
                values = values | given
        return values

    @field_validator("project")
    @classmethod
    def _wandb_takes_it(cls, project: str) -> str:
        if not 0 < len(project) <= 128 or set(project) & set("/\\#?%:"):
            raise ValueError("W&B needs 1 to 128 characters, and none of / \\ # ? % :")
        return project


_Named = dict[str, dict[str, Any] | None] | Items[str]


class Experiment(Settings):
    format_version: PositiveInt = FORMAT_VERSION
    """The version of this layout: 2 for a study, and otherwise 1."""
    env: str | None = None
    """A Gymnasium id, `package.module:factory` or `my_env.py:MyEnv`."""
    run: str = DEFAULT_RUN
    """The algorithm: `PPO`, `SAC`, `DQN`, `DT`, `IQL`, `BC`, `ForwardDynamics`, `module:Class` or
    `my_algo.py:Class`."""
    stop: Stop
    """When the run ends."""
    checkpoint: Checkpoints = Field(default_factory=Checkpoints)
    """When to save, and what to keep."""
    max_failures: Count = 3
    """How often a trial restarts from its last checkpoint after losing a learner or its process."""
    init_from: Annotated[InitFrom | None, BeforeValidator(InitFrom.from_short_form)] = None
    """The saved weights to start from: a path, or `{path: ..., carry: [...]}`."""
    data: dict[str, Any] | None = None
    """The dataset, as a path, a list of them or `{paths: [...], ...}`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The algorithm's settings."""
    changes: Items[Change] = Field(default_factory=list)
    """Training settings that change mid-run: a list of `{env_steps: ..., config: {...}}`. For an
    algorithm that learns only from a dataset, `updates` takes the place of `env_steps`."""
    seeds: Annotated[Items[Seed], Field(min_length=1)] | None = None
    """Train each combination of hyperparameters once with each of these seeds."""
    methods: _Named | None = None
    """A study's methods: for each name, overrides of any key, dotted or nested. They win over
    those of `envs`, and may hold `envs` of their own, for overrides on one env."""
    envs: _Named | None = None
    """A study's envs, in place of `env`: for each name, overrides of any key. The name is the env,
    unless the overrides give one."""
    sweep: Sweep | None = None
    """How to search the hyperparameters."""
    tags: Items[_Tag] = Field(default_factory=list)
    """Labels for the run, by which `rollcast runs` filters. W&B gets them too."""
    wandb: Wandb | None = None
    """Log to Weights & Biases."""

    @model_validator(mode="after")
    def _lists_are_in_order(self) -> Self:
        if any(a.at >= b.at for a, b in itertools.pairwise(self.changes)):
            raise ValueError("The `env_steps` or `updates` of `changes` must increase.")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` lists a seed twice.")
        return self

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        version = values.get("format_version")
        if isinstance(version, int) and version > STUDY_VERSION:
            raise ValueError(
                f"The experiment has format version {version}, and this Rollcast reads up to "
                f"{STUDY_VERSION}. Upgrade Rollcast."
            )
        return values
