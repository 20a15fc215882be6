"""Vector envs, which step several envs together and return preprocessed observations."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.envs.groups import EnvGroup
from rollcast.envs.replayable import EpisodeEnd, ReplayableEnv, Transition
from rollcast.preprocessing.features import Features, stack_features
from rollcast.preprocessing.spaces import Array

Streams = Callable[[int], np.random.Generator]  # the random stream of the env at an index


class Endings(NamedTuple):
    """The episodes that a step has ended, in the order of their envs."""

    observations: Features  # their last ones, with a row for each
    tasks: Sequence[str | None] = ()  # this and `infos` are empty for envs that never have any
    infos: Sequence[dict[str, float]] = ()

    @classmethod
    def of(cls, ends: Sequence[EpisodeEnd]) -> "Endings":
        observations, tasks, infos = zip(*ends, strict=True)
        return cls(stack_features(observations), tasks, infos)


class Step(NamedTuple):
    observations: Features
    """An image may be a view of the env's own array, in the env's layout, until the next step."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where there was no transition: an env waited, or a native one spent it on a reset."""
    endings: Endings | None  # None if no episode has ended
    info: Sequence[Sequence[float]] | Array = ()
    """Each env's values of the `info_columns`, which are 0 where it is not `valid`."""


class VectorEnv(abc.ABC):
    kind: str  # a snapshot can be restored only into a vector env of the same kind
    num_envs: int
    info_columns: Sequence[str] = ()

    def set_task_probabilities(self, shares: Sequence[float]) -> None:
        """Set the probability with which each task is drawn for a new episode."""
        raise NotImplementedError(f"A {self.kind} env has no tasks.")

    @abc.abstractmethod
    def start(self, streams: Streams) -> Features: ...

    @abc.abstractmethod
    def step(self, actions: Array) -> Step: ...

    def step_only(self, actions: Array, active: Array) -> Step:
        """Step the `active` envs, while the others wait."""
        raise NotImplementedError(f"A {self.kind} env steps all its copies at once.")

    @abc.abstractmethod
    def snapshot(self) -> Any:
        """Return the envs' state as plain data and arrays, or None if it cannot be saved."""

    @abc.abstractmethod
    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        """Return the observations, and which envs continue their saved episode."""

    @abc.abstractmethod
    def close(self) -> None: ...


class SeparateEnvs(VectorEnv):
    """Separate instances of an env, each of which is reset in the step that ends its episode."""

    kind = "separate"

    def __init__(self, group: EnvGroup, info_columns: Sequence[str]) -> None:
        self.group, self.num_envs, self.info_columns = group, group.num_envs, info_columns
        self._all_valid = np.ones(self.num_envs, bool)

    def set_task_probabilities(self, shares: Sequence[float]) -> None:
        self.group.call(ReplayableEnv.set_task_probabilities, [shares] * self.num_envs)

    def start(self, streams: Streams) -> Features:
        return stack_features(
            self.group.call(ReplayableEnv.start, map(streams, range(self.num_envs)))
        )

    def step(self, actions: Array) -> Step:
        return self._joined(self.group.call(ReplayableEnv.step, actions), self._all_valid)

    def step_only(self, actions: Array, active: Array) -> Step:
        return self._joined(self.group.call(_step_or_wait, actions, active), active)

    @staticmethod
    def _joined(transitions: Sequence[Any], valid: Array) -> Step:
        observations, *columns, info, endings = zip(*transitions, strict=True)
        rewards, terminated, truncated = map(np.array, columns)
        ended = [ending for ending in endings if ending is not None]
        features, own = stack_features(observations), Endings.of(ended) if ended else None
        return Step(features, rewards, terminated, truncated, valid, own, info)

    def snapshot(self) -> Any:
        return self.group.call(ReplayableEnv.snapshot)

    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        observations, continued = zip(
            *self.group.call(ReplayableEnv.restore, snapshot), strict=True
        )
        return stack_features(observations), np.array(continued)

    def close(self) -> None:
        self.group.close()


def _step_or_wait(env: ReplayableEnv, action: Any, is_active: bool) -> Transition:
    return env.step(action) if is_active else env.wait()
