"""Envs and users' code on which any setting can show its effect within a few steps."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from ray.rllib.callbacks.callbacks import RLlibCallback
from torch import nn

VECTOR = spaces.Box(-9, 9, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
NODES = spaces.Graph(spaces.Box(-9, 9, (2,)), spaces.Discrete(2))
PARTS = spaces.Dict(near=spaces.Box(-9, 9, (1,)), rest=spaces.Box(-9, 9, (2,)))
SPACES = {"vector": VECTOR, "image": IMAGE, "graph": NODES, "parts": PARTS}


class Wander(gym.Env):
    """Episodes of 4 to 9 steps, in which each action changes the reward and what comes after."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, box=False, sees="vector", pay=1.0, masks=False, render_mode=None):
        self.action_space = spaces.Box(-2, 4, (2,)) if box else spaces.Discrete(3)
        self.observation_space = SPACES[sees]
        self.sees, self.pay, self.masks, self.render_mode = sees, pay, masks, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.normal(1, 2, 3), self.np_random.integers(4, 10)
        return self.observe(), self.info()

    def step(self, action):
        self.place = (self.place * 0.7 + self.pay * np.sum(action) - self.np_random.random(3)).clip(
            -9, 9
        )
        self.left -= 1
        return self.observe(), self.pay * self.place[0], not self.left, False, self.info()

    def info(self):
        mask = {"action_mask": np.int8(np.arange(3) != self.left % 3)} if self.masks else {}
        return {"cost": self.place[1], **mask}

    def render(self):
        return (np.arange(36 * 36).reshape(36, 36, 1) * self.place % 256).astype(np.uint8)

    def observe(self):
        place = self.place.astype(np.float32)
        if self.sees == "graph":
            nodes = np.stack([place, place[::-1]], 1)
            return spaces.GraphInstance(nodes, np.array([0, 1]), np.array([[0, 1], [1, 2]]))
        if self.sees == "parts":
            return {"near": place[:1], "rest": place[1:]}
        return place if self.sees == "vector" else self.render()


class Raise(gym.Wrapper):
    def __init__(self, env, pay=2):
        super().__init__(env)
        env.unwrapped.pay = pay


class Trio(ParallelEnv):
    """Three agents in one `Wander`, where the first one's gain is the others' loss."""

    metadata, possible_agents = {}, ["a", "b", "c"]

    def __init__(self, box=False):
        self.world = Wander(box)

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return self.world.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.views(self.world.reset(seed=seed)[0]), {agent: {} for agent in self.agents}

    def step(self, actions):
        place, reward, ends, *_ = self.world.step(actions["a"] - actions["b"] + actions["c"] / 2)
        agents, self.agents = self.agents, [] if ends else self.agents
        flags = (dict.fromkeys(agents, flag) for flag in (ends, False))
        rewards = {"a": reward, "b": -reward / 2, "c": -reward / 2}
        return self.views(place), rewards, *flags, {agent: {} for agent in agents}

    def views(self, place):
        return {agent: np.roll(place, n) for n, agent in enumerate(self.possible_agents)}


def steps(box, sees, seed=0):
    """A table of random play, with further columns that could stand in for the usual ones."""
    env, rows = Wander(box, sees), []
    env.action_space.seed(seed)
    for episode in range(20):
        obs, ends, t = env.reset(seed=100 * seed + episode)[0], False, 0
        while not ends:
            action = env.action_space.sample()
            after, reward, ends, *_ = env.step(action)
            rows.append((obs, action, reward, after, ends and episode % 2, ends, episode, t))
            obs, t = after, t + 1
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "game", "move")
    table = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    table["terminated"] = table["terminated"].astype(bool)
    table["truncated"] &= ~table["terminated"]
    if box:
        table["action"] = table["action"] / 4  # so that they could also be normalised ones
    others = {f"other_{name}": table[name][::-1] for name in names[:4]}
    ends = table["terminated"] | table["truncated"] | (table["move"] == 2)
    parities = {"parity": table["game"] % 2, "lane": table["game"] * 2 + (table["move"] > 1)}
    return table | others | parities | {"other_end": ends}


class Encoder(nn.Module):
    def __init__(self, shapes, width=4):
        super().__init__()
        self.layer = nn.Linear(3, width)

    def forward(self, obs):
        return self.layer(obs["vector"]).tanh()


class Counting(RLlibCallback):
    def on_train_result(self, *, result, **_):
        result["counted"] = 1


def halve_returns(batch):
    batch["returns_to_go"] = batch["returns_to_go"] / 2
    return batch


def policy_of(agent_id, episode):
    return "first" if agent_id == "a" else "others"


def stand_still(observation):
    return 0
