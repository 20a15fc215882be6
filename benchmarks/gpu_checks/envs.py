"""Envs for the check. None draws from a device's generator, so a CPU can go on with a GPU's run."""

import numpy as np
import torch
from gymnasium import spaces

import drift
import rollcast


class Doors(rollcast.TensorEnv):
    """Has a mask, nested observations and actions, noise, `info`, and both kinds of ending."""

    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(3), place=spaces.Box(-np.inf, np.inf, (2,))
    )
    action_space = spaces.Dict(door=spaces.Discrete(3), push=spaces.Box(-1, 1, (2,)))
    max_episode_steps = 6

    def __init__(self, device):
        self.doors = torch.arange(3, device=device)

    def reset(self, random):
        return {"place": random.normal(2), "shut": random.integers(3)}

    def step(self, state, actions, random):
        place = state["place"] + actions["push"] + 0.1 * random.normal(2)
        distance = place.abs().sum(1)
        following = {"place": place, "shut": random.integers(3)}
        return following, actions["door"] - distance, distance > 4, {"distance": distance}

    def observe(self, state):
        return {"action_mask": self.doors != state["shut"][:, None], "place": state["place"]}


class Simulator(drift.DriftSimulator):
    """Like Isaac Lab's, it waits for the GPU in each step, and returns the same buffers."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, horizon=5)
        self.observations = torch.zeros(num_envs, drift.OBSERVATIONS, device=device)

    def reset(self, *, seed=None, options=None):
        self.draws = (seed or 0) % 1000
        return super().reset(seed=seed)

    def step(self, actions):
        state, rewards, terminated, truncated, info = super().step(actions)
        if truncated.any():
            info["speed"] = actions.abs().mean(1)
        return self.observations.copy_(state), rewards, terminated, truncated, info

    def _fresh(self):
        self.draws += 1
        shape = (self.num_envs, drift.OBSERVATIONS)
        numbers = np.random.default_rng(self.draws).standard_normal(shape, np.float32)
        return torch.as_tensor(numbers, device=self.device)

    def state_dict(self):
        return {"state": self.state, "age": self.age, "draws": self.draws}

    def load_state_dict(self, saved):
        vars(self).update(saved)


def two_players():
    """They take turns in episodes of odd lengths, so each has another number of steps per batch."""
    from pettingzoo import AECEnv

    class TwoPlayers(AECEnv):
        metadata, possible_agents = {}, ["first", "second"]
        spaces = spaces.Box(-1, 1, (3,)), spaces.Discrete(3)

        def observation_space(self, agent):
            return self.spaces[0]

        def action_space(self, agent):
            return self.spaces[1]

        def reset(self, seed=None, options=None):
            self.rng, self.agents = np.random.default_rng(seed), self.possible_agents[:]
            self.agent_selection, self.moves = "first", 2 * self.rng.integers(1, 5) + 1
            self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
            self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
            self.infos = {agent: {} for agent in self.agents}
            self.prizes = np.float32(self.rng.uniform(-1, 1, 3))

        def observe(self, agent):
            return self.prizes

        def step(self, action):
            mover = self.agent_selection
            if self.terminations[mover]:
                return self._was_dead_step(action)
            self._cumulative_rewards[mover], self.moves = 0, self.moves - 1
            self.rewards = dict.fromkeys(self.agents, 0) | {mover: float(self.prizes[action])}
            self.terminations = dict.fromkeys(self.agents, not self.moves)
            self.prizes = np.float32(self.rng.uniform(-1, 1, 3))
            self.agent_selection = self.agents[mover == "first"]
            return self._accumulate_rewards()

    return TwoPlayers()
