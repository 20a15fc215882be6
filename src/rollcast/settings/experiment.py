"""The layout of an experiment file."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rollcast.settings.base import Count, Items, Number, Positive, PositiveInt, Settings

FORMAT_VERSION = 1


class Stop(Settings):
    """A trial ends at the first of these that it reaches."""

    env_steps: PositiveInt | None = None
    """Steps taken in all training envs together."""
    episode_return: Number | None = None
    """The mean return: of evaluation if there is an interval, otherwise of training."""
    time_s: Positive | None = None
    """Seconds spent in training iterations."""
    iterations: PositiveInt | None = None
    """Batches sampled and learned from."""
    updates: PositiveInt | None = None
    """Optimiser steps."""

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not self.limits():
            raise ValueError(f"give at least one of {', '.join(self.names())}.")
        return self

    def limits(self) -> dict[str, float]:
        return {name: limit for name, limit in self if limit is not None}

    def reached(self, progress: dict[str, Any]) -> list[str]:
        return [
            name
            for name, limit in self.limits().items()
            if progress[name] is not None and progress[name] >= limit
        ]


class Checkpoints(Settings):
    """A trial also saves when it ends or is interrupted, and at each new best evaluation."""

    interval: PositiveInt = 10
    """Save every so many iterations."""
    interval_s: Positive = 60.0
    """Save after this many seconds, if that comes sooner."""
    keep_best: Count = 3
    """Keep this many checkpoints with the best return, beside the latest."""


class InitFrom(Settings):
    path: str
    """A run, trial, checkpoint or policy whose weights and normalisers the new run starts with."""
    carry: Items[str] = Field(default_factory=list)
    """Sections or single keys of its settings to take over, unless this experiment sets them."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str) else value


class Experiment(Settings):
    format_version: PositiveInt = FORMAT_VERSION
    """The version of this layout. A file without one has version 1."""
    env: str | None = None
    """A Gymnasium id, `package.module:factory` or `my_env.py:MyEnv`."""
    run: str = "PPO"
    """The algorithm: `PPO`, `package.module:Class` or `my_algo.py:Class`."""
    stop: Stop
    """When the run ends."""
    checkpoint: Checkpoints = Field(default_factory=Checkpoints)
    """When to save, and what to keep."""
    init_from: Annotated[InitFrom | None, BeforeValidator(InitFrom.from_short_form)] = None
    """A path, or `{path: ..., carry: [...]}`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """The algorithm's settings."""

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        version = values.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(
                f"The experiment has format version {version}, and this Rollcast reads up to "
                f"{FORMAT_VERSION}. Upgrade Rollcast."
            )
        # A heading with nothing under it is null in YAML.
        headings = ("config", "checkpoint")
        return {k: v for k, v in values.items() if not (k in headings and v is None)}
