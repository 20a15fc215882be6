"""Samples a pack's ordinary envs. Each member steps its own, and all networks act in one call."""

from collections.abc import Generator
from typing import Any

import numpy as np
from torch import Tensor

from rollcast import seeding
from rollcast.arrays import to_numpy
from rollcast.collect.acting import HostActing
from rollcast.collect.packs.base import Member, PackSampler, StackedRollout
from rollcast.collect.rollout import Rollout
from rollcast.errors import CannotPack
from rollcast.nn.inputs import to_tensor
from rollcast.optim.stack import Stack
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.spaces import Array

_NOISE = "noise"


class HostPackSampler(PackSampler):
    def __init__(self, stack: Stack[Member]) -> None:
        super().__init__(stack)
        self._choose = stack.batched(_choose, "Acting")
        self._given: dict[str, Array] = {}  # [slot, env, ...], valid in empty slots too
        self._acting: dict[int, HostActing] = {}
        self._rollouts: dict[int, Rollout] = {}

    def join(self, slot: int) -> None:
        super().join(slot)
        member = self.members[slot]
        self._acting[slot] = member.collector.act_on_host(member.actor.actor)

    def sample(self, batch: int, failures: dict[int, Exception]) -> None:
        self._follow_statistics()
        self._rollouts = {}
        running = {slot: self._collect(slot, batch) for slot in self._working(failures)}
        answers: Any = dict.fromkeys(running)
        while True:
            for slot, steps in list(running.items()):
                try:
                    steps.send(answers[slot])
                except StopIteration:
                    del running[slot]
                except Exception as error:
                    failures[slot] = error
                    del running[slot]
            if not running:
                return
            given = {key: to_tensor(part, self._stack.device) for key, part in self._given.items()}
            answers = list(zip(*map(to_numpy, self._choose(given)), strict=True))

    def _collect(self, slot: int, batch: int) -> Generator[None, tuple[Array, Array], None]:
        """Write each step's inputs into `_given`, and wait for the outputs and the actions."""
        member, acting = self.members[slot], self._acting[slot]
        sampling, settings, collector = member.sampling, member.sampling.settings, member.collector
        position = (0, member.driver.first_batch + batch, False)
        rng = seeding.generator(settings.run_seed, seeding.Stream.ACTIONS, *position)
        collector.follow_level(sampling.curriculum_level)
        steps = collector.collecting(settings.steps_per_env, rng, keeps_raw=sampling.keeps_raw)
        env_actions = None
        while True:
            try:
                observations, rewards, noise, _ = steps.send(env_actions)
            except StopIteration as finished:
                rollout, stats = finished.value
                break
            inputs = acting.inputs(observations, rewards)
            if not self._given:
                self._given = {
                    key: np.repeat(part[None], self._stack.size, 0)
                    for key, part in (inputs | {_NOISE: noise}).items()
                }
            for key, part in inputs.items():
                self._given[key][slot] = part
            self._given[_NOISE][slot] = noise
            env_actions = acting.take(inputs, *(yield))
        if stats.env_steps < rollout.columns["valid"].size:
            raise CannotPack("its envs spend steps on resets")
        self._rollouts[slot] = rollout
        self._add(slot, stats)

    def rollout_of(self, slot: int) -> Rollout:
        return self._rollouts[slot]

    def stacked(self) -> StackedRollout:
        own = {slot: _with_all_tails(rollout) for slot, rollout in self._rollouts.items()}
        spare = next(iter(own.values()))
        rows = [own.get(slot, spare) for slot in range(self._stack.size)]
        obs, columns, tail_obs = (
            {
                key: to_tensor(np.array([row[key] for row in part]), self._stack.device)
                for key in part[0]
            }
            for part in zip(*rows, strict=True)
        )
        return obs, columns, tail_obs


def _choose(member: Member, given: Features) -> tuple[Tensor, Tensor]:
    inputs = {key: part for key, part in given.items() if key != _NOISE}
    outputs, _, actions = member.actor.choose(inputs, given[_NOISE])
    return outputs, actions


def _with_all_tails(rollout: Rollout) -> tuple[Features, Features, Features]:
    """Give `tail_obs` a row for every step. A number that varied would change others' rounding."""
    tail = rollout.columns["tail"]
    places = np.where(tail >= 0, np.arange(tail.size).reshape(tail.shape), -1)
    tail_obs = {key: part.take(tail.ravel(), 0) for key, part in rollout.tail_obs.items()}
    return rollout.obs, rollout.columns | {"tail": places}, tail_obs
