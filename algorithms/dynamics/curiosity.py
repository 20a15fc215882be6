"""Reward a policy with a dynamics model's surprise (Achiam and Sastry 2017, arXiv:1703.01732)."""

from typing import Any

import numpy as np
import torch

from rollcast.algorithms.dynamics.buffer import transitions
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.settings import CuriositySettings
from rollcast.algorithms.dynamics.trainer import DynamicsTrainer
from rollcast.nn.weights import read_weights
from rollcast.preprocessing.features import joined
from rollcast.preprocessing.spaces import Array
from rollcast.settings.schedules import value_at
from rollcast.training.collectives import Collectives
from rollcast.training.rewards import NORMALIZED_LIMIT
from rollcast.training.rollout import Rollout


class Curiosity:
    def __init__(
        self,
        network: DynamicsNetwork,
        settings: CuriositySettings,
        collectives: Collectives,
        envs: int,
        accelerate: bool = False,
    ) -> None:
        self.trainer = DynamicsTrainer(
            network, settings, collectives, envs, accelerate, policy_learns=True
        )
        self._settings, self._collectives = settings, collectives

    def update(
        self, rollout: Rollout, env_rewards: Array, env_steps: int, rng: np.random.Generator
    ) -> tuple[Array, dict[str, Any]]:
        """Return the rewards to learn from, and metrics. The model learns after its surprise."""
        settings, valid = self._settings, rollout.columns["valid"]
        surprise, device = self._surprise(rollout), self.trainer.optimizer.weights.device
        moments = self._collectives.moments(surprise, device)
        intrinsic = np.zeros(valid.shape, np.float32)
        standardized = (surprise - moments.mean) / moments.deviation
        intrinsic.T[valid.T] = standardized.clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)

        weight = value_at(settings.weight, env_steps)
        env_weight = value_at(settings.env_reward_weight, env_steps)
        metrics = {
            "intrinsic_reward_mean": float(moments.mean),
            "intrinsic_reward_std": float(moments.deviation),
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
        """-log p(next observation), for each transition, env by env."""
        network = self.trainer.network
        lanes, next_obs = transitions(rollout, network)
        hidden, steps = self.trainer.add(lanes), joined(lanes)
        obs, actions = (network.tensor(steps[name][steps["acted"]]) for name in ("obs", "actions"))
        predicted = network.step(obs, actions, hidden[network.tensor(steps["acted"])]).observation
        return -predicted.log_prob(network.tensor(next_obs)).numpy(force=True)
