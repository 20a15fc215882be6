"""The off-policy update: add the new steps to the buffer, then take the steps that are due."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.off_policy.experience import Experience
from rollcast.algorithms.off_policy.feeds import Feed, each_batch, feed_for
from rollcast.algorithms.off_policy.objective import TD_ERROR, OffPolicyObjective
from rollcast.collect.rollout import Rollout
from rollcast.collect.sampling import Normalizers
from rollcast.engine.objective import build_objective
from rollcast.engine.objective_trainer import Loss, ObjectiveTrainer
from rollcast.engine.trainer import TrainerContext, UpdateRequest
from rollcast.errors import InputError
from rollcast.metrics import HELD_OUT_LOSS
from rollcast.nn import runtime
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.inputs import Batch
from rollcast.nn.weights import Weights
from rollcast.optim.adam import STEPS_BETWEEN_FLUSHES
from rollcast.optim.step import OptimizerStep
from rollcast.preprocessing.spaces import Array
from rollcast.replay.from_data import DataSource

_BY_KEY = "draws_by_key"  # the runs of versions 1 and 2 have no such entry, and did not
_WORK_FOR_THREADS = 25_000_000  # weights times rows, in one update


class Update(NamedTuple):
    due: frozenset[str]  # the optimisers that take a step
    env_steps: int  # where the schedules stand before it
    moves_targets: bool
    flushes: bool  # Adam's tiny moments
    is_accelerated: bool


class OffPolicyTrainer(ObjectiveTrainer[OffPolicyObjective[Any]]):
    def __init__(
        self,
        objective_class: type[OffPolicyObjective[Any]],
        source: DataSource | None,
        network: ActorCritic,
        context: TrainerContext,
    ) -> None:
        objective = build_objective(objective_class, network, context.settings)
        super().__init__(objective, context.collectives, rows_vary=False)
        self._policy_id = context.policy_id
        self.experience = Experience(
            network.spec,
            self._settings,
            source,
            self._collectives,
            objective.info_columns,
            network.device,
        )
        self._sums: dict[str, tuple[float, int]] = {}  # of the iteration's metrics, with counts
        self._has_large_products = network.device == runtime.CPU and self.gains_from_threads()
        runtime.keep_freed_memory()

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        settings, replay, count = self._settings, self.experience.from_envs, self.begin(request)
        if replay and rollout:
            is_regular = len(rollout.columns["valid"]) == settings.steps_per_env
            captures = is_regular and request.updates >= self._first_compiled
            replay.add(rollout, request.new_env_steps, captures)
        if count:
            with self._rollback_on_error(), runtime.onednn_on_amd(self._has_large_products):
                self._learn(count, request, rng)
        metrics: dict[str, Any] = self.means()
        metrics |= self._follow_schedules(request.env_steps + request.new_env_steps)
        self._after_update(metrics)
        if replay:
            metrics["replay_buffer_size"] = len(replay.buffer)
        elif settings.held_out_fraction:
            metrics |= self._held_out_loss(request.normalizers[self._policy_id], rng)
        return metrics | {"num_updates": count}

    def begin(self, request: UpdateRequest) -> int:
        """Start on a request before its steps are in the buffer, and return the updates due."""
        if not request.batch:
            self._sums.clear()
        replay = self.experience.from_envs
        before = replay.env_steps if replay else request.env_steps
        count: int = self._settings.updates_between(before, before + request.new_env_steps)
        return count

    def plan(self, count: int, request: UpdateRequest) -> Iterator[Update]:
        """Yield what each of the request's updates has to do. Call this once for a request."""
        start, new = request.env_steps, request.new_env_steps
        for number, updates in enumerate(range(request.updates, request.updates + count)):
            yield Update(
                self._due_after(updates),
                start + new * number // count,
                self._targets.claim_move(start + new * (number + 1) // count),
                not updates % STEPS_BETWEEN_FLUSHES,
                updates >= self._first_compiled,
            )

    def pace(self) -> Hashable:
        """Return all that `plan` depends on, other than its arguments."""
        intervals = (own.interval for own in self._optimized.values())
        return self._targets.period, self._targets.moved_at, *intervals

    def add_means(self, means: Iterable[tuple[str, float]], steps: int) -> None:
        for name, mean in means:
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + mean * steps, count + steps

    def means(self) -> dict[str, float]:
        """Return each metric's mean over the iteration's updates so far."""
        return {name: total / count for name, (total, count) in self._sums.items()}

    @functools.cached_property
    def _feed(self) -> Feed:
        return feed_for(self.experience, self.network.device)

    def _learn(self, count: int, request: UpdateRequest, rng: np.random.Generator) -> None:
        experience, size = self.experience, self._settings.train_batch_size_per_learner
        results = collections.defaultdict[OptimizerStep, list[Tensor]](list)
        self._set_training(True)
        scales = experience.scales(request.normalizers[self._policy_id])
        plan = self.plan(count, request)
        for block in self._feed.blocks(count, scales, rng, request.updates >= self._first_compiled):
            updates = [*itertools.islice(plan, len(block))]
            self._follow_schedules(updates[0].env_steps)
            for update, batch, errors in zip(updates, block, self._feed.errors, strict=False):
                if step := self._step_for(update.due, self._loss_of_fed):
                    step.accelerate(update.is_accelerated)
                    results[step].append(step(batch, size))
                if update.moves_targets:
                    self._targets.move()
                if update.flushes:
                    self.flush_tiny_moments()
                if experience.is_prioritized:  # a NaN leaves the rows' priorities as they are
                    errors.copy_(self.objective.td_errors) if step else errors.fill_(torch.nan)
        for step, own in results.items():
            means = self._checked_means(step, step.by_name(own))
            steps = means.pop("num_updates")
            self.add_means(means.items(), steps)
        self._average_buffers()

    def flush_tiny_moments(self) -> None:
        for optimizer in self.optimizers.values():
            optimizer.flush_tiny_moments()

    def _loss_of_fed(self, batch: Batch) -> dict[str, Tensor]:
        return self.objective.loss(self._feed.whole(batch))

    def _losses(self, loss: Loss | None, due: frozenset[str], batch: Batch) -> dict[str, Tensor]:
        values, objective = super()._losses(loss, due, batch), self.objective
        if self.experience.is_prioritized and TD_ERROR not in objective.logged:
            raise InputError("With a prioritised buffer, `loss` has to call `set_td_errors`.")
        return values

    @torch.no_grad()
    def _held_out_loss(
        self, normalizers: Normalizers, rng: np.random.Generator
    ) -> dict[str, float]:
        """Return the mean negative log-probability of the held-out actions, if there are any."""
        drawn, device = self.experience.held_out(normalizers, rng), self.network.device
        losses = [self.surprisals(*each_batch(part, device)) for part in drawn]
        return {HELD_OUT_LOSS: torch.cat(losses).mean().item()} if losses else {}

    def surprisals(self, batch: Batch) -> Tensor:
        """Return the negative log-probability of each row's action."""
        network = self.network.eval()
        actions = network.head.from_encoded(batch["actions"])
        return -network.distribution(batch["obs"]).log_prob(actions)

    def gains_from_threads(self) -> bool:
        weights = sum(len(optimizer.weights) for optimizer in self.optimizers.values())
        return bool(weights * self._settings.train_batch_size_per_learner >= _WORK_FOR_THREADS)

    def state(self) -> dict[str, Any]:
        return super().state() | {_BY_KEY: self.experience.draws_by_key}

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        super().load(weights, state)
        if state and "optimizers" in state:  # of a run that goes on, and not from `init_from`
            self.experience.resume_draws(state.get(_BY_KEY, False))

    def buffer_state(self) -> dict[str, Any] | None:
        if not (replay := self.experience.from_envs):
            return None
        return replay.state() if self._settings.store_buffer_in_checkpoints else {}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        replay, is_wanted = self.experience.from_envs, self._settings.store_buffer_in_checkpoints
        if not replay or replay.load(state if is_wanted else None):
            return None
        cause = "the number of learners, the masks or `info_columns` have changed"
        if state == {} or not is_wanted:
            cause = "`store_buffer_in_checkpoints` is or was false"
        return f"The replay buffer starts empty, since {cause}. Learning waits for new steps."

    def read_segment(self, sha256: str) -> Array:
        assert self.experience.from_envs
        return self.experience.from_envs.read_segment(sha256)

    def load_segment(self, sha256: str, content: Array) -> None:
        assert self.experience.from_envs
        self.experience.from_envs.load_segment(sha256, content)

    def take_buffer(self, earlier: "OffPolicyTrainer") -> None:
        self.experience = earlier.experience
        self.experience.settings = self._settings
