"""The base class of an env that is written as pure functions of tensors."""

import abc
from typing import Any

from rollcast.preprocessing.spaces import Space
from rollcast.random_streams import Random


class TensorEnv(abc.ABC):
    """Many copies of an env, as functions from tensors to tensors with a row for each copy.

    A state is a tensor, or a dict of them. The methods change neither it nor `self`, read no
    tensor's value, and draw only from `random`. Rollcast then adds resets and the time limit,
    compiles the env together with the policy, and saves its state.
    """

    observation_space: Space
    """The observations of one copy. An action mask is its `action_mask` entry."""
    action_space: Space
    max_episode_steps: int | None = None

    @abc.abstractmethod
    def reset(self, random: Random) -> Any:
        """Return first states. `random.uniform(4)` gives four numbers for each copy."""

    @abc.abstractmethod
    def step(self, state: Any, actions: Any, random: Random) -> tuple[Any, ...]:
        """Return the next state, the rewards, which episodes have terminated, and optionally a
        dict `info` with a number for each copy under each key."""

    def observe(self, state: Any) -> Any:
        """Return the observations of a state, which by default are the state itself."""
        return state
