"""Trains a dynamics model on one learner: alone, or as a policy's curiosity."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast import seeding
from rollcast.algorithms.dynamics import sources
from rollcast.algorithms.dynamics.buffer import Steps, WindowBuffer, has_successor, transitions
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import CuriositySettings, DynamicsSettings
from rollcast.collect.rewards import NORMALIZED_LIMIT
from rollcast.collect.rollout import Rollout, envs_of_learner
from rollcast.data.dataset import check_learner_data
from rollcast.engine.losses import masked_mean
from rollcast.engine.minibatches import minibatch_sizes
from rollcast.engine.trainer import Trainer, TrainerContext, UpdateRequest
from rollcast.errors import InputError, notices
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.optim.adam import FlatAdam
from rollcast.optim.collectives import Collectives
from rollcast.optim.step import TOTAL_LOSS, OptimizerStep
from rollcast.preprocessing.features import concat_features, digest
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.schedules import value_at

LOSSES = ("obs_loss", "action_loss", "reward_loss")


def losses(network: DynamicsNetwork, windows: dict[str, Tensor]) -> Tensor:
    """Return the mean negative log-likelihoods, in the order of `LOSSES`.

    Each step of a window but the last predicts its reward, and the next observation and action.
    """
    hidden = windows["hidden"]
    windows = {name: column.transpose(0, 1) for name, column in windows.items()}
    predicted = network.forward(windows["obs"][:-1], windows["actions"][:-1], hidden)
    obs, actions, observed, acted = (
        windows[name][1:].flatten(0, 1) for name in ("obs", "actions", "observed", "acted")
    )
    log_likelihoods = (
        masked_mean(predicted.observation.log_prob(obs), observed),
        masked_mean(predicted.action.log_prob(actions), acted),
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
        num_envs: int,
        policy_learns: bool = False,
    ) -> None:
        self.network, self._settings, self._collectives = network, settings, collectives
        self._num_envs, self._policy_learns = num_envs, policy_learns
        self.optimizer = FlatAdam(network)
        self._device = self.optimizer.weights.device
        number = self.optimizer.weights.new_tensor
        self._coefficients = number([getattr(settings, f"{name}_coef") for name in LOSSES])
        self._max_norm = number(settings.grad_clip) if settings.grad_clip else None
        self._lr = number(0.0)
        self._step = OptimizerStep(
            self.losses, self._apply, self.optimizer, collectives, accelerate=False
        )
        self._stats = {
            k: RunningMeanStd.empty(scale.mean.shape) for k, scale in network.scales.items()
        }
        self._new_steps = 0  # over all learners, since the model was last trained
        DynamicsTrainer.load_buffer(self, None)

    def accelerate(self, is_wanted: bool) -> None:
        self._step.accelerate(is_wanted)

    def add(self, by_env: Sequence[Steps]) -> Tensor:
        """Add each env's new steps to the buffer. Returns the hidden state before each row."""
        network, steps = self.network, concat_features(by_env)
        bounds = np.cumsum([0, *(len(part["first"]) for part in by_env)])
        filled = np.flatnonzero(np.diff(bounds))  # the envs that have new steps
        # A sequence begins with each episode, and with each env's first new step.
        begins = steps["first"].copy()
        begins[bounds[filled]] = True
        self._update_standardizers(steps | {"first": begins})

        sequence, initial = begins.cumsum() - 1, network.initial_hidden(int(begins.sum()))
        continuing = filled[~steps["first"][bounds[filled]]]
        initial[sequence[bounds[continuing]]] = network.tensor(self._hidden[continuing])
        inputs = (network.tensor(steps["obs"]), network.tensor(steps["actions"]))
        before, after = network.hidden_states(*inputs, np.flatnonzero(begins), initial)
        self._hidden[filled] = after.numpy(force=True)[sequence[bounds[filled + 1] - 1]]
        for env, hidden in enumerate(np.split(before.numpy(force=True), bounds[1:-1])):
            self.buffer.add(env, by_env[env] | {"hidden": hidden})
        self._new_steps += sum(self._collectives.gather(int(steps["acted"].sum()), self._device))
        return before

    def train(self, env_steps: int, rng: np.random.Generator) -> dict[str, Any]:
        """Run the epochs, if enough steps have come. All learners get the same metrics."""
        settings, collectives = self._settings, self._collectives
        held = sum(collectives.gather(len(self.buffer), self._device))
        lr = value_at(settings.lr, env_steps)
        metrics = {"buffer_steps": held, "default_optimizer_learning_rate": lr, "num_updates": 0}
        has_new_steps = self._new_steps >= settings.minimum_new_data_count
        if held < settings.minimum_dataset_size or not has_new_steps:
            return metrics
        starts = self.buffer.window_starts(settings.window_length)
        counts = collectives.gather(min(len(starts), settings.windows_per_epoch), self._device)
        if not all(counts):
            self._check_episodes_are_long_enough()
            return metrics

        sizes = minibatch_sizes(counts, math.ceil(max(counts) / settings.windows_per_update))
        self._lr.fill_(lr)
        with self.optimizer.rollback_on_error():
            steps = []
            for _ in range(settings.max_epochs):
                drawn = rng.choice(starts, counts[collectives.rank], replace=False)
                steps += self._epoch(drawn, sizes[collectives.rank].tolist())
            where = "of the dynamics model. Lower its `lr`."
            metrics |= self._step.checked_means(self._step.by_name(steps), where)
        self._new_steps = 0
        return metrics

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

    def _update_standardizers(self, steps: Steps) -> None:
        obs, acted = steps["obs"], steps["acted"]
        rows = {
            "obs": obs[steps["observed"]],
            "change": np.diff(obs, axis=0)[has_successor(steps)[:-1]],
            "actions": steps["actions"][acted],
            "rewards": steps["rewards"][acted, None],
        }
        for name, scale in self.network.scales.items():
            self._stats[name] += self._collectives.mean_std(rows[name], self._device)
            scale.set_stats(self._stats[name])

    def _check_episodes_are_long_enough(self) -> None:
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
        return {
            "optimizer": self.optimizer.state(),
            "moments": {name: stats.as_dict() for name, stats in self._stats.items()},
            "new_steps": self._new_steps,
        }

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        encoder = digest(read_weights(self.network.embedding))
        write_weights(self.network, weights)
        if digest(read_weights(self.network.embedding)) != encoder:
            DynamicsTrainer.load_buffer(self, None)  # its steps hold the old encoder's features
        if state:
            self._stats = {k: RunningMeanStd(**saved) for k, saved in state["moments"].items()}
        if state and "optimizer" in state:  # `init_from` brings only the statistics
            self.optimizer.load_state(state["optimizer"])
            self._new_steps = state["new_steps"]

    def buffer_state(self) -> dict[str, Any]:
        return {"buffer": self.buffer.contents(), "hidden": self._hidden.copy()}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        self.buffer = WindowBuffer(self._num_envs, self._settings.buffer_size // self._num_envs)
        self._hidden = np.zeros((self._num_envs, self.network.spec.model.cell_size), np.float32)
        if state is None or len(state.get("buffer", ())) != self._num_envs:
            return (
                "The dynamics model's buffer starts empty, since the learners or the envs have "
                "changed."
            )
        self._hidden[:] = state["hidden"]
        for env, steps in enumerate(state["buffer"]):
            if steps:
                self.buffer.add(env, steps)
        return None


class ForwardDynamicsTrainer(DynamicsTrainer, Trainer):
    """Trains on this learner's share of the runners' rollouts, or of a dataset's episodes."""

    def __init__(self, network: DynamicsNetwork, context: TrainerContext, sha256: Any) -> None:
        settings, collectives = context.settings, context.collectives
        self._batch_size = settings.train_batch_size_per_learner
        self._replay = None
        num_envs = 1  # a dataset's episodes are replayed as if by one env
        if settings.reads_data:
            spaces = (network.spec.reading.observation_space, network.spec.action_space)
            data, found = sources.open_data(settings, spaces, quietly=True)
            check_learner_data(sha256, found, settings, collectives.rank)
            self._replay = sources.EpisodeReplay(data, network, collectives)
        else:
            num_envs = envs_of_learner(settings.sampling().num_envs, collectives)
        super().__init__(network, settings, collectives, num_envs)
        self._first_compiled = settings.first_compiled_update()

    def update(
        self, rollout: Rollout | None, request: UpdateRequest, rng: np.random.Generator
    ) -> dict[str, Any]:
        if rollout:
            self.add(transitions(rollout.on_host(), self.network).by_env)
        elif self._replay:
            self.add([self._replay.take(self._batch_size, request.seed)])
        self.accelerate(request.updates >= self._first_compiled)
        return self.train(request.env_steps, rng)

    def load(self, weights: Weights, state: dict[str, Any] | None) -> None:
        super().load(weights, state)
        if self._replay:
            self._replay.drop_embeddings()

    def buffer_state(self) -> dict[str, Any]:
        return super().buffer_state() | {"position": self._replay and self._replay.position}

    def load_buffer(self, state: dict[str, Any] | None) -> str | None:
        notice = super().load_buffer(state)
        if self._replay:
            self._replay.position = state["position"] if state and not notice else (0, 0)
        return notice


class Curiosity:
    """Rewards a policy with the model's surprise (Achiam and Sastry 2017, arXiv:1703.01732)."""

    def __init__(
        self,
        network: DynamicsNetwork,
        settings: CuriositySettings,
        collectives: Collectives,
        envs: int,
        first_compiled: float = math.inf,
    ) -> None:
        self.trainer = DynamicsTrainer(network, settings, collectives, envs, policy_learns=True)
        self._settings, self._collectives = settings, collectives
        self._first_compiled = first_compiled
        self.buffer_state, self.load_buffer = self.trainer.buffer_state, self.trainer.load_buffer

    def rewrite(self, rollout: Rollout, request: UpdateRequest) -> tuple[Rollout, dict[str, Any]]:
        self.trainer.accelerate(request.updates >= self._first_compiled)
        position = (self._collectives.rank, request.iteration)
        rng = seeding.generator(request.seed, seeding.Stream.WINDOWS, *position)
        rewards, metrics = self.update(rollout, rollout.columns["rewards"], request.env_steps, rng)
        rollout = rollout.without_raw()
        rollout.columns["rewards"] = rewards
        return rollout, metrics

    def update(
        self, rollout: Rollout, env_rewards: Array, env_steps: int, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Any]]:
        """Return the rewards with the intrinsic ones added, and metrics. Then train the model."""
        settings, valid = self._settings, rollout.columns["valid"]
        surprise, device = self._surprise(rollout), self.trainer.optimizer.weights.device
        stats = self._collectives.mean_std(surprise, device)
        intrinsic = np.zeros(valid.shape, np.float32)
        standardized = (surprise - stats.mean) / stats.deviation
        intrinsic.T[valid.T] = standardized.clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)

        weight = value_at(settings.weight, env_steps)
        env_weight = value_at(settings.env_reward_weight, env_steps)
        metrics = {
            "intrinsic_reward_mean": float(stats.mean),
            "intrinsic_reward_std": float(stats.deviation),
            "curr_weight": weight,
            "curr_env_reward_weight": env_weight,
        }
        rewards = env_weight * env_rewards + weight * intrinsic
        return rewards, metrics | self.trainer.train(env_steps, rng)

    def state(self) -> dict[str, Any]:
        network = self.trainer.network
        model = {"spec": network.spec.as_dict(), "weights": read_weights(network)}
        return model | self.trainer.state()

    def load_state(self, state: dict[str, Any]) -> None:
        self.trainer.load(state["weights"], state)

    @torch.no_grad()
    def _surprise(self, rollout: Rollout) -> Array:
        """Buffer the rollout, and return -log p(next observation) of each step, env by env."""
        network = self.trainer.network
        by_env, next_obs = transitions(rollout, network)
        hidden, steps = self.trainer.add(by_env), concat_features(by_env)
        obs, actions = (network.tensor(steps[name][steps["acted"]]) for name in ("obs", "actions"))
        predicted = network.step(obs, actions, hidden[network.tensor(steps["acted"])]).observation
        return -predicted.log_prob(network.tensor(next_obs)).numpy(force=True)
