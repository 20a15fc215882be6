"""A batched simulator in torch: each of many points has to reach the origin."""

import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Reach(VectorEnv):
    single_observation_space = spaces.Box(-10, 10, (2,))
    single_action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        self.place = torch.randn(self.num_envs, 2, device=self.device)  # Rollcast seeds torch
        self.age = torch.zeros(self.num_envs, device=self.device)
        return self.place, {}

    def step(self, actions):
        place, age = self.place + 0.2 * actions, self.age + 1
        distance = place.norm(dim=1)
        terminated, truncated = distance < 0.1, age >= 50
        ended = terminated | truncated
        self.place = torch.where(ended[:, None], torch.randn_like(place), place)
        self.age = age * ~ended
        info = {"final_obs": place, "distance": distance}
        return self.place, -distance, terminated, truncated, info

    def state_dict(self):
        return {"place": self.place, "age": self.age}

    def load_state_dict(self, state):
        self.place, self.age = state["place"], state["age"]
