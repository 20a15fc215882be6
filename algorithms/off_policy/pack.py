"""The off-policy update for a pack: `OffPolicyTrainer`'s own functions, for all members at once."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast import metrics
from rollcast.algorithms.off_policy.experience import Columns, map_columns
from rollcast.algorithms.off_policy.feeds import UPDATES_PER_BLOCK
from rollcast.algorithms.off_policy.pack_feeds import Failures, Order, PackFeed, feed_for_pack
from rollcast.algorithms.off_policy.pack_rounds import Cohort, Round, rounds
from rollcast.algorithms.off_policy.trainer import OffPolicyTrainer
from rollcast.collect.packs.base import Member, PackResult
from rollcast.engine.driver import Driver
from rollcast.engine.pack import Pack
from rollcast.engine.trainer import UpdateRequest
from rollcast.errors import CannotPack, NonFiniteError
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch, to_tensor
from rollcast.optim.accelerate import captured
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY

_Due = frozenset[str]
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
        batched = self.stack.batched
        self._step_of = functools.cache(self._build_step)
        name = "Moving the targets"
        self._move = self._captured(batched(_move, name, fuses=device.type == "cuda"), name)
        self._flush = batched(_flush, "Adam", fuses=False)
        self._largest_weight = batched(_largest_weight, "Checking the weights", fuses=False)
        self._adapt = batched(_adapt, "`after_update`", fuses=False)
        self._surprisals = batched(_surprisals, "The held-out loss", fuses=False)
        self._slots = torch.arange(size, device=device)
        self._held_out: Columns = {}  # [slot, row, ...]
        self._has_held_out: set[int] = set()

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
        self._has_held_out.discard(slot)
        self._feed.join(slot, experience)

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
        updates_before, timers = self._counter("updates"), collections.Counter[str]()
        for batch in range(settings.batches_per_iteration):
            if self.sampler:
                started = time.perf_counter()
                self.sampler.sample(batch, failures)
                timers["env_runner_sampling_timer"] += time.perf_counter() - started  # type: ignore[assignment]
            if not self._working(failures):
                return
            started = time.perf_counter()
            own = self._take_turn(batch, env_steps, new_steps, failures)
            if not self._working(failures):
                return
            env_steps = self._counter("env_steps")
            timers["learner_update_timer"] += time.perf_counter() - started  # type: ignore[assignment]

        result.columns.update({f"timers/{k}": np.full(self.size, v) for k, v in timers.items()})
        result.columns[metrics.LEARNER + "num_updates"] = self._counter("updates") - updates_before
        name, last = metrics.HELD_OUT_LOSS, dict[int, Any]()
        if self.sampler:
            self.sampler.report(result)
            name, last = "replay_buffer_size", self._feed.lengths()
        elif settings.held_out_fraction:
            last = self._held_out_losses(failures)
        for slot, member in self._working(failures).items():
            values = own[slot] | ({name: last[slot]} if slot in last else {})
            result.add(slot, values, metrics.LEARNER)
            result.add(slot, member.driver.state.after_update({DEFAULT_POLICY: values}))

    def _working(self, failures: Failures) -> dict[int, Member]:
        failures.update(self.stack.misfits)
        return {slot: own for slot, own in self.members.items() if slot not in failures}

    def _take_turn(
        self, batch: int, env_steps: Array, new_steps: int, failures: Failures
    ) -> dict[int, dict[str, float]]:
        """Do what each trainer's `update` would. In the last turn, return their metrics."""
        orders, cohorts = {}, dict[Hashable, tuple[Cohort, int]]()
        for slot, member in self._working(failures).items():
            driver, trainer, progress = member.driver, member.trainer, member.driver.progress
            position = (progress.iterations, int(env_steps[slot]), progress.updates)
            request = UpdateRequest(driver.settings.run_seed, *position, {}, batch, new_steps)
            progress.env_steps += new_steps
            if not (count := trainer.begin(request)):
                continue
            progress.updates += count
            scales = trainer.experience.scales(driver.state.normalizers()[DEFAULT_POLICY])
            orders[slot] = Order(count, scales, _streams(driver, batch)[0])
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

    def _build_step(self, due: _Due) -> Callable[[Tensor], Tensor]:
        batched, feed = self.stack.batched(functools.partial(_step, due), "The loss"), self._feed

        def step(places: Tensor) -> Tensor:
            results, errors = batched(feed.block, places)
            if feed.is_prioritized:
                feed.errors[self._slots, places] = errors
            return results  # type: ignore[no-any-return]

        return self._captured(step, "The pack's update")

    def _captured(self, function: Any, name: str) -> Callable[[Tensor], Tensor]:
        return captured(function, self.device, name) if self.stack.is_fused else function  # type: ignore[no-any-return]

    def _count_results(self, steps: _Steps, failures: Failures) -> None:
        """Give the trainers their steps' means, and fail those that were not finite."""
        has_finite_weights = self._largest_weight().isfinite().numpy(force=True)
        for due in sorted(steps, key=sorted):  # so that sums do not depend on the rounds' order
            if not (working := self._working(failures)):
                return
            results, taken = (
                torch.stack([each for each, _ in steps[due]]),
                np.array([each for _, each in steps[due]]),
            )
            table, counts = results.numpy(force=True).astype(np.float64), taken.sum(0)
            with np.errstate(invalid="ignore"):
                means = np.where(taken[..., None], table, 0).sum(0) / counts[:, None]
            trainer = self.stack.first.trainer
            names = trainer._step_for(due).names
            is_checked = [name not in trainer._logged for name in names]
            is_finite = np.isfinite(means[:, is_checked]).all(1) & has_finite_weights
            for slot in working.keys() & np.flatnonzero(counts).tolist():
                trainer = working[slot].trainer
                trainer.add_means(zip(names, means[slot].tolist(), strict=True), int(counts[slot]))
                if not is_finite[slot]:
                    self.stack.pull(slot)
                    step, own = trainer._step_for(due), np.flatnonzero(taken[:, slot])
                    try:
                        trainer._checked_means(step, step.by_name([results[i, slot] for i in own]))
                    except NonFiniteError as error:
                        failures[slot] = error

    def _after_update(
        self, batch: int, schedules: dict[str, Array], failures: Failures
    ) -> dict[int, dict[str, float]]:
        if not (working := self._working(failures)):
            return {}
        objective = self.stack.first.trainer.objective
        is_last = batch + 1 == objective.settings.batches_per_iteration
        # The hooks of the built-in objectives read no metric, and use only tensors.
        has_own_hook = not type(objective).after_update.__module__.startswith("rollcast.")
        is_called = has_own_hook or (is_last and not objective._is_built_in())  # to check it too
        if objective._adapts_after_update() and not has_own_hook:
            self._adapt()
        reported = {}
        for slot, member in working.items() if is_last or is_called else ():
            own = {name: column[slot].item() for name, column in schedules.items()}
            reported[slot] = member.trainer.means() | own
            if is_called:
                learner, (_, seed) = member.driver.learners.group[0], _streams(member.driver, batch)
                with self._as_alone(slot, failures) as its, learner.reproducibly(seed):
                    its.after_update(reported[slot])
        return reported

    def _held_out_losses(self, failures: Failures) -> dict[int, float]:
        """Each member's held-out steps are read once, as its normalisers do not change."""
        for slot in self._working(failures).keys() - self._has_held_out:
            driver, experience = self.members[slot].driver, self.members[slot].trainer.experience
            normalizers = driver.state.normalizers()[DEFAULT_POLICY]
            if not (drawn := experience.held_out(normalizers, _streams(driver, 0)[0])):
                continue
            parts = [{key: part[key] for key in ("obs", "actions")} for part in drawn]
            own = map_columns(lambda *a: to_tensor(np.concatenate(a, 1), self.device), *parts)
            self._held_out = self._held_out or map_columns(
                lambda part: part.repeat_interleave(self.size, 0), own
            )
            if own["actions"].shape[1:] != self._held_out["actions"].shape[1:]:
                failures[slot] = CannotPack("it holds out other episodes than the other trials")
                continue
            map_columns(lambda rows, new: rows[slot].copy_(new[0]), self._held_out, own)  # noqa: B023
            self._has_held_out.add(slot)
        if not self._held_out or not self._working(failures):
            return {}
        count = self._held_out["actions"].shape[1]
        size = self.stack.first.driver.settings.train_batch_size_per_learner
        chunks = torch.arange(count + -count % size, device=self.device).clamp(max=count - 1)
        losses = [
            self._surprisals(map_columns(lambda part: part[:, rows], self._held_out))
            for rows in chunks.split(size)
        ]  # noqa: B023
        means = torch.cat(losses, 1)[:, :count].mean(1).tolist()
        return {slot: means[slot] for slot in self._has_held_out}


def _streams(driver: Driver, batch: int) -> tuple[np.random.Generator, int]:
    learner: Any = driver.learners.group[0]
    return learner.streams(driver.settings.run_seed, driver.first_batch + batch)  # type: ignore[no-any-return]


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
    member.trainer.objective.after_update({})
    return ()


def _surprisals(member: Member, batch: Batch) -> Tensor:
    trainer: OffPolicyTrainer = member.trainer
    return trainer.surprisals(batch)


def _largest_weight(member: Member) -> Tensor:
    weights = [each.weights for each in member.trainer.optimizers.values()]
    return torch.cat(weights).abs().amax()
