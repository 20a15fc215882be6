"""Samples a pack's ordinary envs. Each member steps its own, and all networks act in one call."""

from collections.abc import Generator
from typing import Any

import numpy as np
from torch import Tensor

from rollcast import seeding
from rollcast.arrays import to_numpy
from rollcast.collect.acting import HostActing
from rollcast.collect.packs.base import Member, PackSampler, StackedRollout
from rollcast.collect.packs.joint import can_step_jointly, step_jointly
from rollcast.collect.rollout import Rollout
from rollcast.collect.stats import RolloutStats
from rollcast.errors import CannotPack, NonFiniteError
from rollcast.nn.inputs import to_tensor
from rollcast.optim.stack import Stack
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY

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
        self._rollouts, working = {}, self._working(failures)
        for member in working.values():  # whose own actor normalises the rollout
            own, drivers = member.actor.actor, member.sampling.actors[DEFAULT_POLICY]
            own.observation_stats, own.normalizer = drivers.observation_stats, drivers.normalizer
        if can_step_jointly([member.collector for member in working.values()]):
            self._step_jointly(working, batch, failures)
        else:
            self._step_in_turn(working, batch, failures)

    def _step_jointly(
        self, working: dict[int, Member], batch: int, failures: dict[int, Exception]
    ) -> None:
        slots, settings = np.array([*working]), self._first.settings
        shape = (settings.steps_per_env, settings.num_envs)
        noise = [own.actor.actor.head.noise(_rng(own, batch), shape) for own in working.values()]

        def choose(observations: Array, noise: Array) -> Array:
            self._give(slots, {VECTOR: observations, _NOISE: noise})
            return self._answers()[1].take(slots, 0)

        collectors = [member.collector for member in working.values()]
        results = step_jointly(collectors, np.stack(noise, 1), choose)
        for (slot, member), taken in zip(working.items(), results, strict=True):
            try:
                self._keep(slot, *member.collector.take_over(taken, member.sampling.keeps_raw))
            except NonFiniteError as error:
                failures[slot] = error

    def _step_in_turn(
        self, working: dict[int, Member], batch: int, failures: dict[int, Exception]
    ) -> None:
        running = {slot: self._collect(slot, batch) for slot in working}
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
            answers = list(zip(*self._answers(), strict=True))

    def _collect(self, slot: int, batch: int) -> Generator[None, tuple[Array, Array], None]:
        """Give each step's inputs, and wait for the outputs and the actions."""
        member, acting = self.members[slot], self._acting[slot]
        sampling, collector = member.sampling, member.collector
        collector.follow_level(sampling.curriculum_level)
        steps = collector.collecting(
            sampling.settings.steps_per_env, _rng(member, batch), keeps_raw=sampling.keeps_raw
        )
        env_actions = None
        while True:
            try:
                observations, rewards, noise, _ = steps.send(env_actions)
            except StopIteration as finished:
                self._keep(slot, *finished.value)
                return
            inputs = acting.inputs(observations, rewards)
            self._give(slot, inputs | {_NOISE: noise})
            env_actions = acting.take(inputs, *(yield))

    def _give(self, slots: int | Array, parts: Features) -> None:
        """Set the next step's inputs, of one slot or of several."""
        for key, part in parts.items():
            if key not in self._given:
                one = part if isinstance(slots, int) else part[0]
                self._given[key] = np.repeat(one[None], self._stack.size, 0)
            self._given[key][slots] = part

    def _answers(self) -> list[Array]:
        """Return all slots' outputs and actions."""
        given = {key: to_tensor(part, self._stack.device) for key, part in self._given.items()}
        return [to_numpy(each) for each in self._choose(given)]

    def _keep(self, slot: int, rollout: Rollout, stats: RolloutStats) -> None:
        if stats.env_steps < rollout.columns["valid"].size:
            raise CannotPack("its envs spend steps on resets")
        self._rollouts[slot] = rollout
        self.members[slot].sampling.add([stats])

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


def _rng(member: Member, batch: int) -> np.random.Generator:
    """Return the stream from which the member's own runner would draw that batch's noise."""
    position = (0, member.driver.first_batch + batch, False)
    return seeding.generator(member.sampling.settings.run_seed, seeding.Stream.ACTIONS, *position)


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
