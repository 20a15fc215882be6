"""What the on-policy update works out before its epochs: log-probabilities, values, advantages."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollcast.algorithms.on_policy.objective import Objective
from rollcast.engine.minibatches import Minibatcher
from rollcast.nn.inputs import Batch, Inputs
from rollcast.nn.precision import learning_precision
from rollcast.nn.runtime import tanh_in_numpy
from rollcast.optim.accelerate import captured, fused
from rollcast.optim.collectives import Collectives
from rollcast.optim.nested import Nested
from rollcast.optim.step import CHUNK_ROWS

PREDICTED = ("action_dist_inputs", "action_logp", "vf_preds")
_NAME = "Computing the advantages"


class Estimator:
    """A grid's columns are [time, env, ...]. A batch's have those two axes merged into one.

    `predict`, `advantages` and `estimate` are functions of fixed-shape tensors and the weights.
    """

    def __init__(self, objective: Objective[Any], collectives: Collectives) -> None:
        self._objective, self._collectives = objective, collectives
        self._network, self._settings = objective.network, objective.settings
        self._device = device = self._network.device
        self._is_dense = self._network.trunk.has_numpy_forward and not self._network.state_size
        has_own_advantages = objective._replaces(Objective.advantages)
        self._can_replay = self._is_dense and collectives.size == 1 and not has_own_advantages
        self._replayed = Nested(
            self._estimate_all,
            lambda flat: captured(fused(flat, device, _NAME), device, _NAME, copies=False),
        )
        self._fused_predict = Nested(
            self.predict, lambda flat: fused(flat, device, _NAME, rows_vary=True)
        )
        self.is_accelerated = False

    def predict(self, obs: Inputs, actions: Tensor) -> Batch:
        distribution, values = self._network(obs)
        columns = (distribution.inputs(), distribution.log_prob(actions), values)
        return dict(zip(PREDICTED, columns, strict=True))

    def advantages(
        self, grid: Batch, tail_obs: Inputs, places: Tensor | None, total_rows: int
    ) -> Batch:
        """`places` are those of the valid rows, if any are not. `total_rows` is over learners."""
        settings, tail = self._settings, grid["tail"]
        tail_values = self._network.values(tail_obs)[tail]
        next_values = torch.where(tail >= 0, tail_values, grid["vf_preds"].roll(-1, 0))
        next_values = next_values.where(grid["valid"], 0)  # so that padding adds no advantage
        if not settings.use_gae:
            next_values = next_values.masked_fill(grid["truncateds"], 0)
        if length := settings.fragment_length:
            grid = grid | {"truncateds": grid["truncateds"].clone()}
            grid["truncateds"][length - 1 :: length].fill_(True)
        columns = as_batch(self._objective.advantages({**grid, "next_vf_preds": next_values}))
        if settings.normalize_advantages:
            mean, variance = self._moments(columns["advantages"], places, total_rows)
            columns["advantages"] = (columns["advantages"] - mean) / (variance.sqrt() + 1e-8)
        return columns

    def estimate(
        self,
        grid: Batch,
        predicted: Batch,
        tail_obs: Inputs,
        places: Tensor | None,
        total_rows: int,
    ) -> tuple[Batch, Tensor]:
        """Return the columns that the loss gets beside the rollout's, and explained variance."""
        columns = dict(predicted)
        if self._settings.sample_while_learning:
            columns["proximal_logp"] = columns["action_logp"]
        if "action_logp" in grid:
            stored = grid["action_logp"].flatten().where(grid["valid"].flatten(), 0)
            columns["action_logp"] = stored.where(~stored.isnan(), columns["action_logp"])
        grid = grid | _as_grid(columns, grid["valid"])
        columns |= self.advantages(grid, tail_obs, places, total_rows)
        targets = columns["value_targets"]
        _, variance = self._moments(targets, places, total_rows)
        _, unexplained = self._moments(targets - columns["vf_preds"], places, total_rows)
        return columns, 1 - unexplained / variance

    def _estimate_all(self, grid: Batch, tail_obs: Inputs) -> tuple[Batch, Tensor]:
        predicted = self.predict(grid["obs"], grid["actions"].flatten(0, 1))
        return self.estimate(grid, predicted, tail_obs, None, grid["valid"].numel())

    def _moments(self, column: Tensor, places: Tensor | None, total: int) -> tuple[Tensor, Tensor]:
        rows = column if places is None else column.index_select(0, places)
        return self._collectives.mean_and_variance(rows, total)

    @torch.no_grad()
    def __call__(
        self, rows: Minibatcher, minibatches: int, total_rows: int
    ) -> tuple[Batch, Tensor]:
        """Run `estimate` on a rollout. The next call may overwrite the results."""
        is_on_gpu = self._device.type == "cuda"
        with learning_precision(self._device, self._settings.bf16):
            if self.is_accelerated and is_on_gpu and self._can_replay and rows.has_fixed_shapes:
                results: tuple[Batch, Tensor] = self._replayed(rows.grid, rows.tail_obs)
                return results
            predicted = self.predict_all(rows, minibatches)
            return self.estimate(rows.grid, predicted, rows.tail_obs, rows.places, total_rows)

    @torch.no_grad()
    def recompute(
        self, rows: Minibatcher, batch: Batch, minibatches: int, total_rows: int
    ) -> Batch:
        """Return new advantages for `batch`, from the critic as it is now."""
        before = {name: batch[name] for name in (*PREDICTED, "proximal_logp") if name in batch}
        before["vf_preds"] = self.predict_all(rows, minibatches)["vf_preds"]
        grid = rows.grid | _as_grid(before, rows.grid["valid"])
        with learning_precision(self._device, self._settings.bf16):
            return self.advantages(grid, rows.tail_obs, rows.places, total_rows)

    @torch.no_grad()
    def predict_all(self, rows: Minibatcher, minibatches: int) -> Batch:
        """Run `predict` on all valid rows, a minibatch at a time if the activations are large."""
        predict: Any = self.predict
        count = 1 if self._network.trunk.has_numpy_forward else minibatches
        mode: Any = contextlib.nullcontext()
        if self._is_dense and self._device.type == "cpu":
            count = -(-len(rows) // CHUNK_ROWS)
            if self.is_accelerated and count > 1:
                predict = self._fused_predict
            elif self.is_accelerated:  # too few rows to repay compiling
                mode = _NumpyTanh()
        with learning_precision(self._device, self._settings.bf16), mode:
            parts = [predict(obs, actions) for obs, actions in rows.in_order(count)]
        return {name: rows.scattered([part[name] for part in parts]) for name in PREDICTED}


class _NumpyTanh(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return tanh_in_numpy(*args) if func is torch.tanh else func(*args, **kwargs or {})


def as_batch(grid: Batch) -> Batch:
    return {name: column.flatten(0, 1) for name, column in grid.items()}


def _as_grid(batch: Batch, like: Tensor) -> Batch:
    return {name: column.unflatten(0, like.shape) for name, column in batch.items()}
