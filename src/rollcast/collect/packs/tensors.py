"""Samples a pack's `TensorEnv`s. All members' envs and networks take a step in one call."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from rollcast import metrics
from rollcast.collect.packs.base import Member, PackResult, PackSampler, StackedRollout
from rollcast.collect.packs.windows import EpisodeWindows
from rollcast.collect.rollout import Rollout
from rollcast.collect.tensor_collector import TensorCollector, Tree
from rollcast.errors import InputError, NonFiniteError
from rollcast.optim.accelerate import captured
from rollcast.optim.nested import Nested
from rollcast.optim.stack import Stack
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY


class TensorPackSampler(PackSampler):
    def __init__(self, stack: Stack[Member]) -> None:
        super().__init__(stack)
        self._begin = stack.batched(lambda own: own.collector.begin(), "The env", fuses=False)
        self._step = stack.batched(_step, "The env with the policy")
        self._end = stack.batched(_end, "The rollout", fuses=stack.device.type == "cuda")
        self._roll_out: Any = self._steps
        if stack.is_fused:
            name = "The pack's rollout"
            self._roll_out = Nested(self._steps, lambda flat: captured(flat, stack.device, name))
        self._windows: EpisodeWindows | None = None  # unless episodes have `info_metrics`
        self._reader: TensorCollector | None = None

    def join(self, slot: int) -> None:
        super().join(slot)
        member = self.members[slot]
        member.collector.actor, settings = member.actor, member.sampling.settings
        if not settings.info_metrics:
            width = settings.metrics_num_episodes_for_smoothing
            self._windows = self._windows or EpisodeWindows(self._stack.size, width)
            self._windows.load(slot, member.sampling.recent.state())

    def sync(self, slot: int) -> None:
        if self._windows:
            sampling = self.members[slot].sampling
            sampling.recent.restore(self._windows.state(slot))
            if sampling.settings.normalize_observations:
                actor = sampling.actors[DEFAULT_POLICY]
                actor.set_observation_stats(actor.observation_stats)

    def sample(self, batch: int, failures: dict[int, Exception]) -> None:
        self._follow_statistics()
        self._rollout, packed = self._roll_out()
        self._reader = reader = self._reader or self._stack.first.collector
        numbers = reader.unpacked(packed.numpy(force=True))
        faulty = np.flatnonzero(reader.has_fault(numbers)).tolist()
        for slot in self._working(failures).keys() & faulty:
            try:
                reader.raise_first_fault({name: each[slot] for name, each in numbers.items()})
            except (InputError, NonFiniteError) as error:
                failures[slot] = error
        working = self._working(failures)
        if self._windows:
            self._windows.add(numbers["episodes"], numbers["return"], numbers["length"])
            self._add_moments(working, numbers)
            return
        for slot, member in working.items():
            member.sampling.add([reader.stats_in({k: each[slot] for k, each in numbers.items()})])

    def _add_moments(self, working: dict[int, Member], numbers: dict[str, Array]) -> None:
        """Merge the rollouts into the members' normalisers, all at once."""

        def merged(name: str, before: list[RunningMeanStd]) -> list[RunningMeanStd]:
            moments, steps = numbers[name][[*working]], int(numbers["steps"][next(iter(working))])
            added = RunningMeanStd(steps, moments[:, 0], moments[:, 1])
            return (RunningMeanStd.stack(before) + added).unstack()

        if working and "observations" in numbers:
            actors = [member.sampling.actors[DEFAULT_POLICY] for member in working.values()]
            after = merged("observations", [actor.observation_stats for actor in actors])
            for actor, stats in zip(actors, after, strict=True):
                actor.observation_stats = stats  # its normaliser follows in `sync`
        if working and "returns" in numbers:
            returns = [member.sampling.return_stats for member in working.values()]
            after = merged("returns", [each[DEFAULT_POLICY] for each in returns])
            for each, stats in zip(returns, after, strict=True):
                each[DEFAULT_POLICY] = stats

    def _steps(self) -> Any:
        carried, rows = self._begin(), []
        for _ in range(self._first.settings.steps_per_env):
            carried, row = self._step(carried)
            rows.append(row)
        return self._end(tree_map(lambda *parts: torch.stack(parts, 1), *rows), carried)

    def stacked(self) -> StackedRollout:
        rollout: StackedRollout = self._rollout
        return rollout

    def rollout_of(self, slot: int) -> Rollout:
        obs, columns, tail_obs = tree_map(lambda part: part[slot], self._rollout)
        return Rollout(obs, columns, tail_obs, is_full=True)

    def report(self, result: PackResult) -> None:
        if not self._windows:
            super().report(result)
            return
        own = self._windows.metrics()
        result.columns.update({metrics.ENV_RUNNERS + key: each for key, each in own.items()})
        means = own["episode_return_mean"].tolist()
        for slot, member in self.members.items():
            mean = means[slot]
            member.driver.progress.training_return = None if math.isnan(mean) else mean


def _step(member: Member, carried: Tree) -> Any:
    collector = member.collector
    return collector.step(functools.partial(collector.choose, at_random=False), carried)


def _end(member: Member, grid: Tree, carried: Tree) -> Any:
    collector = member.collector
    summarize = functools.partial(collector.summarize, keeps_raw=member.sampling.keeps_raw)
    return collector.end(summarize, grid, carried)
