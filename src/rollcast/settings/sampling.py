"""The settings of sampling batches from envs with an actor-critic."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollcast.errors import InputError
from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock
from rollcast.settings.base import Count, Fraction, Number, PositiveInt
from rollcast.settings.schedules import with_lengths
from rollcast.settings.tasks import TaskMixSettings

_CURRICULUM_EVALUATION_INTERVAL = 10
_OWN_SECTIONS = {
    "env_runners": ["batch_mode", "sample_while_learning", "preempt_stragglers_after"],
    "evaluation": ["evaluation_num_env_runners", "evaluation_parallel_to_training"],
}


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
    fixed: ClassVar[dict[str, object]] = {
        key: value
        for key, value in spellings.ON_POLICY_FIXED.items()
        if not any(key in keys for keys in _OWN_SECTIONS.values())
    }
    own_sections: ClassVar[dict[str, list[str]]] = _OWN_SECTIONS

    train_batch_size_per_learner: PositiveInt = 2048
    """Env steps per learner and iteration, rounded up so that all envs take equally many."""
    gamma: Fraction = 0.99
    """The discount factor."""
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """With `complete_episodes`, each env goes on past its share of the batch, to the end of its
    episode."""
    sample_while_learning: bool = False
    """Collect the next batch during the update, with the weights from before it. That saves time
    if the learner has a GPU, or if runners or learners are remote."""
    preempt_stragglers_after: Annotated[Number, Field(gt=1)] | None = None
    """Take a shorter rollout from a remote runner that needs more than this multiple of the median
    runner's time. A seed then no longer repeats a run in which that happened."""
    evaluation_num_env_runners: Count = 0
    """The number of remote processes that share an evaluation's episodes."""
    evaluation_parallel_to_training: bool = False
    """Sample the next batch while those processes evaluate. What is learned stays the same."""

    @model_validator(mode="after")
    def _sampling_and_evaluation_can_work(self) -> Self:
        if self.samples_whole_episodes and self.gym_env_vectorize_mode == "vector_entry_point":
            raise ValueError(
                "`batch_mode: complete_episodes` has some envs wait for others, which a native "
                "vector env cannot do. Leave `gym_env_vectorize_mode` out."
            )
        if self.preempt_stragglers_after and self.num_env_runners < 2:
            raise ValueError("`preempt_stragglers_after` has no effect with fewer than 2 runners.")
        if self.preempt_stragglers_after and self.samples_whole_episodes:
            raise ValueError(
                "`preempt_stragglers_after` cuts episodes, which `batch_mode: complete_episodes` "
                "keeps whole. Leave one of them out."
            )
        if self.evaluation_num_env_runners > self.evaluation_duration:
            raise ValueError(
                f"{self.evaluation_num_env_runners} evaluation runners need an episode each, but "
                f"`evaluation_duration` is {self.evaluation_duration}."
            )
        if self.evaluation_parallel_to_training and not self.evaluation_num_env_runners:
            raise ValueError(
                "`evaluation_parallel_to_training` has no effect with "
                "`evaluation_num_env_runners: 0`."
            )
        return self

    @property
    def samples_whole_episodes(self) -> bool:
        return self.batch_mode == "complete_episodes"

    @model_validator(mode="after")
    def _batch_can_be_split(self) -> Self:
        self._check_learners_have_envs()
        self._check_steps_per_env()
        return self

    def _check_learners_have_envs(self) -> None:
        if self.num_envs < self.num_learners:
            raise ValueError(
                f"{self.num_learners} learners need an env each, but there are {self.num_envs}. "
                "Raise `num_envs_per_env_runner`."
            )

    def _check_steps_per_env(self) -> None:
        if self.steps_per_env < 2:
            raise ValueError(
                f"`train_batch_size_per_learner` ({self.train_batch_size_per_learner}) gives the "
                f"{self.num_envs} envs fewer than 2 steps each. Raise it, or lower "
                "`num_envs_per_env_runner`."
            )

    @model_validator(mode="after")
    def _atari_is_preprocessed_once(self) -> Self:
        atari_keys = {"frame_stack": "stack_num", "resize": "img_height", "grayscale": "grayscale"}
        for name, atari_key in atari_keys.items() if self.is_atari else ():
            if not self.is_default(name):
                raise ValueError(f"Atari does its own `{name}`: set `env_config.{atari_key}`.")
        return self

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
