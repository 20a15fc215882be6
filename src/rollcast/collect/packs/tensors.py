"""Samples a pack's `TensorEnv`s. All members' envs and networks take a step in one call."""

import functools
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
            self.members[slot].sampling.recent.restore(self._windows.state(slot))

    def sample(self, batch: int, failures: dict[int, Exception]) -> None:
        self._follow_statistics()
        self._rollout, packed = self._roll_out()
        self._reader = reader = self._reader or self._stack.first.collector
        numbers, settings = reader.unpacked(packed.numpy(force=True)), self._first.settings
        for slot in self._working(failures).keys() & np.flatnonzero(reader.has_fault(numbers)):
            try:
                reader.raise_first_fault({name: each[slot] for name, each in numbers.items()})
            except (InputError, NonFiniteError) as error:
                failures[int(slot)] = error
        if self._windows:
            self._windows.add(numbers["episodes"], numbers["return"], numbers["length"])
            numbers["episodes"] = np.zeros(self._stack.size)  # so that no member gets them again
            if not (settings.normalize_observations or settings.normalize_rewards):
                return
        for slot in self._working(failures):
            self._add(slot, reader.stats_in({name: each[slot] for name, each in numbers.items()}))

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
            member.driver.progress.training_return = (
                means[slot] if means[slot] == means[slot] else None
            )


def _step(member: Member, carried: Tree) -> Any:
    collector = member.collector
    return collector.step(functools.partial(collector.choose, at_random=False), carried)


def _end(member: Member, grid: Tree, carried: Tree) -> Any:
    collector = member.collector
    summarize = functools.partial(collector.summarize, keeps_raw=member.sampling.keeps_raw)
    return collector.end(summarize, grid, carried)
