"""The settings of sampling batches from envs with an actor-critic."""

import math
from typing import ClassVar, Self

from pydantic import model_validator

from rollcast.errors import InputError
from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock
from rollcast.settings.base import Fraction, PositiveInt
from rollcast.settings.schedules import with_lengths
from rollcast.settings.tasks import TaskMixSettings

_CURRICULUM_EVALUATION_INTERVAL = 10


class SamplingSettings(
    AlgorithmSettings,
    sections.ReportingSettings,
    sections.RunnerSettings,
    sections.NetworkSettings,
    sections.PreprocessingSettings,
    TaskMixSettings,
    sections.EnvironmentSettings,
):
    """The settings that env runners read. An algorithm that learns in an env subclasses this."""

    clock: ClassVar[Clock] = "env_steps"
    aliases: ClassVar[spellings.Aliases] = spellings.ON_POLICY_ALIASES
    fixed: ClassVar[dict[str, object]] = spellings.ON_POLICY_FIXED

    train_batch_size_per_learner: PositiveInt = 2048
    """Env steps per learner and iteration, rounded up so that all envs take equally many."""
    gamma: Fraction = 0.99
    """The discount factor."""

    @model_validator(mode="after")
    def _batch_can_be_split(self) -> Self:
        if self.num_envs < self.num_learners:
            raise ValueError(
                f"{self.num_learners} learners need an env each, but there are {self.num_envs}. "
                "Raise `num_envs_per_env_runner`."
            )
        if self.steps_per_env < 2:
            raise ValueError(
                f"`train_batch_size_per_learner` ({self.train_batch_size_per_learner}) gives the "
                f"{self.num_envs} envs fewer than 2 steps each. Raise it, or lower "
                "`num_envs_per_env_runner`."
            )
        return self

    @model_validator(mode="after")
    def _atari_is_preprocessed_once(self) -> Self:
        atari_keys = {"frame_stack": "stack_num", "resize": "img_height", "grayscale": "grayscale"}
        for name, atari_key in atari_keys.items() if self.is_atari else ():
            if not self.is_default(name):
                raise ValueError(f"Atari does its own `{name}`: set `env_config.{atari_key}`.")
        return self

    @property
    def reward_clipping(self) -> bool | float:
        clip: bool | float = self.is_atari if self.clip_rewards is None else self.clip_rewards
        return clip

    @property
    def num_envs(self) -> int:
        return max(self.num_env_runners, 1) * self.num_envs_per_env_runner

    @property
    def sampling_threads(self) -> int:
        """How many threads a native vector env may use: the CPUs of the process that it runs in."""
        if self.num_env_runners:
            return math.ceil(self.num_cpus_per_env_runner)
        local_learner = 1 if self.num_learners else self.num_cpus_per_learner
        return math.ceil(self.num_cpus_for_main_process or local_learner)

    @property
    def steps_per_env(self) -> int:
        total = self.train_batch_size_per_learner * max(self.num_learners, 1)
        return math.ceil(total / self.num_envs)

    @property
    def iteration_length(self) -> int:
        return self.steps_per_env * self.num_envs

    def sampling(self) -> "SamplingSettings":
        return self

    def resolved(self, run_length: int | None = None) -> Self:
        if self.env is None:
            raise InputError("`env` is required.")
        changes = with_lengths(self, run_length)
        if self.curriculum and not self.evaluation_interval:
            # The training return drops at each new task, so it cannot rank checkpoints.
            changes["evaluation_interval"] = _CURRICULUM_EVALUATION_INTERVAL
        return super().resolved().model_copy(update=changes)
