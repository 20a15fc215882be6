"""The off-policy update for a pack: `OffPolicyTrainer`'s own functions, for all members at once."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast import metrics
from rollcast.algorithms.off_policy.experience import Columns, map_columns
from rollcast.algorithms.off_policy.feeds import UPDATES_PER_BLOCK
from rollcast.algorithms.off_policy.pack_feeds import Failures, Order, PackFeed, feed_for_pack
from rollcast.algorithms.off_policy.pack_held_out import HeldOutLosses
from rollcast.algorithms.off_policy.pack_rounds import Cohort, Round, rounds
from rollcast.algorithms.off_policy.trainer import OffPolicyTrainer
from rollcast.arrays import to_numpy
from rollcast.collect.packs.base import Member, PackResult
from rollcast.engine.driver import Driver
from rollcast.engine.pack import Pack, is_users
from rollcast.engine.trainer import UpdateRequest
from rollcast.errors import NonFiniteError
from rollcast.nn import runtime
from rollcast.nn.inputs import to_tensor
from rollcast.optim.accelerate import captured
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY

_Due = frozenset[str]
_OfSlots = Callable[[Tensor], Tensor]
_Steps = dict[_Due, list[tuple[Tensor, Array]]]  # each round's results, and which slots took it


class OffPolicyPack(Pack):
    """An iteration has turns, as it has alone: a rollout, and then the updates that are due."""

    same_for_all: ClassVar[tuple[str, ...]] = (
        *("updates_per_env_step", "offline_fraction", "clip_rewards"),
    )
    """Floats that decide a shape, or with which members would wait for each other."""
    may_differ: ClassVar[tuple[str, ...]] = (
        *("target_network_update_freq", "num_steps_sampled_before_learning_starts"),
        "initial_alpha",
    )
    """Numbers that may differ between members, beside the floats that can change mid-run."""
    shortest_iteration: ClassVar[dict[str, int]] = {
        "num_steps_sampled_before_learning_starts": 0,
        "min_sample_timesteps_per_iteration": 0,
        "min_train_timesteps_per_iteration": 0,
    }
    """Those of these settings that an algorithm has bring it soonest to its first update."""

    _feed: PackFeed

    def __init__(self, size: int, device: torch.device, is_fused: bool) -> None:
        super().__init__(size, device, is_fused)
        plain = functools.partial(self.stack.batched, fuses=False)
        self._step_of = functools.cache(self._build_step)
        name = "Moving the targets"
        self._move = self._captured(self.stack.batched(_move, name, device.type == "cuda"), name)
        self._flush = plain(_flush, "Adam")
        self._adapt = plain(_adapt, "`after_update`")
        self._held_out = HeldOutLosses(self.stack)
        self._slots = torch.arange(size, device=device)

    @classmethod
    def why_not(cls, driver: Driver) -> str | None:
        if reason := super().why_not(driver):
            return reason
        trainer = driver.learners.group[0].trainers[DEFAULT_POLICY]
        assert isinstance(trainer, OffPolicyTrainer)
        return None if trainer.experience.draws_by_key else "an earlier release began it"

    def _adopt(self, slot: int) -> None:
        experience = self.members[slot].trainer.experience
        if not hasattr(self, "_feed"):
            self._feed = feed_for_pack(experience, self.size, self.device, self.stack.is_fused)
        self._feed.join(slot, experience)
        self._held_out.join(slot, self.members[slot])

    def sync(self, slot: int) -> None:
        super().sync(slot)
        if slot in self.members:
            self._feed.sync(slot)

    def leave(self, slot: int) -> None:
        super().leave(slot)
        if hasattr(self, "_feed"):
            self._feed.leave(slot)

    def _iterate(self, env_steps: Array, result: PackResult) -> None:
        settings, failures = self.stack.first.driver.settings, result.failures
        new_steps = settings.steps_per_iteration
        if self.sampler:
            new_steps = settings.steps_per_env * settings.num_envs
        updates_before, timers = (
            self._counter("updates"),
            collections.defaultdict[str, float](float),
        )
        for batch in range(settings.batches_per_iteration):
            if self.sampler:
                started = time.perf_counter()
                self.sampler.sample(batch, failures)
                timers["env_runner_sampling_timer"] += time.perf_counter() - started
            if not self._working(failures):
                return
            started = time.perf_counter()
            own = self._take_turn(batch, env_steps, new_steps, failures)
            if not self._working(failures):
                return
            env_steps = self._counter("env_steps")
            timers["learner_update_timer"] += time.perf_counter() - started

        result.columns.update({f"timers/{k}": np.full(self.size, v) for k, v in timers.items()})
        result.columns[metrics.LEARNER + "num_updates"] = self._counter("updates") - updates_before
        last: Mapping[int, float]
        if self.sampler:
            self.sampler.report(result)
            name, last = "replay_buffer_size", self._feed.lengths()
        else:
            name, last = metrics.HELD_OUT_LOSS, self._held_out.by_slot()
        for slot in self._working(failures):
            values = own[slot] | ({name: last[slot]} if slot in last else {})
            result.add(slot, values, metrics.LEARNER)
            result.add(slot, self.members[slot].driver.state.after_update({DEFAULT_POLICY: values}))

    def _take_turn(
        self, batch: int, env_steps: Array, new_steps: int, failures: Failures
    ) -> dict[int, dict[str, float]]:
        """Do what each trainer's `update` would. In the last turn, return their metrics."""
        orders, cohorts = {}, dict[Hashable, tuple[Cohort, int]]()
        for slot in self._working(failures):
            member = self.members[slot]
            driver, trainer, progress = member.driver, member.trainer, member.driver.progress
            position = (progress.iterations, int(env_steps[slot]), progress.updates)
            request = UpdateRequest(driver.settings.run_seed, *position, {}, batch, new_steps)
            progress.env_steps += new_steps
            if not (count := trainer.begin(request)):
                continue
            progress.updates += count
            scales = trainer.experience.scales(driver.state.normalizers()[DEFAULT_POLICY])
            orders[slot] = Order(count, scales, member.streams(batch)[0])
            if (key := (count, position, trainer.pace())) not in cohorts:
                cohorts[key] = (
                    Cohort([], [*trainer.plan(count, request)]),
                    trainer._targets.moved_at,
                )
            cohort, trainer._targets.moved_at = cohorts[key]
            cohort.slots.append(slot)
        if self.sampler:
            self._feed.add(self.sampler, new_steps, failures)
        if orders:
            self._feed.begin(orders)
            self._learn([cohort for cohort, _ in cohorts.values()], failures)
        return self._after_update(batch, self._follow_schedules(env_steps + new_steps), failures)

    def _learn(self, cohorts: list[Cohort], failures: Failures) -> None:
        steps: _Steps = collections.defaultdict(list)
        for first in range(0, max(len(own.updates) for own in cohorts), UPDATES_PER_BLOCK):
            self._feed.draw(first, failures)
            if not self._feed.block or not self._working(failures):
                return
            rest = ((own.slots, own.updates[first : first + UPDATES_PER_BLOCK]) for own in cohorts)
            with self._learning(), runtime.onednn_on_amd(self.device == runtime.CPU):
                self._take_block([Cohort(slots, own) for slots, own in rest if own], steps)
            if self._feed.is_prioritized:
                self._feed.set_priorities()
        self._feed.end(failures)
        if self._working(failures):
            self._count_results(steps, failures)

    def _take_block(self, cohorts: list[Cohort], steps: _Steps) -> None:
        positions, taus = np.zeros(self.size, int), np.zeros(self.size, np.float32)
        for slots, updates in cohorts:
            positions[slots] = updates[0].env_steps
        for slot, member in self.members.items():
            taus[slot] = member.trainer._targets.tau
        self._follow_schedules(positions)
        planned = [*rounds(cohorts)]
        places, moves, flushes = self._tables(cohorts, planned)
        given = [to_tensor(each, self.device) for each in (places, moves * taus, flushes)]
        for _, group in itertools.groupby(enumerate(planned), lambda pair: pair[1].places.keys()):
            numbers = [number for number, _ in group]
            is_taking = places[numbers[0]] < UPDATES_PER_BLOCK
            with self.stack.holding([slot for slot in self.members if not is_taking[slot]]):
                for number in numbers:
                    if due := planned[number].due:
                        steps[due].append((self._step_of(due)(given[0][number]), is_taking))
                    if moves[number].any():
                        self._move(given[1][number])
                    if flushes[number].any():
                        self._flush(given[2][number])

    def _tables(self, cohorts: list[Cohort], planned: list[Round]) -> tuple[Array, Array, Array]:
        """Return as [round, slot] the place in the block, and whether to move and to flush."""
        table = np.zeros((3, len(planned), len(cohorts) + 1), np.int64)
        table[0] = UPDATES_PER_BLOCK
        for number, (_, places) in enumerate(planned):
            for index, place in places.items():
                update = cohorts[index].updates[place]
                table[:, number, index] = place, update.moves_targets, update.flushes
        of_slot = np.full(self.size, len(cohorts))
        for index, cohort in enumerate(cohorts):
            of_slot[cohort.slots] = index
        table = table.take(of_slot, 2)
        return table[0], table[1] > 0, table[2] > 0

    def _build_step(self, due: _Due) -> _OfSlots:
        batched, feed = self.stack.batched(functools.partial(_step, due), "The loss"), self._feed

        def step(places: Tensor) -> Tensor:
            both: tuple[Tensor, Tensor] = batched(feed.block, places)
            results, errors = both
            if feed.is_prioritized:
                feed.errors[self._slots, places] = errors
            return results

        return self._captured(step, "The pack's update")

    def _captured(self, function: _OfSlots, name: str) -> _OfSlots:
        return captured(function, self.device, name) if self.stack.is_fused else function

    def _count_results(self, steps: _Steps, failures: Failures) -> None:
        """Give the trainers their steps' means, and fail those that were not finite."""
        has_finite_weights = np.isfinite(to_numpy(self._largest_weight()))
        first = self.stack.first.trainer
        for due in sorted(steps, key=sorted):  # so that sums do not depend on the rounds' order
            results = torch.stack([own for own, _ in steps[due]])
            taken, step = np.array([slots for _, slots in steps[due]]), first._step_for(due)
            table, counts = to_numpy(results).astype(np.float64), taken.sum(0)
            with np.errstate(invalid="ignore"):
                means = np.where(taken[..., None], table, 0).sum(0) / counts[:, None]
            is_finite = np.isfinite(means[:, first.must_be_finite(step)]).all(1)
            for slot in filter(counts.item, self._working(failures)):
                trainer, own = self.members[slot].trainer, means[slot].tolist()
                trainer.add_means(zip(step.names, own, strict=True), counts.item(slot))
                if is_finite[slot] and has_finite_weights[slot]:
                    continue
                self.stack.pull(slot)
                numbers = np.flatnonzero(taken[:, slot]).tolist()
                try:
                    trainer.require_finite(trainer._step_for(due), results[numbers, slot])
                except NonFiniteError as error:
                    failures[slot] = error

    def _after_update(
        self, batch: int, schedules: dict[str, Array], failures: Failures
    ) -> dict[int, dict[str, float]]:
        if not self._working(failures):
            return {}
        objective = self.stack.first.trainer.objective
        is_last = batch + 1 == objective.settings.batches_per_iteration
        has_own_hook, reported = is_users(objective.after_update), {}
        if objective._adapts_after_update() and not has_own_hook:
            self._adapt()
        for slot in self._working(failures) if is_last or has_own_hook else ():
            own = {name: column.item(slot) for name, column in schedules.items()}
            reported[slot] = self.members[slot].trainer.means() | own
            if has_own_hook:
                with self._in_hook(slot, failures, batch) as its:
                    its.after_update(reported[slot])
            elif not objective._is_built_in():
                self._check_attributes(slot, failures)
        return reported


def _step(due: _Due, member: Member, block: Columns, place: Tensor) -> tuple[Tensor, Tensor]:
    trainer: OffPolicyTrainer = member.trainer
    index, step = place.clamp(max=UPDATES_PER_BLOCK - 1)[None], trainer._step_for(due)
    assert step
    batch = map_columns(lambda part: part.index_select(0, index)[0], block)
    trainer._set_training(True)
    with torch.enable_grad():
        return step(batch, len(batch["rewards"])), trainer.objective.td_errors.clone()


def _move(member: Member, tau: Tensor) -> Tensor:
    member.trainer._targets.move(tau)
    return tau.clone()  # what is compiled needs a result


def _flush(member: Member, is_due: Tensor) -> tuple[()]:
    trainer: OffPolicyTrainer = member.trainer
    tensors = [each for optimizer in trainer.optimizers.values() for each in optimizer.buffers()]
    before = [tensor.clone() for tensor in tensors]
    trainer.flush_tiny_moments()
    for tensor, kept in zip(tensors, before, strict=True):
        tensor.copy_(tensor.where(is_due, kept))
    return ()


def _adapt(member: Member) -> tuple[()]:
    """The hooks of the built-in objectives read no metric, and use only tensors."""
    member.trainer.objective.after_update({})
    return ()
