"""The settings that PPO adds to those of the on-policy loop."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.settings.base import NonNegative, Number, Positive
from rollcast.settings.schedules import Schedule, ScheduleOrOff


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
