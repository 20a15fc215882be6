"""The on-policy update: compute advantages, then run epochs of minibatches on an `Objective`."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast import seeding
from rollcast.algorithms.on_policy.epochs import CapturedSteps
from rollcast.algorithms.on_policy.estimates import PREDICTED, Estimator, as_batch
from rollcast.algorithms.on_policy.objective import Objective, Phase
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.collect.rollout import Rollout
from rollcast.engine.minibatches import (
    Indices,
    Minibatcher,
    Shuffler,
    gather,
    minibatch_sizes,
    rounded_up,
)
from rollcast.engine.objective_trainer import ObjectiveTrainer
from rollcast.engine.trainer import UpdateRequest
from rollcast.errors import InputError
from rollcast.nn import runtime
from rollcast.nn.inputs import Batch
from rollcast.nn.precision import learning_precision
from rollcast.nn.weights import Weights
from rollcast.optim.collectives import Collectives
from rollcast.optim.step import OptimizerStep
from rollcast.random_streams import key_of

_Results = dict[OptimizerStep, list[Tensor]]
_KEPT = "kept_rollouts"
# Weights times rows, in one step. A compiled one has no thin products, on which oneDNN is slow.
_WORK_FOR_THREADS, _WORK_FOR_ONEDNN, _WORK_FOR_ONEDNN_IF_COMPILED = 64e6, 16e6, 3e6


class OnPolicyTrainer(ObjectiveTrainer[Objective[Any]]):
    def __init__(
        self, objective: Objective[Any], collectives: Collectives, is_multi_agent: bool = False
    ) -> None:
        settings, network = objective.settings, objective.network
        self._device, self._is_multi_agent = network.device, is_multi_agent
        self._is_on_gpu = self._device.type == "cuda"
        rows = settings.iteration_length / collectives.size / settings.num_minibatches
        super().__init__(
            objective,
            collectives,
            lr=objective.current["lr"],
            weight_decay=objective.current["weight_decay"] if settings.weight_decay else None,
            **self._describe_minibatches(objective, rows),
        )
        self._work = rows * sum(len(each.weights) for each in self.optimizers.values())
        if not network.trunk.has_numpy_forward or self._work >= _WORK_FOR_ONEDNN:
            runtime.keep_freed_memory()
        always = [name for name, own in self._optimized.items() if own.interval == 1]
        if not always:
            raise InputError("One of the objective's optimisers should have an `interval` of 1.")
        self.optimizer = self.optimizers[always[0]]  # its steps are the clock of the intervals
        self._has_intervals = len(always) < len(self.optimizers)
        step = self._step_for(frozenset(self.optimizers))
        assert step
        self.step, self.estimator = step, Estimator(objective, collectives)
        self._shuffler = Shuffler(settings.num_epochs, self._device)
        self.accelerate(not self._first_compiled)
        self._captured_steps = CapturedSteps(step, self._device)
        self._reward_models, self._phase = objective._added_rewards, objective._added_phase
        self._env_steps = 0
        self._kept: list[Rollout] = []  # since the last phase
        self._advantage_grids: Batch = {}  # of the latest rollout, if there is a phase

    def _describe_minibatches(self, objective: Objective[Any], rows: float) -> dict[str, Any]:
        """Return `OptimizerStep`'s arguments, for minibatches that usually have this many rows."""
        has_graphs, has_rnn = objective.network.trunk.graphs, objective.settings.model.is_recurrent
        is_row_mean = objective._is_row_mean()
        if not self._is_on_gpu:
            return {"is_regular": not (has_graphs or has_rnn), "is_row_mean": is_row_mean}
        # Unless they are padded, the agents' steps would need a CUDA graph for each number.
        is_regular = not has_graphs and (is_row_mean or not self._is_multi_agent)
        return {
            "is_regular": is_regular,
            "rows_vary": has_rnn or not is_row_mean,
            "usual_rows": ()
            if has_rnn
            else (math.floor(rows), math.ceil(rows)),  # cuDNN fuses RNNs
        }

    def accelerate(self, is_wanted: bool) -> None:
        self._is_accelerated = is_wanted
        self.estimator.is_accelerated = self._shuffler.is_accelerated = is_wanted
        self.step.accelerate(is_wanted)

    def why_not_in_lockstep(self) -> str | None:
        """Return why its steps could not be taken together with those of other trials."""
        if self._reward_models:
            return f"it has `{next(iter(self._reward_models))}`"
        if self._phase or self._has_intervals or self._targets.tensors:
            return "its objective has a phase, an `interval` or a target that follows by `tau`"
        return None

    def gains_from_threads(self) -> bool:
        has_work = self._work >= _WORK_FOR_THREADS and not self._settings.model.is_recurrent
        return has_work or super().gains_from_threads()

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        assert rollout, "an on-policy algorithm has env runners"
        self.accelerate(request.updates >= self._first_compiled)
        position = (self._collectives.rank, request.iteration)
        self._shuffler.key = key_of(request.seed, seeding.Stream.LEARNER, *position)
        metrics = {}
        for name, model in self._reward_models.items():
            rollout, metrics[name] = model.rewrite(rollout.on_host(), request)
        return self.learn(rollout, request.env_steps, rng) | metrics

    def learn(self, rollout: Rollout, env_steps: int, rng: np.random.Generator) -> dict[str, Any]:
        """Learn from `rollout`, with schedules at `env_steps`. All learners get the same metrics.

        If anything fails, the weights and the optimiser are left as they were.
        """
        self._env_steps, factor = env_steps, self.objective.state.get("lr_factor")
        metrics: dict[str, Any] = self._follow_schedules(
            env_steps, 1 if factor is None else factor.item()
        )
        least = _WORK_FOR_ONEDNN_IF_COMPILED if self.step.compiles_loss else _WORK_FOR_ONEDNN
        has_large_products = self._work >= least and not self._is_on_gpu
        with self._rollback_on_error(), runtime.onednn_on_amd(has_large_products):
            steps, explained = self.train(rollout, rng)
            metrics |= self._checked_means(self.step, steps, vf_explained_var=explained)
            if self._phase:
                own = self._keep_for_phase(self._phase, rollout.on_host(), rng)
                metrics["num_updates"] += own.pop("num_updates", 0)
                metrics |= {f"phase_{name}": value for name, value in own.items()}
        self._after_update(metrics)
        return metrics

    def state(self) -> dict[str, Any]:
        return super().state() | {name: own.state() for name, own in self._reward_models.items()}

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        super().load(weights, state)
        for name, model in self._reward_models.items():
            if state and name in state:
                model.load_state(state[name])

    def buffer_state(self) -> dict[str, Any] | None:
        kept = [{"obs": r.obs, "columns": r.columns, "tail_obs": r.tail_obs} for r in self._kept]
        state = {_KEPT: kept} if self._phase else {}
        for model in self._reward_models.values():
            state |= model.buffer_state()
        return state or None

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        lost = [model.load_buffer(state) for model in self._reward_models.values()]
        if self._phase:
            self._kept = [Rollout(**saved) for saved in (state or {}).get(_KEPT, ())]
            if state is None:
                lost.append("The phase's rollouts are dropped, since the learners have changed.")
        return " ".join(filter(None, lost)) or None

    def train(self, rollout: Rollout, rng: np.random.Generator) -> tuple[Batch, Tensor]:
        """Return each metric at each optimiser step, and the critic's explained variance.

        The columns cross to the device once, and the epochs wait for it only if they may stop.
        """
        settings, estimator = self._settings, self.estimator
        rows, batch = self.on_device(rollout)
        counts = self._collectives.gather(len(rows), self._device)
        sizes = self._my_sizes(counts, self._num_minibatches(sum(counts) / len(counts)))
        parts = self._num_minibatches(len(rows))
        self._set_training(False)
        columns, explained_variance = estimator(rows, parts, sum(counts))
        batch |= columns

        may_stop = self.objective._may_stop_early()
        at_once = 1 if may_stop or settings.recompute_advantages else settings.num_epochs
        results, orders = [], rows.orders(rng, self._shuffler)
        choose = self._due_steps().__next__ if self._has_intervals else lambda: self.step
        for epoch in range(0, settings.num_epochs, at_once):
            if epoch and settings.recompute_advantages:
                self._set_training(False)
                batch |= estimator.recompute(rows, batch, parts, sum(counts))
            own = [*itertools.islice(orders, at_once)]
            results.append(self._epochs(choose, batch, rows, own, sizes))
            if may_stop:
                means = {name: values.mean() for name, values in _by_name(results[-1:]).items()}
                if self.objective.stop_after_epoch(means):
                    break
        if self._phase:
            names = [name for name in columns if name not in (*PREDICTED, "proximal_logp")]
            self._advantage_grids = {
                name: batch[name].unflatten(0, rows.grid["valid"].shape) for name in names
            }
        self._average_buffers()
        return _by_name(results), explained_variance

    def estimate(self, rollout: Rollout) -> tuple[Batch, Tensor]:
        """Return a full rollout's batch with its advantages, and the explained variance."""
        rows, batch = self.on_device(rollout)
        self._set_training(False)
        columns, explained_variance = self.estimator(rows, 1, len(rows))
        return batch | columns, explained_variance

    def estimate_again(self, rollout: Rollout, batch: Batch) -> Batch:
        rows, _ = self.on_device(rollout)
        self._set_training(False)
        return self.estimator.recompute(rows, batch, 1, len(rows))

    def step_on(self, batch: Batch, places: Tensor) -> Tensor:
        self._set_training(True)
        with torch.enable_grad():
            return self.step(gather(batch, places), len(places))

    def _keep_for_phase(
        self, phase: Phase, rollout: Rollout, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Keep the rollout. If the phase is then due, run it and return its metrics."""
        columns = {k: v for k, v in rollout.columns.items() if k not in PREDICTED}
        columns |= {name: grid.numpy(force=True) for name, grid in self._advantage_grids.items()}
        kept = [*self._kept, Rollout(rollout.obs, columns, rollout.tail_obs)]
        if len(kept) < phase.every:
            self._kept = kept
            return {}
        rows, batch = self.on_device(Rollout.side_by_side(kept))
        counts = self._collectives.gather(len(rows), self._device)
        per_rollout = self._num_minibatches(sum(counts) / len(counts) / len(kept))
        sizes = self._my_sizes(counts, per_rollout * len(kept))
        self._set_training(False)
        parts = len(kept) * self._num_minibatches(len(rows) / len(kept))
        batch |= self.estimator.predict_all(rows, parts)
        with torch.no_grad(), learning_precision(self._device, self._settings.bf16):
            first = next(rows.minibatches(batch, [np.arange(len(rows))], sizes))
            terms = phase.loss(first)  # their names say which optimisers take part
        step = self._step_for(self._optimizers_of(terms), phase.loss)
        assert step
        step.accelerate(self._is_accelerated)
        orders = [*rows.orders(rng, Shuffler(phase.epochs, self._device))]
        results = self._epochs(lambda: step, batch, rows, orders, sizes)
        self._average_buffers()
        metrics = self._checked_means(step, _by_name([results]))
        self._kept = []
        return metrics

    def on_device(self, rollout: Rollout) -> tuple[Minibatcher, Batch]:
        model = self._settings.model
        length = model.max_seq_len if model.is_recurrent else None
        rows = Minibatcher(rollout, length, self._device, self.objective.needs_next_obs)
        batch = as_batch({k: v for k, v in rows.columns.items() if k not in ("valid", "tail")})
        return rows, batch | rows.observations

    def _my_sizes(self, rows_per_learner: list[int], wanted: int) -> list[int]:
        sizes: list[int] = minibatch_sizes(rows_per_learner, wanted)[
            self._collectives.rank
        ].tolist()
        return sizes

    def _due_steps(self) -> Iterator[OptimizerStep]:
        count = self.optimizer.steps
        while step := self._step_for(self._due_after(count)):
            step.accelerate(self._is_accelerated)
            yield step
            count += 1

    def _num_minibatches(self, rows: float) -> int:
        settings: OnPolicySettings = self._settings
        size = settings.minibatch_size
        return math.ceil(rows / size) if size and self._is_multi_agent else settings.num_minibatches

    def _epochs(
        self,
        next_step: Callable[[], OptimizerStep],
        batch: Batch,
        rows: Minibatcher,
        orders: list[Indices],
        sizes: list[int],
    ) -> _Results:
        """Take a step on each minibatch of each order, with as little Python as the case allows."""
        self._set_training(True)
        width = self._padded_width(rows, sizes)
        is_plain_loop = self.step.compiles_loss and not (
            self._has_intervals or self._targets.tensors
        )
        if is_plain_loop and not self._is_on_gpu:
            step, wholes = next_step(), rows.minibatches(batch, orders, [len(rows)])
            return {step: [result for whole in wholes for result in step.epoch(whole, sizes)]}
        if is_plain_loop and self._have_one_shape(rows, sizes, width) and next_step() is self.step:
            return {self.step: self._captured_steps(batch, *rows.table(orders, len(sizes), width))}
        results: _Results = collections.defaultdict(list)
        minibatches = rows.minibatches(batch, orders, sizes, width)
        for size, minibatch in zip(sizes * len(orders), minibatches, strict=True):
            step = next_step()
            results[step].append(step(minibatch, size))
            self._targets.follow(self._env_steps)
        return results

    def _padded_width(self, rows: Minibatcher, sizes: list[int]) -> int | None:
        """Return the rows to pad each minibatch to, so that a GPU meets few shapes."""
        if not (self._is_on_gpu and self.step.compiles_loss and self.objective._is_row_mean()):
            return None
        if not self._is_usual(rows):
            return rounded_up(sizes[0])
        return None if sizes[-1] * len(sizes) == rows.size else -(-rows.size // len(sizes))

    def _have_one_shape(self, rows: Minibatcher, sizes: list[int], width: int | None) -> bool:
        """Whether whole epochs can be a graph: they need no all-reduce, and never change shape."""
        if self._collectives.size > 1 or self._settings.model.is_recurrent:
            return False
        return self._is_usual(rows) and (bool(width) or sizes[-1] * len(sizes) == rows.size)

    def _is_usual(self, rows: Minibatcher) -> bool:
        """Whether the rollout has the size that the settings ask for, as the next ones will."""
        size = rows.size * self._collectives.size
        return size == self._settings.iteration_length and not self._is_multi_agent


def _by_name(epochs: list[_Results]) -> Batch:
    """Return each metric's values, one for each optimiser step that reported it."""
    parts = collections.defaultdict[str, list[Tensor]](list)
    for step in dict.fromkeys(step for epoch in epochs for step in epoch):
        results = [result for epoch in epochs for result in epoch.get(step, ())]
        for name, values in step.by_name(results).items():
            parts[name].append(values)
    return {name: torch.cat(own) if own[1:] else own[0] for name, own in parts.items()}
