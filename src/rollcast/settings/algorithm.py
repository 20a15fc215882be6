"""What every algorithm's settings have in common."""

import abc
import math
import secrets
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from rollcast.settings import sections, spellings
from rollcast.settings.compiler import what_is_missing

_SECONDS_TO_REPAY_COMPILING = 60
Clock = Literal["env_steps", "updates"]


class AlgorithmSettings(
    # pydantic lists the last base's fields first, and files follow that order.
    sections.DebuggingSettings,
    sections.EvaluationSettings,
    sections.ResourceSettings,
    sections.LearnerSettings,
    sections.EnvironmentSettings,
):
    clock: ClassVar[Clock]
    """What schedulers and `changes` count."""
    aliases: ClassVar[spellings.Aliases] = {}
    fixed: ClassVar[dict[str, object]] = spellings.FIXED

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        return spellings.respell(values, cls.aliases, cls.fixed)

    @classmethod
    def own_spelling(cls, key: str) -> str:
        return cls.aliases[key][0] if key in cls.aliases else key

    @property
    @abc.abstractmethod
    def iteration_length(self) -> int:
        """On the `clock`."""

    @model_validator(mode="after")
    def _evaluation_meets_every_task(self) -> Self:
        count = len(self.evaluation_config.tasks or self.tasks)
        if self.evaluation_duration < count:
            raise ValueError(
                f"`evaluation_duration` ({self.evaluation_duration}) is too short to play each of "
                f"the {count} tasks."
            )
        return self

    @property
    def evaluates(self) -> bool:
        """Whether the score of the weights comes from evaluation."""
        return self.evaluation_interval is not None

    @property
    @abc.abstractmethod
    def updates_per_iteration(self) -> int: ...

    @property
    def updates_to_repay_compiling(self) -> float:
        """On a CPU. Infinite where a user's code is in the step, since it may not be traceable."""
        return math.inf

    def with_compile_for(self, limits: dict[str, float]) -> Self:
        """Settle `compile: auto`, given the limits in an experiment's `stop`."""
        if self.compile != "auto":
            return self
        per_unit = {
            "updates": 1.0,
            "iterations": self.updates_per_iteration,
            "env_steps": self.updates_per_iteration / self.steps_per_iteration,
            "time_s": self.updates_to_repay_compiling / _SECONDS_TO_REPAY_COMPILING,
        }
        # A limit on the return may be reached at any time, so it counts as no length.
        updates = min((end * per_unit.get(name, 0) for name, end in limits.items()), default=0)
        pays = math.isfinite(self.updates_to_repay_compiling)
        if not self.num_gpus_per_learner:
            pays = pays and updates >= self.updates_to_repay_compiling and not what_is_missing()
        return self.model_copy(update={"compile": pays})

    @property
    def steps_per_iteration(self) -> int:
        return self.iteration_length

    def resolved(self, run_length: int | None = None) -> Self:
        """Settle what depends on the run. `run_length` is its `stop.env_steps`."""
        seed = secrets.randbits(31) if self.seed is None else self.seed
        return self.model_copy(update={"seed": seed, "compile": self.compile is True})

    @property
    def run_seed(self) -> int:
        assert self.seed is not None, "settings are resolved before they are used"
        return self.seed

    def training_env(self) -> sections.EnvironmentSettings:
        names = sections.EnvironmentSettings.names()
        return sections.EnvironmentSettings(**{name: getattr(self, name) for name in names})

    def evaluation_env(self) -> sections.EnvironmentSettings:
        return self.evaluation_config.laid_over(self.training_env())
