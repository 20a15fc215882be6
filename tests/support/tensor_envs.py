"""Envs as pure tensor functions, whose every number can be worked out by hand."""

import numpy as np
import torch
from gymnasium import spaces

from rollcast import TensorEnv


class Count(TensorEnv):
    """Counts its steps, pays that count, and terminates at a goal of 2 to 5 that it draws."""

    observation_space = spaces.Box(0, 9, (2,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 4

    def reset(self, random):
        goal = (2 + random.integers(4)).float()
        return torch.stack([torch.zeros_like(goal), goal], 1)

    def step(self, state, actions, random):
        count, goal = state[:, 0] + 1, state[:, 1]
        return torch.stack([count, goal], 1), count, count >= goal, {"cost": 10 - count}


class Mixed(TensorEnv):
    """Has each kind of observation and of action, a mask, noise, and a state in parts."""

    observation_space = spaces.Dict(
        {
            "action_mask": spaces.MultiBinary(3),
            "cell": spaces.Discrete(3, start=1),
            "place": spaces.Box(-np.inf, np.inf, (2,)),
        }
    )
    action_space = spaces.Dict(
        {"door": spaces.Discrete(3, start=-1), "push": spaces.Box(0, 4, (2,))}
    )
    max_episode_steps = 5

    def __init__(self, device):
        self.doors = torch.arange(3, device=device)

    def reset(self, random):
        return {"place": random.normal(2), "shut": random.integers(3)}

    def step(self, state, actions, random):
        place = state["place"] + actions["push"] - 2 + 0.1 * random.normal(2)
        is_illegal = actions["door"] + 1 == state["shut"]
        following = {"shut": random.integers(3), "place": place}
        return following, -place.abs().sum(1), place[:, 0] > 3, {"illegal": is_illegal}

    def observe(self, state):
        mask = self.doors != state["shut"][:, None]
        return {"action_mask": mask, "cell": state["shut"] + 1, "place": state["place"]}


class Broken(Count):
    def __init__(self, fault):
        self.fault = fault

    def step(self, state, actions, random):
        state, rewards, terminated, info = super().step(state, actions, random)
        return {
            "reward": lambda: (state, rewards / (rewards - 2), terminated),
            "observation": lambda: (state / (state - 2), rewards, terminated),
            "state": lambda: (state.double(), rewards, terminated),
            "scalar": lambda: (state, 1.0, terminated),
            "gymnasium": lambda: (state, rewards, terminated, terminated, info),
            "reads": lambda: (state, rewards * rewards.max().item(), terminated),
        }[self.fault]()
