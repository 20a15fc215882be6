"""The interface between a learner and what trains one policy on it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from rollcast.collect.rollout import Rollout
from rollcast.collect.sampling import Normalizers
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch
from rollcast.nn.weights import Weights
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.spaces import Array, Space


@dataclasses.dataclass(frozen=True)
class UpdateRequest:
    """The run's position before an update, which decides schedules and random streams."""

    seed: int
    iteration: int
    env_steps: int
    updates: int
    counters: dict[str, int]  # see `DriverState.counters`
    batch: int = 0  # how many updates of this iteration came before
    new_env_steps: int = 0  # that come with this update, on all learners together
    normalizers: dict[str, Normalizers] = dataclasses.field(default_factory=dict)
    lends_weights: bool = False  # have the learner return its own tensors, and no copy


class Trainer(Protocol):
    """Trains one policy's network on one learner. Every learner has its own copy."""

    network: Any

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Learn from one batch of steps. If that fails, leave the weights as they were.

        `rollout` is this learner's share of the new steps, or None if there are no env runners.
        The metrics that it returns must hold `num_updates`, and be the same on every learner. A
        dict among them is reported beside the policy's metrics, under its own key. If an iteration
        has several batches, the last one's metrics are reported, with the sum of `num_updates`.
        """

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the values to log for one minibatch. `total_loss` is the one to minimise."""

    def state(self) -> dict[str, Any]:
        """Return the state to save that is equal on all learners, such as the optimiser's."""

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        """Load these weights, and a result of `state()` if there is one."""

    def buffer_state(self) -> dict[str, Any] | None:
        """Return the experience that this learner keeps between updates, if it keeps any.

        Under `segments`, it may list checksums of further parts, which `read_segment` returns.
        """
        return None

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        """Restore the buffer. If `state` is None or does not fit, reset it and return a notice."""
        return None

    def read_segment(self, sha256: str) -> Array:
        """Return the bytes of one of the `segments` of the latest `buffer_state`."""
        raise KeyError(sha256)

    def load_segment(self, sha256: str, content: Array) -> None:
        """Take the next of the `segments` of the state that `load_buffer` got."""
        raise KeyError(sha256)

    def take_buffer(self, earlier: Any) -> str | None:
        """Go on with the buffer of the trainer that this one replaces, as `load_buffer` would."""
        state = earlier.buffer_state()
        return None if state is None else self.load_buffer(state)

    def gains_from_threads(self) -> bool:
        return runtime.gains_from_threads(self.network)


@dataclasses.dataclass(frozen=True)
class TrainerContext:
    policy_id: str
    settings: Any
    collectives: Collectives
    config: Any = None  # RLlib's `AlgorithmConfig`, for users' hooks that ask for it


@dataclasses.dataclass(frozen=True)
class TrainerSpec:
    """How a learner in any process builds one policy's network and trainer."""

    observation_space: Space
    action_space: Space
    build_network: Callable[[], nn.Module]
    build_trainer: Callable[[Any, TrainerContext], Trainer]
    """It is called with the network, which is already on the learner's device."""
    buffer_bytes: int = 0
    """The memory that each learner needs for this policy's replay buffers, once they are full."""
