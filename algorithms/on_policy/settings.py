"""The settings of the on-policy loop: epochs of minibatches, GAE, Adam and curiosity."""

import math
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from rollcast.algorithms.dynamics.settings import CuriositySettings
from rollcast.settings.algorithm import KeyPaths
from rollcast.settings.base import Fraction, NonNegative, Positive, PositiveInt
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.schedules import Schedule, with_lengths


class OnPolicySettings(SamplingSettings):
    """Subclass this to give an algorithm settings of its own."""

    policy_keys: ClassVar[KeyPaths] = (("curiosity", "encoder", "path"),)
    consent_keys: ClassVar[KeyPaths] = (("curiosity", "encoder", "allow_code"),)
    checked_on_build: ClassVar[tuple[str, ...]] = ("curiosity",)
    merged_keys: ClassVar[tuple[str, ...]] = (*SamplingSettings.merged_keys, "curiosity")
    encoder_class: ClassVar[type | None] = None
    """The algorithm's default for `model.custom_encoder`."""

    minibatch_size: PositiveInt | None = None
    """Env steps per learner in one optimiser step. By default, a quarter of the batch."""
    num_epochs: PositiveInt = 4
    """The number of passes over each batch."""
    lambda_: Fraction = Field(default=0.95, alias="lambda")
    """GAE's λ, which trades bias (at 0) against variance (at 1)."""
    recompute_advantages: bool = False
    """Compute the advantages again before every epoch, with the updated critic."""
    normalize_advantages: bool = True
    """Standardise advantages over the whole batch, across learners."""
    lr: Schedule = 3e-4
    """Adam's learning rate. Takes a schedule."""
    adam_epsilon: Positive = 1e-5
    """The ε that Adam adds to its denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, as in AdamW. It acts on weight matrices, not on biases or scales."""
    grad_clip: Positive | None = 0.5
    """Clip the gradient to this global norm."""
    curiosity: CuriositySettings | None = None
    """Add a dynamics model's surprise to the reward. It also takes ForwardDynamics's `model`,
    `encoder` and `training` settings, except its batch size."""

    @classmethod
    def resolve_aliases(cls, values: dict[str, Any]) -> dict[str, Any]:
        model = values.get("model", {})
        if cls.encoder_class and isinstance(model, dict) and not model.get("custom_encoder"):
            values = values | {"model": model | {"custom_encoder": cls.encoder_class}}
        return super().resolve_aliases(values)

    @model_validator(mode="after")
    def _batch_fits(self) -> Self:
        if (self.minibatch_size or 0) > self.train_batch_size_per_learner:
            raise ValueError(
                f"`minibatch_size` ({self.minibatch_size}) is larger than "
                f"`train_batch_size_per_learner` ({self.train_batch_size_per_learner})."
            )
        if self.curiosity:
            self.curiosity.check_buffer(self.num_envs, self.num_learners)
        return self

    @property
    def num_minibatches(self) -> int:
        if self.minibatch_size is None:
            return 4
        return math.ceil(self.train_batch_size_per_learner / self.minibatch_size)

    @property
    def updates_per_iteration(self) -> int:
        return self.num_epochs * self.num_minibatches

    def resolved(self, run_length: int | None = None) -> Self:
        resolved = super().resolved(run_length)
        if not self.curiosity:
            return resolved
        lengths = with_lengths(self.curiosity, run_length, "curiosity.")
        return resolved.model_copy(update={"curiosity": self.curiosity.model_copy(update=lengths)})
