"""The settings of the on-policy loop, and those that PPO adds."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollcast.errors import InputError
from rollcast.settings import sections, spellings
from rollcast.settings.algorithm import AlgorithmSettings, Clock
from rollcast.settings.base import Fraction, NonNegative, Positive, PositiveInt
from rollcast.settings.schedules import SCHEDULED, Ramp, Schedule


class OnPolicySettings(
    AlgorithmSettings,
    sections.ReportingSettings,
    sections.RunnerSettings,
    sections.NetworkSettings,
    sections.PreprocessingSettings,
    sections.EnvironmentSettings,
):
    """Subclass this to give an algorithm settings of its own."""

    clock: ClassVar[Clock] = "env_steps"
    aliases: ClassVar[spellings.Aliases] = spellings.ON_POLICY_ALIASES
    fixed: ClassVar[dict[str, object]] = spellings.ON_POLICY_FIXED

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
        return self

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

    def schedules(self) -> dict[str, Schedule]:
        fields = type(self).model_fields
        return {name: getattr(self, name) for name in fields if SCHEDULED in fields[name].metadata}

    def resolved(self, run_length: int | None = None) -> Self:
        """Settle what depends on the run: the seed, and the length of each schedule."""
        if self.env is None:
            raise InputError("`env` is required.")
        changes: dict[str, Any] = {}
        for name, schedule in self.schedules().items():
            if isinstance(schedule, Ramp) and schedule.env_steps is None:
                if run_length is None:
                    raise InputError(
                        f"The schedule of `{name}` has no length. Give it `env_steps`, or set "
                        "`stop.env_steps` in the experiment."
                    )
                changes[name] = schedule.replace(env_steps=run_length)
        return super().resolved().model_copy(update=changes)


class PPOSettings(OnPolicySettings):
    clip_param: Schedule = 0.2
    """How far the probability ratio may move from 1 and still earn more. Takes a schedule."""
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

    @model_validator(mode="after")
    def _options_are_on(self) -> Self:
        if self.value_loss != "huber" and not self.is_default("huber_delta"):
            raise ValueError("`huber_delta` has no effect without `value_loss: huber`.")
        for name in ("kl_coeff", "kl_target"):
            if not self.use_kl_loss and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_kl_loss`.")
        return self
