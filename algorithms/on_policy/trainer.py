"""One update: from a rollout to new weights, by epochs of minibatches."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.on_policy.objective import Batch, Objective
from rollcast.errors import InputError
from rollcast.nn.inputs import Inputs, to_inputs, to_tensor
from rollcast.nn.runtime import keep_freed_memory
from rollcast.preprocessing.spaces import Array
from rollcast.settings.schedules import schedules_in, value_at
from rollcast.training import step_metrics
from rollcast.training.collectives import Collectives
from rollcast.training.minibatches import Minibatcher, minibatch_sizes
from rollcast.training.optimizer import FlatAdam
from rollcast.training.optimizer_step import TOTAL_LOSS, OptimizerStep
from rollcast.training.rollout import Rollout
from rollcast.training.trace_checks import Attributes


class OnPolicyTrainer:
    def __init__(self, objective: Objective[Any], collectives: Collectives) -> None:
        self.objective, self._collectives = objective, collectives
        self._settings, self._network = objective.settings, objective.network
        self.optimizer = FlatAdam(self._network, self._settings.adam_epsilon)
        self._device = self.optimizer.weights.device
        if not self._network.trunk.is_plain:
            keep_freed_memory()
        self._network.use_bf16(self._settings.bf16)
        is_regular = not (self._settings.model.is_recurrent or self._network.trunk.graphs)
        self._attributes = Attributes(objective)
        self.step = OptimizerStep(
            self._loss,
            self._apply,
            self.optimizer,
            collectives,
            self._settings.compile is True,
            is_regular,
            is_small=not self._network.trunk.images,
        )

    def update(self, rollout: Rollout, env_steps: int, rng: np.random.Generator) -> dict[str, Any]:
        """Learn from `rollout`, with schedules at `env_steps`. All learners get the same metrics.

        If anything fails, the weights and the optimiser are left as they were.
        """
        metrics: dict[str, Any] = {}
        for name, schedule in schedules_in(self._settings).items():
            key = "default_optimizer_learning_rate" if name == "lr" else f"curr_{name}"
            metrics[key] = value_at(schedule, env_steps)
            self.objective.current[name].fill_(metrics[key])

        with self.optimizer.all_or_nothing(
            *self.objective.state.values(), *self._network.buffers()
        ):
            steps, explained_variance = self.train(rollout, rng)
            by_step = {name: values.tolist() for name, values in steps.items()}
            checked = {k: v for k, v in by_step.items() if k not in self.objective.logged}
            where = "of this update. Look for very large rewards or observations, or lower `lr`."
            step_metrics.require_finite(checked, self.optimizer.weights, where)
        metrics |= step_metrics.means(by_step)
        metrics["vf_explained_var"] = explained_variance.item()
        self.objective.after_update(metrics)
        if self.step.freezes_loss:
            self._attributes.require_unchanged()
        return metrics

    def state(self) -> dict[str, Any]:
        objective = {name: t.numpy(force=True).copy() for name, t in self.objective.state.items()}
        return {"optimizers": {"policy": self.optimizer.state()}, "objective": objective}

    def load_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state(state["optimizers"]["policy"])
        for name in self.objective.state.keys() & state["objective"].keys():
            self.objective.state[name].copy_(torch.tensor(state["objective"][name]))

    def train(self, rollout: Rollout, rng: np.random.Generator) -> tuple[Batch, Tensor]:
        """Return each metric at each optimiser step, and the critic's explained variance.

        The columns cross to the device once, and nothing here reads a value back from it.
        """
        settings, collectives, model = self._settings, self._collectives, self._settings.model
        rows = Minibatcher(rollout, model.max_seq_len if model.is_recurrent else None, self._device)
        grid: Batch = {name: self._to_device(column) for name, column in rollout.columns.items()}
        tail_obs, places = to_inputs(rollout.tail_obs, self._device), self._to_device(rows.places)
        counts = collectives.gather(len(rows), self._device)
        sizes = minibatch_sizes(counts, settings.num_minibatches)
        batch = _rows({k: v for k, v in grid.items() if k not in ("valid", "tail")}, places)

        def advantages(predicted: Batch) -> Batch:
            whole = grid | {k: _spread(v, places, grid["valid"]) for k, v in predicted.items()}
            return self._advantages(whole | {"obs": rows.grid}, tail_obs, places, sum(counts))

        with torch.no_grad():
            batch |= (before := self._predict(rows, batch["actions"]))
            batch |= advantages(before)
            _, spread = collectives.mean_and_variance(batch["value_targets"], sum(counts))
            errors = batch["value_targets"] - batch["vf_preds"]
            explained_variance = 1 - collectives.mean_and_variance(errors, sum(counts))[1] / spread

        steps: list[Tensor] = []
        for epoch in range(settings.num_epochs):
            if epoch and settings.recompute_advantages:
                with torch.no_grad():
                    values = self._predict(rows, batch["actions"])["vf_preds"]
                    batch |= advantages(before | {"vf_preds": values})
            steps += (latest := self._epoch(batch, rows, rows.shuffled(rng), sizes))
            means = {name: values.mean() for name, values in self.step.by_name(latest).items()}
            if self.objective.stop_after_epoch(means):
                break
        if model.custom_encoder and collectives.size > 1:
            self._agree_on_buffers()
        return self.step.by_name(steps), explained_variance

    def _agree_on_buffers(self) -> None:
        """Each learner has moved its own batch norm's statistics, and only one copy is saved."""
        for buffer in self._network.buffers():
            if buffer.is_floating_point():
                self._collectives.sum(buffer).div_(self._collectives.size)
        if self.objective.target:
            self.objective.target.take_buffers()

    def _predict(self, rows: Minibatcher, actions: Tensor) -> Batch:
        """In one pass, or where activations are large, in parts of a minibatch's size."""
        count = 1 if self._network.eval().trunk.is_plain else self._settings.num_minibatches
        (sizes,) = minibatch_sizes([len(rows)], count)
        parts, observations = [], rows.observations(np.arange(len(rows)), sizes.tolist())
        for obs, taken in zip(observations, actions.split(sizes.tolist()), strict=True):
            distribution, values = self._network(obs)
            parts.append((distribution.inputs(), distribution.log_prob(taken), values))
        columns = map(torch.cat, zip(*parts, strict=True))
        return dict(zip(("action_dist_inputs", "action_logp", "vf_preds"), columns, strict=True))

    def _advantages(self, grid: Batch, tail_obs: Inputs, rows: Tensor, total_rows: int) -> Batch:
        tail = grid["tail"]
        tail_values = self._network.values(tail_obs).take(tail)
        next_values = torch.where(tail >= 0, tail_values, grid["vf_preds"].roll(-1, 0))
        columns = _rows(self.objective.advantages({**grid, "next_vf_preds": next_values}), rows)
        if self._settings.normalize_advantages:
            mean, variance = self._collectives.mean_and_variance(columns["advantages"], total_rows)
            columns["advantages"] = (columns["advantages"] - mean) / (variance.sqrt() + 1e-8)
        return columns

    def _epoch(self, batch: Batch, rows: Minibatcher, order: Array, sizes: Array) -> list[Tensor]:
        self._network.train()  # for a custom encoder's dropout or batch norm
        own_sizes, index = sizes[self._collectives.rank].tolist(), self._to_device(order)
        parts = {name: each.index_select(0, index).split(own_sizes) for name, each in batch.items()}
        parts["obs"] = rows.observations(order, own_sizes)
        return [
            self.step(dict(zip(parts, columns, strict=True)), size)
            for size, *columns in zip(own_sizes, *parts.values(), strict=True)
        ]

    def _loss(self, minibatch: Batch) -> Batch:
        self.objective.logged.clear()
        terms = self.objective.loss(minibatch)
        total = sum_of_terms(terms)
        if repeated := self.objective.logged.keys() & {*terms, TOTAL_LOSS}:
            raise InputError(f"`{min(repeated)}` is logged, and is also the name of a loss term.")
        return {**terms, TOTAL_LOSS: total, **self.objective.logged}

    def _apply(self, gradient: Tensor) -> Tensor:
        current = self.objective.current
        decay = current["weight_decay"] if self._settings.weight_decay else None
        norm = self.optimizer.step(gradient, current["lr"], current.get("grad_clip"), decay)
        if self.objective.target:
            self.objective.target.follow()
        return norm

    def _to_device(self, array: Array) -> Tensor:
        return to_tensor(array, self._device)


def _spread(column: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_rows`, with zeros where there is no transition."""
    whole: Tensor = column.new_zeros(like.numel(), *column.shape[1:]).index_copy_(0, places, column)
    return whole.view(*like.shape, *column.shape[1:])


def _rows(grid: Batch, rows: Tensor) -> Batch:
    return {name: column.flatten(0, 1).index_select(0, rows) for name, column in grid.items()}


def sum_of_terms(terms: Batch) -> Tensor:
    if not isinstance(terms, dict) or not terms:
        raise InputError("`loss` should return a dict with at least one named term.")
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.ndim:
            found = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
            raise InputError(f"The loss term `{name}` should be a scalar tensor, not {found}.")
    total: Tensor = functools.reduce(torch.add, terms.values())
    return total
