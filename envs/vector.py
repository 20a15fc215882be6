"""Several envs stepped together, giving flattened observations."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.envs.replayable import ReplayableEnv
from rollcast.policy.spaces import Array

Streams = Callable[[int], np.random.Generator]  # the random stream of the env at an index


class Step(NamedTuple):
    observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where a native env spent this step on a reset, which is no transition."""
    final_observations: Sequence[Array] | Array
    """The last observation of each episode that has just ended, in the order of the envs."""


class VectorEnv(abc.ABC):
    kind: str  # snapshots of one kind fit each other
    num_envs: int

    @abc.abstractmethod
    def start(self, streams: Streams) -> Array: ...

    @abc.abstractmethod
    def step(self, actions: Array) -> Step: ...

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """Plain data and arrays, or None if the state is out of reach."""

    @abc.abstractmethod
    def restore(self, snapshot: Any) -> tuple[Array, Array]:
        """Return the observations, and which envs continue their saved episode."""

    @abc.abstractmethod
    def close(self) -> None: ...


class SeparateEnvs(VectorEnv):
    """Ordinary envs, each reset in the step that ends its episode."""

    kind = "separate"

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self._all_valid = np.ones(num_envs, bool)

    @abc.abstractmethod
    def _call(self, method: str, *arguments: Iterable[Any]) -> list[Any]:
        """Call a method of `ReplayableEnv` on every env, as `map` would."""

    def start(self, streams: Streams) -> Array:
        return np.array(self._call("start", map(streams, range(self.num_envs))))

    def step(self, actions: Array) -> Step:
        *columns, finals = zip(*self._call("step", actions), strict=True)
        observations, rewards, terminated, truncated = map(np.array, columns)
        ended = [final for final in finals if final is not None]
        return Step(observations, rewards, terminated, truncated, self._all_valid, ended)

    def snapshot(self) -> Any:
        return self._call("snapshot")

    def restore(self, snapshot: Any) -> tuple[Array, Array]:
        observations, continued = zip(*self._call("restore", snapshot), strict=True)
        return np.array(observations), np.array(continued)


class InProcessEnvs(SeparateEnvs):
    def __init__(self, envs: list[ReplayableEnv]) -> None:
        super().__init__(len(envs))
        self.envs = envs

    def _call(self, method: str, *arguments: Iterable[Any]) -> list[Any]:
        call = getattr(ReplayableEnv, method)
        return [call(*row) for row in zip(self.envs, *arguments, strict=True)]

    def close(self) -> None:
        self._call("close")
