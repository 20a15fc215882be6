"""An env of your own. Train on it with `rollcast train examples/corridor.yaml`."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Walk to the far end. Every step costs 1."""

    def __init__(self, length=8):
        self.length = length
        self.observation_space = gym.spaces.Box(0.0, 1.0, (1,))
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._observe(), {}

    def step(self, action):
        self.position = max(self.position + (1 if action else -1), 0)
        return self._observe(), -1.0, self.position == self.length, False, {}

    def _observe(self):
        return np.array([self.position / self.length], np.float32)
