"""One learner's part in training a dynamics model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.dynamics.buffer import WindowBuffer
from rollcast.algorithms.dynamics.model_settings import DynamicsSettings
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.steps import Steps, has_successor
from rollcast.errors import InputError, notices
from rollcast.preprocessing.features import joined
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.schedules import value_at
from rollcast.training import step_metrics
from rollcast.training.collectives import Collectives
from rollcast.training.losses import masked_mean
from rollcast.training.minibatches import minibatch_sizes
from rollcast.training.optimizer import FlatAdam
from rollcast.training.optimizer_step import TOTAL_LOSS, OptimizerStep

_ADAM_EPSILON = 1e-8
LOSSES = ("obs_loss", "action_loss", "reward_loss")


def losses(network: DynamicsNetwork, windows: dict[str, Tensor]) -> Tensor:
    """The mean negative log-likelihoods of `LOSSES`.

    Steps 0 to S-2 predict the observations and actions of 1 to S-1, and their own rewards.
    """
    hidden = windows["hidden"]
    windows = {name: column.transpose(0, 1) for name, column in windows.items()}
    predicted = network.forward(windows["obs"][:-1], windows["actions"][:-1], hidden)
    obs, actions, observed, acted = (
        windows[name][1:].flatten(0, 1) for name in ("obs", "actions", "observed", "acted")
    )
    log_likelihoods = (
        masked_mean(predicted.observation.log_prob(obs), observed),
        masked_mean(predicted.action.log_prob(network.actions.target(actions)), acted),
        predicted.reward.log_prob(windows["rewards"][:-1].flatten()).mean(),
    )
    return -torch.stack(log_likelihoods)


class DynamicsTrainer:
    def __init__(
        self,
        network: DynamicsNetwork,
        settings: DynamicsSettings,
        collectives: Collectives,
        lanes: int,
        accelerate: bool = False,
        policy_learns: bool = False,
    ) -> None:
        self.network, self._settings, self._collectives, self._lanes = (
            network,
            settings,
            collectives,
            lanes,
        )
        self._policy_learns = policy_learns
        self.optimizer = FlatAdam(network, _ADAM_EPSILON)
        self._device, number = self.optimizer.weights.device, self.optimizer.weights.new_tensor
        self._coefficients = number([getattr(settings, f"{name}_coef") for name in LOSSES])
        self._max_norm = number(settings.grad_clip) if settings.grad_clip else None
        self._lr = number(0.0)
        self._step = OptimizerStep(self.terms, self._apply, self.optimizer, collectives, accelerate)
        self._moments = {
            k: RunningMeanStd.empty(scale.mean.shape) for k, scale in network.scales.items()
        }
        self._new_steps = 0  # of all learners, since training last ran
        self.load_memory(None)

    def add(self, lanes: Sequence[Steps]) -> Tensor:
        """Keep each env's new steps. Returns the hidden state before each row, lane by lane."""
        network, steps = self.network, joined(lanes)
        bounds = np.cumsum([0, *(len(lane["first"]) for lane in lanes)])
        filled = np.flatnonzero(np.diff(bounds))
        begins = steps["first"].copy()
        begins[bounds[filled]] = True
        self._follow(steps | {"first": begins})

        sequence, initial = begins.cumsum() - 1, network.blank(int(begins.sum()))
        going_on = filled[~steps["first"][bounds[filled]]]
        initial[sequence[bounds[going_on]]] = network.tensor(self._hidden[going_on])
        inputs = (network.tensor(steps["obs"]), network.tensor(steps["actions"]))
        before, after = network.hidden_states(*inputs, np.flatnonzero(begins), initial)
        self._hidden[filled] = after.numpy(force=True)[sequence[bounds[filled + 1] - 1]]
        for lane, hidden in enumerate(np.split(before.numpy(force=True), bounds[1:-1])):
            self.buffer.add(lane, lanes[lane] | {"hidden": hidden})
        self._new_steps += sum(self._collectives.gather(int(steps["acted"].sum()), self._device))
        return before

    def train(self, env_steps: int, rng: np.random.Generator) -> dict[str, Any]:
        """Run the epochs, if enough steps have come. All learners get the same metrics."""
        settings, collectives = self._settings, self._collectives
        held = sum(collectives.gather(len(self.buffer), self._device))
        lr = value_at(settings.lr, env_steps)
        metrics = {"buffer_steps": held, "default_optimizer_learning_rate": lr, "num_updates": 0}
        if (
            held < settings.minimum_dataset_size
            or self._new_steps < settings.minimum_new_data_count
        ):
            return metrics
        starts = self.buffer.window_starts(settings.window_length)
        counts = collectives.gather(min(len(starts), settings.windows_per_epoch), self._device)
        if not all(counts):
            self._say_if_episodes_are_too_short()
            return metrics

        sizes = minibatch_sizes(counts, math.ceil(max(counts) / settings.windows_per_update))
        self._lr.fill_(lr)
        with self.optimizer.all_or_nothing():
            steps = []
            for _ in range(settings.max_epochs):
                drawn = rng.choice(starts, counts[collectives.rank], replace=False)
                steps += self._epoch(drawn, sizes[collectives.rank].tolist())
            by_step = {name: values.tolist() for name, values in self._step.by_name(steps).items()}
            where = "of the dynamics model. Lower its `lr`."
            step_metrics.require_finite(by_step, self.optimizer.weights, where)
        self._new_steps = 0
        return metrics | step_metrics.means(by_step)

    def terms(self, windows: dict[str, Tensor]) -> dict[str, Tensor]:
        terms = losses(self.network, windows)
        return dict(zip(LOSSES, terms, strict=True)) | {TOTAL_LOSS: terms @ self._coefficients}

    def _apply(self, gradient: Tensor) -> Tensor:
        return self.optimizer.step(gradient, self._lr, self._max_norm, None)

    def _epoch(self, starts: Array, sizes: list[int]) -> list[Tensor]:
        drawn = self.buffer.windows(starts, self._settings.window_length)
        parts = [self.network.tensor(column).split(sizes) for column in drawn.values()]
        return [
            self._step(dict(zip(drawn, columns, strict=True)), size)
            for size, *columns in zip(sizes, *parts, strict=True)
        ]

    def _follow(self, steps: Steps) -> None:
        """Bring the network's scales up to date."""
        obs, acted = steps["obs"], steps["acted"]
        rows = {
            "obs": obs[steps["observed"]],
            "change": np.diff(obs, axis=0)[has_successor(steps)[:-1]],
            "actions": steps["actions"][acted],
            "rewards": steps["rewards"][acted, None],
        }
        for name, scale in self.network.scales.items():
            self._moments[name] += self._collectives.moments(rows[name], self._device)
            scale.follow(self._moments[name])

    def _say_if_episodes_are_too_short(self) -> None:
        length = self._settings.window_length
        fewest = int(self.buffer.sizes.min())
        if min(self._collectives.gather(fewest, self._device)) < length:
            return
        # A policy that learns changes its episodes, so it has until the buffer is full.
        is_full = all(self._collectives.gather(fewest == self.buffer.capacity, self._device))
        if not self.optimizer.steps and (is_full or not self._policy_learns):
            raise InputError(f"`window_length` ({length}) is longer than every episode so far.")
        notices.warning(
            "The dynamics model waits: no recent episode is as long as `window_length` (%d).",
            length,
        )

    def state(self) -> dict[str, Any]:
        """What all learners have in common, beside the weights."""
        moments = {name: each.as_dict() for name, each in self._moments.items()}
        return {
            "optimizer": self.optimizer.state(),
            "moments": moments,
            "new_steps": self._new_steps,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state(state["optimizer"])
        self.load_moments(state["moments"])
        self._new_steps = state["new_steps"]

    def load_moments(self, moments: dict[str, Any]) -> None:
        self._moments = {name: RunningMeanStd(**each) for name, each in moments.items()}

    def memory(self) -> dict[str, Any]:
        """What is this learner's own."""
        return {"buffer": self.buffer.contents(), "hidden": self._hidden.copy()}

    def load_memory(self, memory: dict[str, Any] | None) -> bool:
        """Returns whether it fits this learner's envs. Otherwise the buffer starts empty."""
        self.buffer = WindowBuffer(self._lanes, self._settings.buffer_size // self._lanes)
        self._hidden = np.zeros((self._lanes, self.network.spec.model.cell_size), np.float32)
        if memory is None or len(memory["buffer"]) != self._lanes:
            return False
        self._hidden[:] = memory["hidden"]
        for lane, steps in enumerate(memory["buffer"]):
            if steps:
                self.buffer.add(lane, steps)
        return True
