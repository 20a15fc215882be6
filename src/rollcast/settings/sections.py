"""The settings that algorithms share, grouped like the methods of RLlib's `AlgorithmConfig`."""

import enum
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rollcast.settings import spellings
from rollcast.settings.base import (
    Count,
    Fraction,
    Items,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    Seed,
    Settings,
)
from rollcast.settings.data import DataSettings
from rollcast.settings.model import ModelSettings
from rollcast.settings.tasks import Name, Tasks, names_of


class Wrapper(Settings):
    name: Any
    """A class in `gymnasium.wrappers`, `package.module:Class` or `file.py:Class`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Its arguments, after the env."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str | type) else value


Wrappers = Items[Annotated[Wrapper, BeforeValidator(Wrapper.from_short_form)]]


class EnvironmentSettings(Settings):
    env: Any = None
    """A Gymnasium id, `package.module:factory` or `my_env.py:MyEnv`."""
    env_config: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env."""
    python_path: Items[str] = Field(default_factory=list)
    """Folders to import your modules from. Filled in for those that the settings name."""
    noop_max: Count | None = None
    """Start each episode with up to this many idle frames. By default 0, and 30 for Atari."""
    frame_skip: PositiveInt | None = None
    """Repeat each action this many times and sum the rewards. By default 1, and 4 for Atari."""
    render_observations: bool = False
    """Observe the env's picture in place of its state."""
    max_episode_steps: PositiveInt | None = None
    """A time limit in place of the env's own, counted after `frame_skip`."""
    wrappers: Wrappers = Field(default_factory=list)
    """Gymnasium wrappers, innermost first: each a name, or `{name: ..., kwargs: {...}}`."""
    tasks: Tasks = Field(default_factory=list)
    """Variants of the env, each `{name: ..., env_config: {...}, max_episode_steps: ...}`."""
    info_metrics: Items[Name] = Field(default_factory=list)
    """Numbers in the `info` of an episode's last step, such as `success`, to report means of."""

    @property
    def is_atari(self) -> bool:
        return isinstance(self.env, str) and self.env.removeprefix("ale_py:").startswith("ALE/")

    @property
    def task_names(self) -> list[str]:
        return names_of(self.tasks)

    def of_task(self, index: int) -> Self:
        task = self.tasks[index]
        changes: dict[str, Any] = {
            "env_config": self.env_config | task.env_config,
            "max_episode_steps": task.max_episode_steps or self.max_episode_steps,
            "tasks": [],
        }
        return self.model_copy(update=changes)


MaskSource = Literal["observation", "info", "method", "none"]


class ObservationSettings(Settings):
    action_mask_source: Literal["auto", MaskSource] = "auto"
    """Its `action_mask` entry, that of `info`, or `env.action_masks()`. `auto`: the first found."""
    grayscale: bool = False
    """Turn colour images grey."""
    resize: Annotated[Items[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    """Bring images to `[height, width]`, by the mean over each new pixel's area."""


class PreprocessingSettings(ObservationSettings):
    frame_stack: PositiveInt = 1
    """Show the network this many of the latest images and vectors."""
    standardize_images: bool = False
    """Give each stack of images mean 0 and deviation 1, in place of dividing by 255."""
    normalize_observations: bool = False
    """Standardise Box observations with running statistics."""
    observation_clip: Positive | None = 10.0
    """Clip standardised observations to this many standard deviations."""
    normalize_actions: bool = True
    """Have the network act in [-1, 1] and scale that to a Box's bounds."""
    reward_scale: Number = 1.0
    """Multiply rewards by this for learning. Reported returns stay the env's own."""
    clip_rewards: Any = None
    """After scaling: `true`, Atari's default, keeps a reward's sign. A number bounds its size."""
    normalize_rewards: bool = False
    """After clipping, divide rewards by the running deviation of the discounted return."""
    normalizer_warmup_steps: Count = 0
    """Random steps that seed the running statistics. They count as env steps."""

    @field_validator("clip_rewards")
    @classmethod
    def _switch_or_bound(cls, value: object) -> bool | float | None:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and 0 < value < float("inf"):
            return float(value)
        raise ValueError(f"should be true, false or a positive number, not {value!r}.")

    @model_validator(mode="after")
    def _normalizers_are_on(self) -> Self:
        if (
            not self.normalize_observations
            and self.observation_clip
            and not self.is_default("observation_clip")
        ):
            raise ValueError("`observation_clip` has no effect without `normalize_observations`.")
        if self.normalizer_warmup_steps and not (
            self.normalize_observations or self.normalize_rewards
        ):
            raise ValueError(
                "`normalizer_warmup_steps` has no effect without `normalize_observations` or "
                "`normalize_rewards`."
            )
        return self


def _enum_value(value: object) -> object:
    return value.value if isinstance(value, enum.Enum) else value


class RunnerSettings(Settings):
    num_env_runners: Count = 0
    """Remote processes that step envs. With 0, the trial's own process does."""
    num_envs_per_env_runner: PositiveInt = 16
    """Envs that each runner steps together."""
    gym_env_vectorize_mode: Annotated[
        Literal["auto", "vector_entry_point", "sync", "async"], BeforeValidator(_enum_value)
    ] = "auto"
    """The env's native vector form, a loop, or a subprocess each. `auto`: native, else `sync`."""
    num_cpus_per_env_runner: Positive = 1.0
    """CPUs reserved for each remote runner."""
    num_gpus_per_env_runner: Fraction = 0.0
    """The share of a GPU on which each runner chooses actions."""
    sample_timeout_s: Positive | None = None
    """Replace a remote runner that takes longer. By default, 10 times the slowest so far, or 15."""
    max_num_env_runner_restarts: Count = 3
    """End the trial when one remote runner has been replaced this often with no batch between."""

    @model_validator(mode="after")
    def _runners_are_remote(self) -> Self:
        for name in ("num_cpus_per_env_runner", "sample_timeout_s", "max_num_env_runner_restarts"):
            if not self.num_env_runners and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect with `num_env_runners: 0`.")
        return self


class LearnerSettings(Settings):
    num_learners: Count = 0
    """Remote processes that learn and all-reduce gradients. With 0, the trial's own does."""
    num_cpus_per_learner: Positive = 1.0
    """CPUs reserved for each learner. Rounded up, it is also the number of torch threads."""
    num_gpus_per_learner: Fraction = 0.0
    """The share of a GPU on which each learner runs."""
    deterministic_cuda: bool = False
    """Use deterministic CUDA kernels only, so that a seed repeats a GPU run. It is slower."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the optimiser step, or on a GPU capture it. `auto`: if the run is long enough."""
    bf16: bool = False
    """Learn with the CNN's or the transformer's products in bfloat16. Acting stays float32."""

    @model_validator(mode="after")
    def _gpus_are_usable(self) -> Self:
        if self.num_learners > 1 and 0 < self.num_gpus_per_learner <= 0.5:
            raise ValueError(
                f"`num_gpus_per_learner: {self.num_gpus_per_learner}` lets two of the "
                f"{self.num_learners} learners land on one GPU, where NCCL cannot connect them. "
                "Ask for more than 0.5 each, or use one learner."
            )
        if self.deterministic_cuda and not self.num_gpus_per_learner:
            raise ValueError("`deterministic_cuda` has no effect without `num_gpus_per_learner`.")
        return self


class ResourceSettings(Settings):
    num_cpus_for_main_process: NonNegative | None = None
    """CPUs reserved for the trial's own process. By default, what its workers do not cover."""


class EvaluationEnv(Settings):
    """Whatever is left out stays as in training."""

    env_config: dict[str, Any] = Field(default_factory=dict)
    """Laid over the training `env_config`, key by key."""
    max_episode_steps: PositiveInt | None = None
    """A time limit of its own."""
    wrappers: Wrappers | None = None
    """Wrappers in place of the training ones."""
    tasks: Tasks | None = None
    """Tasks in place of the training ones. Evaluation plays them in turn."""

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        # RLlib needs these to be told; here they always hold.
        return spellings.respell(
            values, {}, dict.fromkeys(spellings.INPUT_KEYS, "sampler") | {"explore": False}
        )

    def laid_over(self, training: EnvironmentSettings) -> EnvironmentSettings:
        changes = {name: value for name, value in self if value is not None}
        changes["env_config"] = {**training.env_config, **self.env_config}
        if self.tasks is None:  # what is asked for here also holds against a task's own
            own = {"max_episode_steps": None} if self.max_episode_steps else {}
            changes["tasks"] = [
                task.model_copy(update={"env_config": task.env_config | self.env_config, **own})
                for task in training.tasks
            ]
        return training.model_copy(update=changes)


class EvaluationSettings(Settings):
    evaluation_interval: PositiveInt | None = None
    """Play greedy episodes every so many iterations."""
    evaluation_duration: PositiveInt = 10
    """Episodes in an evaluation, also the default of `rollcast evaluate`."""
    evaluation_config: EvaluationEnv = Field(default_factory=EvaluationEnv)
    """What evaluation changes about the env."""


class ReportingSettings(Settings):
    metrics_num_episodes_for_smoothing: PositiveInt = 100
    """The reported training return covers this many of the latest episodes."""


class DebuggingSettings(Settings):
    seed: Seed | None = None
    """Repeats a run. Without one, a seed is drawn and saved with the run."""


class NetworkSettings(Settings):
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The actor and the critic."""


class OfflineDataSettings(Settings):
    input_config: DataSettings = Field(default_factory=DataSettings)
    """The dataset. In an experiment file it is the top-level `data`."""
    observation_space: dict[str, Any] | None = None
    """With no env: the space, as `rollcast inspect --json` writes one. By default, the data's."""
    action_space: dict[str, Any] | None = None
    """Likewise."""
    actions_in_input_normalized: bool = False
    """The data's Box actions are in [-1, 1], and not in the env's bounds."""
    clip_actions: bool = False
    """Clip the data's Box actions to their bounds, in place of refusing those outside."""
    top_fraction: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Learn only from this share of the episodes, those with the highest returns."""
    held_out_fraction: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """The share of episodes kept back to measure on. By default 0.1, but 0 for DT with an env."""
