"""An env as pure functions of tensors: each of many points has to reach the origin."""

import torch
from gymnasium import spaces

from rollcast import TensorEnv


class Slide(TensorEnv):
    observation_space = spaces.Box(-10, 10, (2,))  # of one copy
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 50

    def reset(self, random):
        return random.normal(2)  # [copies, 2]

    def step(self, state, actions, random):
        state = state + 0.2 * actions + 0.01 * random.normal(2)
        distance = torch.linalg.vector_norm(state, dim=1)
        return state, -distance, distance < 0.1, {"distance": distance}  # `info` is optional
