"""One learner's part in training a dynamics model."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.dynamics import sources
from rollcast.algorithms.dynamics.buffer import Steps, WindowBuffer, has_successor, transitions
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import DynamicsSettings
from rollcast.data.dataset import check_learner_data
from rollcast.errors import InputError, notices
from rollcast.nn.weights import Weights, write_weights
from rollcast.preprocessing.features import joined
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.schedules import value_at
from rollcast.training.collectives import Collectives
from rollcast.training.losses import masked_mean
from rollcast.training.minibatches import minibatch_sizes
from rollcast.training.optimizer import FlatAdam
from rollcast.training.optimizer_step import TOTAL_LOSS, OptimizerStep, means, require_finite
from rollcast.training.rollout import Rollout, envs_of_learner
from rollcast.training.trainer import Trainer, TrainerContext, UpdateRequest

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
    """Trains the model on windows of recent steps, for ForwardDynamics and for curiosity."""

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
        self._step = OptimizerStep(
            self.losses, self._apply, self.optimizer, collectives, accelerate
        )
        self._moments = {
            k: RunningMeanStd.empty(scale.mean.shape) for k, scale in network.scales.items()
        }
        self._new_steps = 0  # of all learners, since training last ran
        DynamicsTrainer.load_buffer(self, None)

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
            require_finite(by_step, self.optimizer.weights, where)
        self._new_steps = 0
        return metrics | means(by_step)

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        terms = losses(self.network, batch)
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
        moments = {name: each.as_dict() for name, each in self._moments.items()}
        return {
            "optimizer": self.optimizer.state(),
            "moments": moments,
            "new_steps": self._new_steps,
        }

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        write_weights(self.network, weights)
        if state:
            self._moments = {name: RunningMeanStd(**own) for name, own in state["moments"].items()}
        if state and "optimizer" in state:  # `init_from` brings only the statistics
            self.optimizer.load_state(state["optimizer"])
            self._new_steps = state["new_steps"]

    def buffer_state(self) -> dict[str, Any]:
        return {"buffer": self.buffer.contents(), "hidden": self._hidden.copy()}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        self.buffer = WindowBuffer(self._lanes, self._settings.buffer_size // self._lanes)
        self._hidden = np.zeros((self._lanes, self.network.spec.model.cell_size), np.float32)
        if state is None or len(state["buffer"]) != self._lanes:
            return (
                "The dynamics model's buffer starts empty, since the learners or the envs have "
                "changed."
            )
        self._hidden[:] = state["hidden"]
        for lane, steps in enumerate(state["buffer"]):
            if steps:
                self.buffer.add(lane, steps)
        return None


class ForwardDynamicsTrainer(DynamicsTrainer, Trainer):
    """Its new steps are a share of the runners' rollouts, or of a dataset's episodes."""

    def __init__(self, network: DynamicsNetwork, context: TrainerContext, sha256: Any) -> None:
        settings, collectives = context.settings, context.collectives
        self._batch_size = settings.train_batch_size_per_learner
        self._replay, lanes = None, 1
        if settings.reads_data:
            spaces = (network.spec.reading.observation_space, network.spec.action_space)
            data, found = sources.open_data(settings, spaces, quietly=True)
            check_learner_data(sha256, found, settings, collectives.rank)
            self._replay = sources.Replay(data, network, collectives)
        else:
            lanes = envs_of_learner(settings.sampling().num_envs, collectives)
        super().__init__(network, settings, collectives, lanes, settings.compile is True)

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        if rollout:
            self.add(transitions(rollout, self.network).lanes)
        elif self._replay:
            self.add([self._replay.take(self._batch_size, request.seed)])
        return self.train(request.env_steps, rng)

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        super().load(weights, state)
        if self._replay:
            self._replay.forget()

    def buffer_state(self) -> dict[str, Any]:
        return super().buffer_state() | {"position": self._replay and self._replay.position}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        notice = super().load_buffer(state)
        if self._replay:
            self._replay.position = state["position"] if state and not notice else (0, 0)
        return notice
