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
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer
from rollcast.collect import rewards
from rollcast.collect.packs.base import Member, PackResult
from rollcast.collect.packs.host import HostPackSampler
from rollcast.collect.rollout import Rollout
from rollcast.engine.driver import Driver
from rollcast.engine.minibatches import gather, minibatch_sizes, shuffled
from rollcast.engine.pack import Pack
from rollcast.errors import NonFiniteError
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch, to_tensor
from rollcast.optim.accelerate import captured
from rollcast.optim.nested import Nested
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.random_streams import key_of

_Failures = dict[int, Exception]


class OnPolicyPack(Pack):
    def __init__(self, size: int, device: torch.device, is_fused: bool) -> None:
        super().__init__(size, device, is_fused)
        batched, is_on_gpu = self.stack.batched, device.type == "cuda"
        self._estimate = batched(_estimate, "Computing the advantages")
        self._recompute = batched(_recompute, "Computing the advantages")
        self._shuffle = batched(_shuffle, "Shuffling", fuses=is_on_gpu)
        self._largest_weight = batched(_largest_weight, "Checking the weights", fuses=False)
        self._step_of_size = functools.cache(lambda rows: batched(_step, "The loss"))
        self._all_epochs: Callable[..., Any] = self._epochs
        if is_fused:
            name = "The pack's update"
            self._all_epochs = Nested(self._epochs, lambda flat: captured(flat, device, name))
        self._seeds = np.zeros(size, np.int64)
        self._lr_factors: Tensor | None = None
        self._names: list[str] = []  # of a step's results
        self._logged: set[str] = set()

    @classmethod
    def why_not(cls, driver: Driver) -> str | None:
        if reason := super().why_not(driver):
            return reason
        trainer = driver.learners.group[0].trainers[DEFAULT_POLICY]
        assert isinstance(trainer, OnPolicyTrainer)
        return trainer.why_not_in_lockstep()

    def _adopt(self, slot: int) -> None:
        member = self.members[slot]
        member.trainer.accelerate(False)
        self._seeds[slot] = member.driver.settings.run_seed

    def _iterate(self, env_steps: Array, result: PackResult) -> None:
        assert self.sampler
        started, failures = time.perf_counter(), result.failures
        self.sampler.sample(0, failures)
        if self.members.keys() <= failures.keys():
            return
        self.sampler.report(result)
        sampled, first = time.perf_counter(), self.stack.first
        settings, objective = first.driver.settings, first.trainer.objective
        if "lr_factor" in objective.state and self._lr_factors is None:
            self._lr_factors = self.stack.rows_of(
                lambda own: own.trainer.objective.state["lr_factor"]
            )
        factors = None if self._lr_factors is None else self._lr_factors.numpy(force=True)
        own = self._follow_schedules(env_steps, factors)
        with self._learning(), runtime.onednn_on_amd(self.device == runtime.CPU):
            own |= self._update(failures)

        updates = own["num_updates"].tolist()
        for slot, member in self.members.items():
            member.driver.progress.env_steps += settings.iteration_length
            member.driver.progress.updates += updates[slot]
        if objective._adapts_after_update() or not objective._is_built_in():  # to check it too
            for slot in self.members.keys() - failures.keys():
                given = {name: column[slot].item() for name, column in own.items()}
                with self._as_alone(slot, failures) as its, self._own_generators(slot):
                    its.after_update(given)
                result.add(slot, given, metrics.LEARNER)
        times = {
            "timers/env_runner_sampling_timer": sampled - started,
            "timers/learner_update_timer": time.perf_counter() - sampled,
        }
        result.columns.update({key: np.full(self.size, seconds) for key, seconds in times.items()})
        result.columns.update({metrics.LEARNER + name: column for name, column in own.items()})

    def _update(self, failures: _Failures) -> dict[str, Array]:
        assert self.sampler
        settings, objective = self.stack.first.driver.settings, self.stack.first.trainer.objective
        deviations = np.ones(self.size)
        for slot, member in self.members.items() if settings.normalize_rewards else ():
            deviations[slot] = member.sampling.return_stats[DEFAULT_POLICY].deviation
        given = (self.sampler.stacked(), to_tensor(deviations, self.device), self._orders(settings))
        taken = np.full(self.size, settings.num_epochs)
        if objective._may_stop_early():
            stopping = functools.partial(self._stop_early, taken, failures)
            with contextlib.ExitStack() as stopped:
                steps, packed = self._epochs(*given, functools.partial(stopping, stopped))
        else:
            steps, packed = self._all_epochs(*given)
        ends = torch.stack([packed, self._largest_weight()], 1)
        table = torch.cat([steps.flatten(1), ends], 1).numpy(force=True).astype(np.float64)
        by_step = table[:, :-2].reshape(steps.shape)
        return self._means(by_step, taken * len(self._sizes), table[:, -1], failures) | {
            "vf_explained_var": table[:, -2]
        }

    def _orders(self, settings: Any) -> Tensor:
        """Return the orders that each member would draw alone, or for tensor envs their keys."""
        if not isinstance(self.sampler, HostPackSampler):
            keys = key_of(self._seeds, seeding.Stream.LEARNER, 0, self._counter("iterations"))
            return to_tensor(keys, self.device)
        rows = settings.iteration_length
        orders = np.zeros((self.size, settings.num_epochs, rows), np.int64)
        for slot in self.members:
            rng, _ = self._learners_streams(slot)
            orders[slot] = [rng.permutation(rows) for _ in range(settings.num_epochs)]
        return to_tensor(orders, self.device)

    def _learners_streams(self, slot: int) -> tuple[np.random.Generator, int]:
        driver = self.members[slot].driver
        streams: Any = driver.learners.group[0].streams(driver.settings.run_seed, driver.iteration)
        return streams  # type: ignore[no-any-return]

    def _own_generators(self, slot: int) -> contextlib.AbstractContextManager[None]:
        member = self.members[slot]
        if member.trainer.objective._is_built_in():
            return contextlib.nullcontext()
        learner = member.driver.learners.group[0]
        return learner.reproducibly(self._learners_streams(slot)[1])  # type: ignore[no-any-return]

    @functools.cached_property
    def _sizes(self) -> list[int]:
        settings = self.stack.first.driver.settings
        sizes: list[int] = minibatch_sizes([settings.iteration_length], settings.num_minibatches)[
            0
        ].tolist()
        return sizes

    def _epochs(
        self,
        rollout: Any,
        deviations: Tensor,
        orders: Tensor,
        after_epoch: Callable[[int, Tensor], bool] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the steps' results as [slot, step, metric], and the explained variances."""
        settings = self.stack.first.driver.settings
        batch, explained = self._estimate(rollout, deviations)
        orders, results = self._shuffle(orders) if orders.ndim == 1 else orders, []
        for epoch, order in enumerate(orders.unbind(1)):
            if epoch and settings.recompute_advantages:
                batch = batch | self._recompute(rollout, deviations, batch)
            for places in order.split(self._sizes, 1):
                results.append(self._step_of_size(places.shape[1])(batch, places))
            if not self._names:
                trainer = self.stack.first.trainer
                self._names, self._logged = trainer.step.names, trainer._logged
            if after_epoch and after_epoch(epoch, torch.stack(results[-len(self._sizes) :], 1)):
                break
        return torch.stack(results, 1), explained

    def _stop_early(
        self,
        taken: Array,
        failures: _Failures,
        stopped: contextlib.ExitStack,
        epoch: int,
        results: Tensor,
    ) -> bool:
        """Ask each member's objective. One that stops is computed on, and then put back."""
        going = [slot for slot in self.members if taken[slot] > epoch and slot not in failures]
        means, stopping = results.mean(1), []
        for slot in going:
            with self._as_alone(slot, failures) as objective, self._own_generators(slot):
                if objective.stop_after_epoch(dict(zip(self._names, means[slot], strict=True))):
                    stopping.append(slot)
        taken[stopping] = epoch + 1
        stopped.enter_context(self.stack.holding(stopping))
        return len(stopping) == len(going)

    def _means(
        self, by_step: Array, counts: Array, largest: Array, failures: _Failures
    ) -> dict[str, Array]:
        """Average each member's first `counts` steps, and fail those that were not finite."""
        own = np.where(np.arange(by_step.shape[1])[:, None] < counts[:, None, None], by_step, 0)
        with np.errstate(invalid="ignore"):
            means = own.sum(1) / counts[:, None]
        is_checked = [name not in self._logged for name in self._names]
        is_finite = np.isfinite(means[:, is_checked]).all(1) & np.isfinite(largest)
        for slot in self.members.keys() - failures.keys() & set(
            np.flatnonzero(~is_finite).tolist()
        ):
            self.stack.pull(slot)
            trainer, steps = self.members[slot].trainer, by_step[slot, : counts[slot]]
            by_name = torch.tensor(steps.T, dtype=torch.float32).to(self.device)
            try:
                trainer._checked_means(trainer.step, dict(zip(self._names, by_name, strict=True)))
            except NonFiniteError as error:
                failures[slot] = error
        return dict(zip(self._names, means.T, strict=True)) | {"num_updates": counts}


def _rollout(member: Member, parts: Any, deviation: Tensor) -> Rollout:
    obs, columns, tail_obs = parts
    if member.driver.settings.normalize_rewards:
        columns = columns | {"rewards": rewards.divide(columns["rewards"], deviation)}
    return Rollout(obs, columns, tail_obs, is_full=True)


def _estimate(member: Member, parts: Any, deviation: Tensor) -> tuple[Batch, Tensor]:
    trainer: OnPolicyTrainer = member.trainer
    rows, batch = trainer.on_device(_rollout(member, parts, deviation))
    trainer._set_training(False)
    columns, explained_variance = trainer.estimator(rows, 1, len(rows))
    return batch | columns, explained_variance


def _recompute(member: Member, parts: Any, deviation: Tensor, batch: Batch) -> Batch:
    trainer: OnPolicyTrainer = member.trainer
    rows, _ = trainer.on_device(_rollout(member, parts, deviation))
    trainer._set_training(False)
    return trainer.estimator.recompute(rows, batch, 1, len(rows))


def _shuffle(member: Member, key: Tensor) -> Tensor:
    settings = member.driver.settings
    return shuffled(key, settings.num_epochs, settings.iteration_length)


def _step(member: Member, batch: Batch, places: Tensor) -> Tensor:
    trainer: OnPolicyTrainer = member.trainer
    trainer._set_training(True)
    with torch.enable_grad():
        return trainer.step(gather(batch, places), len(places))


def _largest_weight(member: Member) -> Tensor:
    weights = [each.weights for each in member.trainer.optimizers.values()]
    return torch.cat(weights).abs().amax()
