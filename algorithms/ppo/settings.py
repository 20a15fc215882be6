"""The settings that PPO adds to those of the on-policy loop."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.algorithms.ppo.rllib_keys import RLLIB_ONLY
from rollcast.settings.algorithm import KeyPaths
from rollcast.settings.base import NonNegative, Number, Positive
from rollcast.settings.rllib_keys import CODE_KEYS
from rollcast.settings.schedules import Schedule, ScheduleOrOff

_SMALL_MINIBATCH = 2048  # rows. Above it, what compiling saves grows with the rows


class PPOSettings(OnPolicySettings):
    model_config = ConfigDict(extra="allow")  # for the keys in `RLLIB_ONLY`
    code_keys: ClassVar[KeyPaths] = (*OnPolicySettings.code_keys, *CODE_KEYS)
    rllib_config_builder: ClassVar[str] = "rollcast.rllib.stock.ppo:config_of"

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
    """Add a penalty on the KL from the old policy, with a weight that adapts. Giving `kl_coeff`
    or `kl_target` turns it on."""
    kl_coeff: NonNegative = 0.2
    """The initial weight of the KL penalty."""
    kl_target: Positive = 0.01
    """The KL penalty's weight grows by half if the KL exceeds twice this, and halves below half."""
    target_kl: Positive | None = None
    """Skip the remaining epochs once an epoch's mean KL from the old policy exceeds this."""
    desired_kl: ScheduleOrOff = None
    """Adapt the learning rate: divide it by 1.5 after an update whose mean KL exceeds twice this,
    and multiply it by 1.5 below half. It stays within 0.01 and 30 times `lr`. Takes a schedule."""

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*cls.names(), *RLLIB_ONLY]

    @classmethod
    def accepts(cls, key: str) -> bool:
        return key in RLLIB_ONLY or super().accepts(key)

    @classmethod
    def needs_rllib(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return those of `values` that only RLlib's own PPO can act on."""
        return {k: v for k, v in values.items() if k in RLLIB_ONLY and v != RLLIB_ONLY[k]}

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in values.items() if key not in RLLIB_ONLY}
        if own.get("kl_coeff", "kl_target" in own):
            own.setdefault("use_kl_loss", True)  # as it is in RLlib
        return super().resolve_aliases(own) | cls.needs_rllib(values)

    def resolved(self, run_length: int | None = None) -> Self:
        if self.env is None and "env_runner_cls" in self.rllib_values:  # it needs no env of ours
            with_env = self.model_copy(update={"env": ""}).resolved(run_length)
            return with_env.model_copy(update={"env": None})
        return super().resolved(run_length)

    @property
    def updates_to_repay_compiling(self) -> float:
        if self.model.custom_encoder or self.runs_on_rllib:
            return math.inf
        if self.model.is_recurrent:
            return 200_000 + (4_000 if self.curiosity else 0)
        rows = self.train_batch_size_per_learner / self.num_minibatches
        return math.ceil((6_000 if self.curiosity else 2_000) * min(_SMALL_MINIBATCH / rows, 1))

    @model_validator(mode="after")
    def _options_are_on(self) -> Self:
        if self.value_loss != "huber" and not self.is_default("huber_delta"):
            raise ValueError("`huber_delta` has no effect without `value_loss: huber`.")
        has_trust_region = self.clip_param is not None or self.use_kl_loss
        if self.ewma_decay and not has_trust_region:
            raise ValueError("`ewma_decay` has no effect without `clip_param` or `use_kl_loss`.")
        for name in ("kl_coeff", "kl_target"):
            if not self.use_kl_loss and self.kl_coeff and not self.is_default(name):
                raise ValueError(f"`{name}` has no effect without `use_kl_loss`.")
        return self
