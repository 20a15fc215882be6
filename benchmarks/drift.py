"""The sizes of a legged robot with next to no physics, so that the library is what is timed."""

from types import MappingProxyType

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

import rollcast

OBSERVATIONS, ACTIONS, HORIZON = 48, 12, 1000
OBSERVATION_SPACE = gym.spaces.Box(-np.inf, np.inf, (OBSERVATIONS,))
ACTION_SPACE = gym.spaces.Box(-1, 1, (ACTIONS,))


def advance(state, actions):
    """Return the next state and the rewards."""
    state = 0.9 * state + 0.1 * actions.clamp(-1, 1).tile(OBSERVATIONS // ACTIONS)
    return state, -state.square().mean(-1)


class Drift(rollcast.TensorEnv):
    observation_space, action_space, max_episode_steps = OBSERVATION_SPACE, ACTION_SPACE, HORIZON

    def reset(self, random):
        return random.normal(OBSERVATIONS)

    def step(self, state, actions, random):
        state, rewards = advance(state, actions)
        return state, rewards, torch.zeros_like(rewards, dtype=torch.bool)


class DriftSimulator(gym.vector.VectorEnv):
    """The same as a user's own torch simulator, which keeps its state and resets itself."""

    metadata = MappingProxyType({"autoreset_mode": AutoresetMode.SAME_STEP})
    single_observation_space, single_action_space = OBSERVATION_SPACE, ACTION_SPACE

    def __init__(self, num_envs, device="cpu", horizon=HORIZON):
        self.num_envs, self.device, self.horizon = num_envs, torch.device(device), horizon
        self.observation_space = batch_space(OBSERVATION_SPACE, num_envs)
        self.action_space = batch_space(ACTION_SPACE, num_envs)
        self.generator = torch.Generator(self.device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self._fresh()
        self.age = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return self.state, {}

    def step(self, actions):
        final, rewards = advance(self.state, actions)
        truncated = self.age + 1 >= self.horizon
        self.state = torch.where(truncated[:, None], self._fresh(), final)
        self.age = (self.age + 1) * ~truncated
        return self.state, rewards, torch.zeros_like(truncated), truncated, {"final_obs": final}

    def _fresh(self):
        shape = (self.num_envs, OBSERVATIONS)
        return torch.randn(shape, generator=self.generator, device=self.device)
