"""The settings that DQN adds to those of the off-policy loop, and its own defaults."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollcast.algorithms.off_policy.settings import (
    BufferType,
    OffPolicySettings,
    ReplayBufferSettings,
)
from rollcast.settings.base import Count, Number, Positive, PositiveInt
from rollcast.settings.schedules import Ramp, Schedule


class DQNBufferSettings(ReplayBufferSettings):
    type: BufferType = "PrioritizedEpisodeReplayBuffer"
    """Whether steps are drawn uniformly, or more often the larger their TD error was."""
    capacity: PositiveInt = 100_000
    """The number of observations that all learners hold together: one for each step, and one more
    for each episode. By default it is at least 256 for each env."""


class DQNSettings(OffPolicySettings):
    fixed: ClassVar[dict[str, object]] = OffPolicySettings.fixed | {"noisy": False, "num_atoms": 1}
    own_sections: ClassVar[dict[str, list[str]]] = OffPolicySettings.own_sections | {
        "model": ["dueling"]
    }

    replay_buffer_config: DQNBufferSettings = Field(default_factory=DQNBufferSettings)
    """The settings of the replay buffer."""
    train_batch_size_per_learner: PositiveInt = 64
    """The transitions that each learner draws for one update."""
    updates_per_env_step: Positive = 0.25
    """The update ratio. RLlib's `training_intensity` is this times the batch size."""
    tau: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """The share of the way that the target network moves towards the trained one. 1 copies it."""
    target_network_update_freq: Count = 500
    """The env steps between two such moves. With 0, there is one after every update."""
    grad_clip: Positive | None = 10.0
    """Clip the gradient to this global norm."""
    lr: Schedule = 5e-4
    """Adam's learning rate. Takes a schedule."""
    epsilon: Schedule = Field(default_factory=lambda: [[0, 1.0], [10_000, 0.05]])
    """The chance that a step in training takes a random legal action. Takes a schedule."""
    double_q: bool = True
    """Choose the next action with the trained network, and value it with the target network."""
    dueling: bool = True
    """Have the network output a value, and each action's advantage over it."""
    td_error_loss_fn: Literal["huber", "mse"] = "huber"
    """The loss on the TD error: the Huber loss, which is linear beyond 1, or half its square."""

    @classmethod
    def defaults_for(cls, stretch: float) -> dict[str, Any]:
        usual = cls.model_fields["epsilon"].get_default(call_default_factory=True)
        if isinstance(usual, list):  # a subclass may have another kind of schedule
            usual = [[math.ceil(steps * stretch), value] for steps, value in usual]
        return super().defaults_for(stretch) | {"epsilon": usual}

    @model_validator(mode="after")
    def _epsilon_is_a_probability(self) -> Self:
        given = self.epsilon
        points = [[0, given.start], [0, given.end]] if isinstance(given, Ramp) else given
        values = [value for _, value in points] if isinstance(points, list) else [points]
        if max(values) > 1:
            raise ValueError(f"`epsilon` is a probability, so it cannot be {max(values):g}.")
        return self
