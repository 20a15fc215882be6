"""The settings that algorithms share, grouped like the methods of RLlib's `AlgorithmConfig`."""

import enum
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from rollcast.settings import spellings
from rollcast.settings.base import (
    Count,
    GpuShare,
    Items,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    Seed,
    Settings,
)
from rollcast.settings.data import DataSettings
from rollcast.settings.info_metrics import InfoMetrics, Reduction, as_written, reductions_in
from rollcast.settings.model import ModelSettings
from rollcast.settings.multi_agent import MultiAgentSettings, PolicyMappingSettings
from rollcast.settings.observation_groups import ObservationGroups
from rollcast.settings.tasks import TaskMixSettings, Tasks, names_of


class Wrapper(Settings):
    name: Any
    """A class in `gymnasium.wrappers`, `package.module:Class` or `file.py:Class`."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """The wrapper's keyword arguments."""

    @classmethod
    def from_short_form(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str | type) else value


Wrappers = Items[Annotated[Wrapper, BeforeValidator(Wrapper.from_short_form)]]


class EnvironmentSettings(Settings):
    env: Any = None
    """A Gymnasium id, `package.module:factory` or `my_env.py:MyEnv`. It may be a batched
    simulator, which gets `num_envs`, and `device` if it takes one."""
    env_config: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments that the env is built with."""
    python_path: Items[str] = Field(default_factory=list)
    """Folders to import your modules from. Those of modules that the settings name are added."""
    noop_max: Count | None = None
    """Start each episode with up to this many no-op actions. By default 0, and 30 for Atari."""
    frame_skip: PositiveInt | None = None
    """Repeat each action this many times and sum the rewards. By default 1, and 4 for Atari."""
    render_observations: bool = False
    """Use the env's rendered image as the observation."""
    max_episode_steps: PositiveInt | None = None
    """A time limit in place of the env's own, counted after `frame_skip`."""
    wrappers: Wrappers = Field(default_factory=list)
    """Gymnasium wrappers, innermost first: each a name, or `{name: ..., kwargs: {...}}`."""
    tasks: Tasks = Field(default_factory=list)
    """Variants of the env, each `{name: ..., env_config: {...}, max_episode_steps: ...}`."""
    info_metrics: InfoMetrics = Field(default_factory=list)
    """Numbers in `info` to report, each as its `sum`, `mean`, `min`, `max` or `last` value in an
    episode: `{cost: sum, level: mean}`. A list of keys means `last`."""

    @field_serializer("info_metrics")
    def _info_metrics_as_written(self, keys: list[str]) -> Any:
        return as_written(keys)

    @property
    def info_reductions(self) -> dict[str, Reduction]:
        """How each of the `info_metrics` is reduced, by its name."""
        return reductions_in(self.info_metrics)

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
    """Where action masks come from: the `action_mask` entry of the `observation` or of `info`, or
    the env's `method` `action_masks()`. `auto` takes the first that exists."""
    grayscale: bool = False
    """Turn colour images grey."""
    resize: Annotated[Items[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    """Resize images to `[height, width]`, by area averaging."""


class PreprocessingSettings(ObservationSettings):
    observation_groups: ObservationGroups | None = None
    """The keys of a Dict observation that each network reads: `{actor: [...], critic: [...]}`. By
    default all, but the actor of a simulator never reads `critic` or `privileged_state`."""
    frame_stack: PositiveInt = 1
    """Show the network this many of the latest images and vectors."""
    standardize_images: bool = False
    """Standardise each stack of images to mean 0 and deviation 1, in place of dividing by 255."""
    normalize_observations: bool = False
    """Standardise Box observations with running statistics."""
    observation_clip: Positive | None = 10.0
    """Clip standardised observations to this many standard deviations."""
    normalize_actions: bool = True
    """Have the network act in [-1, 1] and scale that to a Box's bounds."""
    reward_scale: Number = 1.0
    """Multiply rewards by this for learning. Reported returns stay the env's own."""
    clip_rewards: Any = None
    """Clip scaled rewards to their sign (`true`, Atari's default), or to plus or minus this."""
    normalize_rewards: bool = False
    """Divide clipped rewards by the running standard deviation of the discounted return."""
    normalizer_warmup_steps: Count = 0
    """Random steps to take first, to initialise the normalisers. They count as env steps."""

    @field_validator("clip_rewards")
    @classmethod
    def _switch_or_bound(cls, value: object) -> bool | float | None:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and 0 < value < float("inf"):
            return float(value)
        raise ValueError(f"should be true, false or a positive number, not {value!r}.")

    @property
    def reward_clipping(self) -> bool | float:
        is_atari = isinstance(self, EnvironmentSettings) and self.is_atari
        clip: bool | float = is_atari if self.clip_rewards is None else self.clip_rewards
        return clip

    @model_validator(mode="after")
    def _normalizers_are_on(self) -> Self:
        sets_clip = self.observation_clip and not self.is_default("observation_clip")
        if sets_clip and not self.normalize_observations:
            raise ValueError("`observation_clip` has no effect without `normalize_observations`.")
        normalizes = self.normalize_observations or self.normalize_rewards
        if self.normalizer_warmup_steps and not normalizes:
            raise ValueError(
                "`normalizer_warmup_steps` has no effect without `normalize_observations` or "
                "`normalize_rewards`."
            )
        return self


def _enum_value(value: object) -> object:
    return value.value if isinstance(value, enum.Enum) else value


class RunnerSettings(Settings):
    num_env_runners: Count = 0
    """The number of remote processes that step envs. With 0, the trial's process steps them."""
    num_envs_per_env_runner: PositiveInt = 16
    """The number of envs that each runner steps together."""
    gym_env_vectorize_mode: Annotated[
        Literal["auto", "tensor", "vector_entry_point", "sync", "async"],
        BeforeValidator(_enum_value),
    ] = "auto"
    """How a runner steps its envs: as functions of tensors (`tensor`), as a native vector env
    (`vector_entry_point`), in a loop (`sync`) or in a subprocess each (`async`). `auto` takes
    the fastest that the env has."""
    num_cpus_per_env_runner: Positive = 1.0
    """CPUs reserved for each remote runner."""
    num_gpus_per_env_runner: GpuShare = "auto"
    """The share of a GPU on which each runner chooses actions, and steps a simulator. `auto`
    follows the learner where that is faster."""
    sample_timeout_s: Positive | None = None
    """Replace a remote runner that takes more seconds than this to sample. By default, 10 times the
    slowest batch so far, and at least 15."""
    max_num_env_runner_restarts: Count = 3
    """End the trial if a remote runner is replaced this often in a row without giving a batch."""

    @model_validator(mode="after")
    def _runners_are_remote(self) -> Self:
        for name in ("num_cpus_per_env_runner", "sample_timeout_s", "max_num_env_runner_restarts"):
            if not self.num_env_runners and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect with `num_env_runners: 0`.")
        return self


class LearnerSettings(Settings):
    num_learners: Count = 0
    """The number of remote, data-parallel learners. With 0, the trial's process learns."""
    num_cpus_per_learner: Positive = 1.0
    """CPUs reserved for each learner. Rounded up, it is also the least number of torch threads."""
    num_gpus_per_learner: GpuShare = "auto"
    """The share of a GPU on which each learner runs. `auto` takes a GPU that it finds, where that
    is faster."""
    deterministic_cuda: bool | Literal["auto"] = "auto"
    """Use deterministic CUDA kernels, so that a seed or a resume repeats a GPU run. If your code
    calls an operation that has none, `auto` warns and `true` raises."""
    compile: bool | Literal["auto"] | PositiveInt = "auto"
    """Compile the optimiser step, and on a GPU capture it too. `auto` starts to after a number of
    updates that depends on the algorithm and the minibatch, and a number after that many."""
    bf16: bool = False
    """Train hidden layers, CNNs and the transformer in bfloat16. Acting stays in float32."""

    @model_validator(mode="after")
    def _gpus_are_usable(self) -> Self:
        share = self.num_gpus_per_learner
        if self.num_learners > 1 and share != "auto" and 0 < share <= 0.5:
            raise ValueError(
                f"`num_gpus_per_learner: {share}` lets two of the "
                f"{self.num_learners} learners land on one GPU, where NCCL cannot connect them. "
                "Ask for more than 0.5 each, or use one learner."
            )
        may_use_gpu = share or getattr(self, "num_gpus_per_env_runner", 0) not in (0, "auto")
        if self.deterministic_cuda is True and not may_use_gpu:
            raise ValueError(
                "`deterministic_cuda` has no effect without `num_gpus_per_learner` or "
                "`num_gpus_per_env_runner`."
            )
        return self


class ResourceSettings(Settings):
    num_cpus_for_main_process: NonNegative | None = None
    """CPUs reserved for the trial's own process. By default, what its workers do not cover."""
    use_free_cores: bool = True
    """If no CPUs are set and the run has the machine to itself, add threads where they help."""


class EvaluationEnv(Settings):
    """How the evaluation env differs from the training env. What is left out stays the same."""

    env_config: dict[str, Any] = Field(default_factory=dict)
    """Keys that override those of the training `env_config`."""
    max_episode_steps: PositiveInt | None = None
    """The time limit in evaluation."""
    wrappers: Wrappers | None = None
    """The wrappers to use in evaluation, in place of the training ones."""
    tasks: Tasks | None = None
    """Tasks in place of the training ones. Evaluation plays them in turn."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        # RLlib's files have to state these values, which here are the only ones.
        greedy = dict.fromkeys(("explore", "exploration"), False)
        fixed: dict[str, object] = {**dict.fromkeys(spellings.INPUT_KEYS, "sampler"), **greedy}
        return spellings.resolve_aliases(values, {}, fixed)

    def laid_over(self, training: EnvironmentSettings) -> EnvironmentSettings:
        changes = {name: value for name, value in self if value is not None}
        changes["env_config"] = {**training.env_config, **self.env_config}
        if self.tasks is None:  # these overrides also apply to each training task
            limit = {"max_episode_steps": None} if self.max_episode_steps else {}
            changes["tasks"] = [
                task.model_copy(update={"env_config": task.env_config | self.env_config, **limit})
                for task in training.tasks
            ]
        return training.model_copy(update=changes)


class EvaluationSettings(Settings):
    evaluation_interval: PositiveInt | None = None
    """Evaluate, by playing greedy episodes, once in this many iterations. With no env, the return
    is [estimated from the data](offline.md#without-an-env), in a run by default every 5,000
    updates."""
    evaluation_duration: PositiveInt = 10
    """The number of episodes in an evaluation, and the default for `rollcast evaluate`."""
    evaluation_config: EvaluationEnv = Field(default_factory=EvaluationEnv)
    """What evaluation changes about the env."""


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class CallbackSettings(Settings):
    callbacks: Annotated[Items[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    """Your `RLlibCallback` classes, each as `hooks.py:MyCallbacks` or `module:Class`."""


class ReportingSettings(Settings):
    metrics_num_episodes_for_smoothing: PositiveInt = 100
    """The reported training return covers this many of the latest episodes."""


class DebuggingSettings(Settings):
    seed: Seed | None = None
    """The seed that makes a run repeatable. Without one, a seed is drawn and saved with the run."""


class NetworkSettings(Settings):
    model: ModelSettings = Field(default_factory=ModelSettings)
    """The settings of the actor-critic network."""


class OfflineDataSettings(Settings):
    input_config: DataSettings = Field(default_factory=DataSettings)
    """The dataset. In an experiment file it is the top-level `data`."""
    observation_space: dict[str, Any] | None = None
    """The observation space if there is no env, as `rollcast inspect --json` writes it. By default,
    it is taken from the data."""
    action_space: dict[str, Any] | None = None
    """The action space if there is no env, in the same form as `observation_space`."""
    actions_in_input_normalized: bool = False
    """The data's Box actions are in [-1, 1], and not in the env's bounds."""
    clip_actions: bool = False
    """Clip the data's Box actions to their bounds, in place of refusing those outside."""
    top_fraction: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Learn only from this share of the episodes, those with the highest returns."""
    held_out_fraction: Annotated[Number, Field(ge=0, lt=1)] | None = None
    """The share of episodes held out for validation. By default 0.1, but 0 for DT, IQL and BC with
    an env."""


_SECTIONS: list[tuple[str, type[Settings]]] = [
    ("environment", EnvironmentSettings),
    ("curriculum", TaskMixSettings),
    ("multi_agent", PolicyMappingSettings),
    ("multi_agent", MultiAgentSettings),
    ("offline_data", OfflineDataSettings),
    ("preprocessing", ObservationSettings),
    ("preprocessing", PreprocessingSettings),
    ("env_runners", RunnerSettings),
    ("learners", LearnerSettings),
    ("resources", ResourceSettings),
    ("evaluation", EvaluationSettings),
    ("callbacks", CallbackSettings),
    ("reporting", ReportingSettings),
    ("debugging", DebuggingSettings),
    ("model", NetworkSettings),
]


def keys_by_section(schema: type[Settings]) -> dict[str, list[str]]:
    """Group an algorithm's keys. What no shared section holds belongs to `training`."""
    shared = {name: group.names() for name, group in _SECTIONS if issubclass(schema, group)}
    for name, keys in getattr(schema, "own_sections", {}).items():
        shared[name] = shared.get(name, []) + keys
    taken = {key for keys in shared.values() for key in keys}
    return {**shared, "training": [key for key in schema.names() if key not in taken]}


def keys_that_can_change(schema: type[Settings]) -> list[str]:
    """Return the keys that can change mid-run: they affect no network, env, dataset or worker."""
    return [*keys_by_section(schema)["training"], "reward_scale", "clip_rewards"]
