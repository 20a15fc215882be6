"""The settings of the on-policy loop, and those that PPO adds."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollcast.algorithms.dynamics.model_settings import CuriositySettings
from rollcast.errors import InputError
from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock
from rollcast.settings.base import Fraction, NonNegative, Number, Positive, PositiveInt
from rollcast.settings.schedules import Schedule, ScheduleOrOff, with_lengths
from rollcast.settings.tasks import TaskMixSettings

_CURRICULUM_EVALUATION_INTERVAL = 10


class OnPolicySettings(
    AlgorithmSettings,
    sections.ReportingSettings,
    sections.RunnerSettings,
    sections.NetworkSettings,
    sections.PreprocessingSettings,
    TaskMixSettings,
    sections.EnvironmentSettings,
):
    """Subclass this to give an algorithm settings of its own."""

    clock: ClassVar[Clock] = "env_steps"
    aliases: ClassVar[spellings.Aliases] = spellings.ON_POLICY_ALIASES
    fixed: ClassVar[dict[str, object]] = spellings.ON_POLICY_FIXED
    encoder_class: ClassVar[type | None] = None
    """The algorithm's default for `model.custom_encoder`."""

    train_batch_size_per_learner: PositiveInt = 2048
    """Env steps per learner and iteration, rounded up so that all envs take equally many."""
    minibatch_size: PositiveInt | None = None
    """Rows per learner in one optimiser step. By default, a quarter of the batch."""
    num_epochs: PositiveInt = 4
    """Passes over each batch."""
    gamma: Fraction = 0.99
    """The discount."""
    lambda_: Fraction = Field(default=0.95, alias="lambda")
    """GAE's trade between bias (0) and variance (1)."""
    recompute_advantages: bool = False
    """Compute advantages anew before every epoch, with the critic as it then is."""
    normalize_advantages: bool = True
    """Standardise advantages over the whole batch, across learners."""
    lr: Schedule = 3e-4
    """Adam's learning rate. Takes a schedule."""
    adam_epsilon: Positive = 1e-5
    """Added to Adam's denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled decay, as in AdamW, of weight matrices but not of biases or scales."""
    grad_clip: Positive | None = 0.5
    """The largest global gradient norm."""
    curiosity: CuriositySettings | None = None
    """Add a dynamics model's surprise to the reward. It also takes ForwardDynamics's `model`,
    `encoder` and `training` settings, but for its batch size."""

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        model = values.get("model", {})
        if cls.encoder_class and isinstance(model, dict) and not model.get("custom_encoder"):
            values = values | {"model": model | {"custom_encoder": cls.encoder_class}}
        return super().respell(values)

    @model_validator(mode="after")
    def _batch_can_be_split(self) -> Self:
        if (self.minibatch_size or 0) > self.train_batch_size_per_learner:
            raise ValueError(
                f"`minibatch_size` ({self.minibatch_size}) is larger than "
                f"`train_batch_size_per_learner` ({self.train_batch_size_per_learner})."
            )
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
        if self.curiosity:
            self.curiosity.check_buffer(self.num_envs, self.num_learners)
        return self

    @model_validator(mode="after")
    def _atari_is_preprocessed_once(self) -> Self:
        own_keys = {"frame_stack": "stack_num", "resize": "img_height", "grayscale": "grayscale"}
        for name, own in own_keys.items() if self.is_atari else ():
            if not self.is_default(name):
                raise ValueError(f"Atari does its own `{name}`: set `env_config.{own}`.")
        return self

    @property
    def reward_clipping(self) -> bool | float:
        clip: bool | float = self.is_atari if self.clip_rewards is None else self.clip_rewards
        return clip

    @property
    def num_envs(self) -> int:
        return max(self.num_env_runners, 1) * self.num_envs_per_env_runner

    @property
    def steps_per_env(self) -> int:
        total = self.train_batch_size_per_learner * max(self.num_learners, 1)
        return math.ceil(total / self.num_envs)

    @property
    def iteration_length(self) -> int:
        return self.steps_per_env * self.num_envs

    @property
    def num_minibatches(self) -> int:
        if self.minibatch_size is None:
            return 4
        return math.ceil(self.train_batch_size_per_learner / self.minibatch_size)

    @property
    def updates_per_iteration(self) -> int:
        return self.num_epochs * self.num_minibatches

    def resolved(self, run_length: int | None = None) -> Self:
        """Settle what depends on the run: the seed, and the length of each schedule."""
        if self.env is None:
            raise InputError("`env` is required.")
        changes = with_lengths(self, run_length)
        if self.curriculum and not self.evaluation_interval:
            # The training return falls with each new task, so it cannot tell the best weights.
            changes["evaluation_interval"] = _CURRICULUM_EVALUATION_INTERVAL
        if self.curiosity:
            lengths = with_lengths(self.curiosity, run_length, "curiosity.")
            changes["curiosity"] = self.curiosity.model_copy(update=lengths)
        return super().resolved().model_copy(update=changes)


class PPOSettings(OnPolicySettings):
    clip_param: ScheduleOrOff = 0.2
    """How far the probability ratio may move from 1 and still earn more: a schedule, or null."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """A row with a negative advantage counts with a ratio of at most this."""
    ewma_decay: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """PPO-EWMA: stay near a moving mean of the weights, which decays so with each step."""
    entropy_coeff: Schedule = 0.0
    """The weight of the entropy bonus. Takes a schedule."""
    vf_loss_coeff: NonNegative = 0.5
    """The weight of the value loss."""
    value_loss: Literal["l2", "huber"] = "l2"
    """The squared error, or the Huber loss."""
    huber_delta: Positive = 1.0
    """The error beyond which the Huber loss is linear."""
    value_clip_range: Positive | None = None
    """Give the critic no credit for moving further than this from its old value."""
    vf_clip_param: Positive | None = None
    """As in RLlib, a cap on each row's value loss. A row above it gives no gradient."""
    use_kl_loss: bool = False
    """Add a penalty on the KL from the old policy, with a weight that adapts."""
    kl_coeff: NonNegative = 0.2
    """The penalty's weight at the start."""
    kl_target: Positive = 0.01
    """The weight grows by half after an update with twice this KL, and halves below half of it."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once an epoch's mean KL from the old policy exceeds this."""

    @property
    def updates_to_repay_compiling(self) -> float:
        if self.model.custom_encoder:
            return math.inf
        return (200_000 if self.model.is_recurrent else 40_000) + (60_000 if self.curiosity else 0)

    @model_validator(mode="after")
    def _options_are_on(self) -> Self:
        if self.value_loss != "huber" and not self.is_default("huber_delta"):
            raise ValueError("`huber_delta` has no effect without `value_loss: huber`.")
        is_held = self.clip_param is not None or self.use_kl_loss
        if self.ewma_decay and not is_held:
            raise ValueError("`ewma_decay` has no effect without `clip_param` or `use_kl_loss`.")
        for name in ("kl_coeff", "kl_target"):
            if not self.use_kl_loss and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_kl_loss`.")
        return self
