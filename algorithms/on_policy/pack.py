"""The on-policy update for a pack: `OnPolicyTrainer`'s own functions, for all members at once."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast import metrics, seeding
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer
from rollcast.arrays import to_numpy
from rollcast.collect import rewards
from rollcast.collect.packs.base import Member, PackResult, StackedRollout
from rollcast.collect.packs.host import HostPackSampler
from rollcast.collect.rollout import Rollout
from rollcast.engine.driver import Driver
from rollcast.engine.minibatches import minibatch_sizes, shuffled
from rollcast.engine.pack import Pack, is_users
from rollcast.errors import NonFiniteError
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch, to_tensor
from rollcast.optim.accelerate import captured
from rollcast.optim.nested import Nested
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.random_streams import key_of

_Failures = dict[int, Exception]


class OnPolicyPack(Pack):
    def __init__(self, size: int, device: torch.device, is_fused: bool) -> None:
        super().__init__(size, device, is_fused)
        # On a CPU, what runs once in an iteration would not repay compiling.
        batched = functools.partial(self.stack.batched, fuses=device.type == "cuda")
        self._estimate = batched(_estimate, "Computing the advantages")
        self._estimate_again = batched(_estimate_again, "Computing the advantages")
        self._shuffle = batched(_shuffle, "Shuffling")
        self._step_of_size = functools.cache(lambda rows: self.stack.batched(_step, "The loss"))
        plain = functools.partial(self.stack.batched, fuses=False)
        self._stops = plain(_stops, "`stop_after_epoch`")
        self._scale_state = plain(_scale_state, "`after_update`")
        self._all_epochs: Callable[..., tuple[Tensor, Tensor]] = self._epochs
        if is_fused:
            name = "The pack's update"
            self._all_epochs = Nested(self._epochs, lambda flat: captured(flat, device, name))
        self._seeds = np.zeros(size, np.int64)
        self._new: set[int] = set()  # the slots that have yet to finish an iteration

    @classmethod
    def why_not(cls, driver: Driver) -> str | None:
        if reason := super().why_not(driver):
            return reason
        trainer = driver.learners.group[0].trainers[DEFAULT_POLICY]
        assert isinstance(trainer, OnPolicyTrainer)
        return trainer.why_not_in_lockstep()

    def _common(self, member: Member) -> dict[str, object]:
        settings, objective = member.driver.settings, member.trainer.objective
        return super()._common(member) | {
            "`num_epochs`": settings.num_epochs,
            "number of minibatches": settings.num_minibatches,
            "`recompute_advantages`": settings.recompute_advantages,
            "use of `target_kl`": objective._may_stop_early(),
            "set of adaptive terms": ([*objective.state], objective._adapts_after_update()),
        }

    def _adopt(self, slot: int) -> None:
        member = self.members[slot]
        member.trainer.accelerate(False)
        self._seeds[slot] = member.driver.settings.run_seed
        self._new.add(slot)

    @property
    def _first(self) -> OnPolicyTrainer:
        trainer: OnPolicyTrainer = self.stack.first.trainer
        return trainer

    @property
    def _settings(self) -> OnPolicySettings:
        """Any member's, for what all have in common."""
        settings: OnPolicySettings = self._first.objective.settings
        return settings

    @functools.cached_property
    def _sizes(self) -> list[int]:
        """The rows of each minibatch in an epoch."""
        rows, count = self._settings.iteration_length, self._settings.num_minibatches
        return [int(size) for size in minibatch_sizes([rows], count)[0]]

    @functools.cached_property
    def _names(self) -> list[str]:
        """Those of a step's results, once one has been taken."""
        return self._first.step.names

    @functools.cached_property
    def _lr_factors(self) -> Tensor | None:
        if "lr_factor" not in self._first.objective.state:
            return None
        return self.stack.rows_of(lambda own: own.trainer.objective.state["lr_factor"])

    def _iterate(self, env_steps: Array, result: PackResult) -> None:
        assert self.sampler
        started, failures = time.perf_counter(), result.failures
        self.sampler.sample(0, failures)
        if not self._working(failures):
            return
        self.sampler.report(result)
        sampled, factors = time.perf_counter(), self._lr_factors
        own = self._follow_schedules(env_steps, None if factors is None else to_numpy(factors))
        with self._learning(), runtime.onednn_on_amd(self.device == runtime.CPU):
            own |= self._update(failures)

        steps, updates = self._settings.iteration_length, own["num_updates"].tolist()
        for slot, member in self.members.items():
            member.driver.progress.env_steps += steps
            member.driver.progress.updates += updates[slot]
        self._after_update(own, result)
        times = {
            "timers/env_runner_sampling_timer": sampled - started,
            "timers/learner_update_timer": time.perf_counter() - sampled,
        }
        result.columns.update({key: np.full(self.size, seconds) for key, seconds in times.items()})
        result.columns.update({metrics.LEARNER + name: column for name, column in own.items()})

    def _update(self, failures: _Failures) -> dict[str, Array]:
        assert self.sampler
        given = (self.sampler.stacked(), self._deviations(), self._orders())
        epochs = np.full(self.size, self._settings.num_epochs)
        if self._first.objective._may_stop_early():
            with contextlib.ExitStack() as stopped:
                after_epoch = functools.partial(self._stop_early, epochs, failures, stopped)
                steps, explained = self._epochs(*given, after_epoch)
        else:
            steps, explained = self._all_epochs(*given)
        ends = torch.stack([explained, self._largest_weight()], 1)
        table = to_numpy(torch.cat([steps.flatten(1), ends], 1)).astype(np.float64)  # one wait
        by_step, counts = table[:, :-2].reshape(steps.shape), epochs * len(self._sizes)
        is_taken = np.arange(steps.shape[1]) < counts[:, None]
        with np.errstate(invalid="ignore"):
            means = np.where(is_taken[..., None], by_step, 0).sum(1) / counts[:, None]
        checked = means[:, self._first.must_be_finite(self._first.step)]
        faulty = np.flatnonzero(~(np.isfinite(checked).all(1) & np.isfinite(table[:, -1])))
        for slot in set(self._working(failures)).intersection(faulty.tolist()):
            self.stack.pull(slot)
            trainer = self.members[slot].trainer
            try:
                trainer.require_finite(trainer.step, steps[slot, : counts[slot]])
            except NonFiniteError as error:
                failures[slot] = error
        own = dict(zip(self._names, means.T, strict=True))
        return own | {"num_updates": counts, "vf_explained_var": table[:, -2]}

    def _deviations(self) -> Tensor:
        """Return what each member's rewards are divided by."""
        deviations = np.ones(self.size)
        if self._settings.normalize_rewards:
            stats = [own.sampling.return_stats[DEFAULT_POLICY] for own in self.members.values()]
            deviations[[*self.members]] = RunningMeanStd.stack(stats).deviation
        return to_tensor(deviations, self.device)

    def _orders(self) -> Tensor:
        """Return the orders that each member would draw alone, or for tensor envs their keys."""
        if not isinstance(self.sampler, HostPackSampler):
            keys = key_of(self._seeds, seeding.Stream.LEARNER, 0, self._counter("iterations"))
            return to_tensor(keys, self.device)
        epochs, rows = self._settings.num_epochs, self._settings.iteration_length
        orders = np.zeros((self.size, epochs, rows), np.int64)
        for slot, member in self.members.items():
            rng, _ = member.streams()
            orders[slot] = [rng.permutation(rows) for _ in range(epochs)]
        return to_tensor(orders, self.device)

    def _epochs(
        self,
        rollout: StackedRollout,
        deviations: Tensor,
        orders: Tensor,
        after_epoch: Callable[[int, Tensor], bool] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the steps' results as [slot, step, metric], and the explained variances."""
        batch, explained = self._estimate(rollout, deviations)
        orders, results = self._shuffle(orders) if orders.ndim == 1 else orders, []
        for epoch, order in enumerate(orders.unbind(1)):
            if epoch and self._settings.recompute_advantages:
                batch = batch | self._estimate_again(rollout, deviations, batch)
            for places in order.split(self._sizes, 1):
                results.append(self._step_of_size(places.shape[1])(batch, places))
            if after_epoch and after_epoch(epoch, torch.stack(results[-len(self._sizes) :], 1)):
                break
        return torch.stack(results, 1), explained

    def _stop_early(
        self,
        epochs: Array,
        failures: _Failures,
        stopped: contextlib.ExitStack,
        epoch: int,
        results: Tensor,
    ) -> bool:
        """Return whether all have stopped. One that has is computed on, and then put back."""
        means = dict(zip(self._names, results.mean(1).unbind(1), strict=True))
        going = [slot for slot in self._working(failures) if epochs[slot] > epoch]
        if is_users(self._first.objective.stop_after_epoch):
            stops = [False] * self.size
            for slot in going:
                with self._in_hook(slot, failures) as objective:
                    stops[slot] = objective.stop_after_epoch({k: v[slot] for k, v in means.items()})
        else:
            stops = self._stops(means).tolist()
        stopping = [slot for slot in going if stops[slot]]
        epochs[stopping] = epoch + 1
        stopped.enter_context(self.stack.holding(stopping))
        return len(stopping) == len(going)

    def _after_update(self, columns: dict[str, Array], result: PackResult) -> None:
        objective, failures = self._first.objective, result.failures
        new, self._new = self._new, set()
        if not objective._is_built_in():  # its Python has just run, and will not again
            for slot in new.intersection(self._working(failures)):
                self._check_attributes(slot, failures)
        if not (objective._adapts_after_update() and (working := self._working(failures))):
            return
        rows = [*zip(*(column.tolist() for column in columns.values()), strict=True)]
        given = {slot: dict(zip(columns, rows[slot], strict=True)) for slot in working}
        if is_users(objective.after_update):
            for slot, own in given.items():
                with self._in_hook(slot, failures) as its:
                    its.after_update(own)
                result.add(slot, own, metrics.LEARNER)
            return
        chosen = [self.members[slot].trainer.objective._factors(given[slot]) for slot in working]
        table = np.ones((len(chosen[0]), self.size), np.float32)
        table[:, working] = [[own[name] for own in chosen] for name in chosen[0]]
        self._scale_state(dict(zip(chosen[0], to_tensor(table, self.device), strict=True)))


def _rollout(member: Member, parts: StackedRollout, deviation: Tensor) -> Rollout:
    obs, columns, tail_obs = parts
    if member.driver.settings.normalize_rewards:
        columns = columns | {"rewards": rewards.divide(columns["rewards"], deviation)}
    return Rollout(obs, columns, tail_obs, is_full=True)


def _estimate(member: Member, parts: StackedRollout, deviation: Tensor) -> Any:
    return member.trainer.estimate(_rollout(member, parts, deviation))


def _estimate_again(member: Member, parts: StackedRollout, deviation: Tensor, batch: Batch) -> Any:
    return member.trainer.estimate_again(_rollout(member, parts, deviation), batch)


def _shuffle(member: Member, key: Tensor) -> Tensor:
    settings = member.driver.settings
    return shuffled(key, settings.num_epochs, settings.iteration_length)


def _step(member: Member, batch: Batch, places: Tensor) -> Any:
    return member.trainer.step_on(batch, places)


def _stops(member: Member, means: dict[str, Tensor]) -> Any:
    return member.trainer.objective._stops(means)


def _scale_state(member: Member, factors: dict[str, Tensor]) -> tuple[()]:
    member.trainer.objective._scale_state(factors)
    return ()
