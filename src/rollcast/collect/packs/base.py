"""A pack's members, what an iteration gives for them, and the interface of their sampler."""

import abc
import collections
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rollcast import metrics
from rollcast.collect.rollout import Rollout
from rollcast.collect.sampling import Sampling
from rollcast.nn.inputs import to_tensor
from rollcast.optim.stack import Stack
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.normalizer import Normalizer
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.storage.history import Row, flatten

StackedRollout = tuple[Features, dict[str, Tensor], Features]
"""The parts of a `Rollout`, with an axis of slots in front. `tail_obs` has a row for every step."""


@dataclasses.dataclass
class Member:
    """One trial's own objects."""

    driver: Any
    trainer: Any
    sampling: Any = None  # this and the rest are None if it learns from a dataset alone
    collector: Any = None
    actor: Any = None  # a `TensorActor` of the trainer's network

    def streams(self, batch: int = 0) -> tuple[np.random.Generator, int]:
        """Return the generator and torch's seed that the update would have alone."""
        driver = self.driver
        learner, number = driver.learners.group[0], driver.first_batch + batch
        streams: tuple[np.random.Generator, int] = learner.streams(driver.settings.run_seed, number)
        return streams


class PackResult(NamedTuple):
    """An iteration's metrics, under the keys of a trial's history. They may be NaN."""

    columns: dict[str, Array]
    """Each has a value for every slot, which means nothing where the slot is empty."""
    others: dict[int, Row]
    """By slot, the metrics that were worked out for each member by itself."""
    failures: dict[int, Exception]
    """The members that have no result, and must leave. After `CannotPack`, one can go on alone
    from its latest checkpoint."""

    def rows(self) -> dict[int, Row]:
        """Return each slot's metrics, with None for what is not finite."""
        columns = []
        for column in self.columns.values():
            is_finite = np.isfinite(column)
            own = column if is_finite.all() else np.where(is_finite, column, np.array(None))
            columns.append(own.tolist())
        keys = list(self.columns)
        rows = collections.defaultdict[int, Row](dict)
        for slot, values in enumerate(zip(*columns, strict=True)):
            rows[slot] = dict(zip(keys, values, strict=True))
        for slot, others in self.others.items():
            rows[slot] |= others
        return rows

    def add(self, slot: int, values: dict[str, Any], prefix: str = "") -> None:
        self.others.setdefault(slot, {}).update(flatten(values, prefix))


class PackSampler(abc.ABC):
    """Every step of its envs is a transition, so all members' rollouts have one shape."""

    def __init__(self, stack: Stack[Member]) -> None:
        self._stack, self.members = stack, stack.members
        self._statistics: Tensor | None = None
        self._episodes_before: dict[int, int] = {}

    def join(self, slot: int) -> None:
        self._episodes_before[slot] = self.members[slot].sampling.recent.lifetime_count

    def sync(self, slot: int) -> None:
        """Bring the member's `sampling` up to date."""

    @abc.abstractmethod
    def sample(self, batch: int, failures: dict[int, Exception]) -> None:
        """Take the iteration's `batch`th rollout of each member that has not failed."""

    @abc.abstractmethod
    def stacked(self) -> StackedRollout:
        """Return the latest rollouts together, on the device."""

    @abc.abstractmethod
    def rollout_of(self, slot: int) -> Rollout: ...

    def report(self, result: PackResult) -> None:
        """Add the `env_runners` metrics of episodes, and set each member's `training_return`."""
        for slot, member in self._working(result.failures).items():
            sampling, count = member.sampling, member.sampling.recent.lifetime_count
            own = sampling.metrics() | {
                "num_episodes": count - self._episodes_before[slot],
                "num_episodes_lifetime": count,
            }
            self._episodes_before[slot], mean = count, own["episode_return_mean"]
            member.driver.progress.training_return = None if math.isnan(mean) else mean
            result.add(slot, own, metrics.ENV_RUNNERS)

    def _working(self, failures: dict[int, Exception]) -> dict[int, Member]:
        return {slot: own for slot, own in self.members.items() if slot not in failures}

    def _follow_statistics(self) -> None:
        """Give the networks each member's observation statistics, in one copy."""
        if not self._first.settings.normalize_observations:
            return
        if self._statistics is None:
            self._statistics = self._stack.rows_of(lambda member: member.actor.statistics)
        actors = [member.sampling.actors[DEFAULT_POLICY] for member in self.members.values()]
        stats = RunningMeanStd.stack([actor.observation_stats for actor in actors])
        mean, deviation, _ = Normalizer.of(actors[0].spec, actors[0].read, stats)
        table = np.ones((self._stack.size, 2, mean.shape[1]), np.float32)
        table[[*self.members]] = np.stack([mean, deviation], 1)
        self._statistics[:, :2].copy_(to_tensor(table, self._stack.device))  # the limits stay

    @property
    def _first(self) -> Sampling:
        """Any member's, for the settings that all have in common."""
        sampling: Sampling = next(iter(self.members.values())).sampling
        return sampling
