"""The settings that PPO adds to those of the on-policy loop."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.settings.base import NonNegative, Number, Positive
from rollcast.settings.schedules import Schedule, ScheduleOrOff


class PPOSettings(OnPolicySettings):
    clip_param: ScheduleOrOff = 0.2
    """Clip the probability ratio to within this of 1. Takes a schedule, or null for no clipping."""
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    """Dual-clip PPO: cap the probability ratio at this where the advantage is negative."""
    ewma_decay: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """PPO-EWMA: clip against a moving average of the policy, with this decay per optimiser step."""
    entropy_coeff: Schedule = 0.0
    """The weight of the entropy bonus. Takes a schedule."""
    vf_loss_coeff: NonNegative = 0.5
    """The weight of the value loss."""
    value_loss: Literal["l2", "huber"] = "l2"
    """The critic's loss: `l2` is the squared error, and `huber` the Huber loss."""
    huber_delta: Positive = 1.0
    """The error beyond which the Huber loss is linear."""
    value_clip_range: Positive | None = None
    """Clip each value prediction to within this of its old value, like SB3's `clip_range_vf`."""
    vf_clip_param: Positive | None = None
    """As in RLlib, a cap on each step's value loss. A step above it gives no gradient."""
    use_kl_loss: bool = False
    """Add a penalty on the KL from the old policy, with a weight that adapts."""
    kl_coeff: NonNegative = 0.2
    """The initial weight of the KL penalty."""
    kl_target: Positive = 0.01
    """The KL penalty's weight grows by half if the KL exceeds twice this, and halves below half."""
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
        has_trust_region = self.clip_param is not None or self.use_kl_loss
        if self.ewma_decay and not has_trust_region:
            raise ValueError("`ewma_decay` has no effect without `clip_param` or `use_kl_loss`.")
        for name in ("kl_coeff", "kl_target"):
            if not self.use_kl_loss and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_kl_loss`.")
        return self
