"""One small batched task, behind the conventions of each library that Rollcast adapts.

Every step pays 1 and costs 2. Env `i` plays episodes of `length + spread * i` steps. It observes
its episode's age and a number that moves with its actions and with torch's global generator.
"""

import dataclasses
import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

SEEN = spaces.Box(-np.inf, np.inf, (2,))
MOVES = spaces.Box(-1, 1, (1,))
TINY = {
    **{"seed": 0, "num_envs_per_env_runner": 4, "train_batch_size_per_learner": 48},
    **{"minibatch_size": 48, "num_epochs": 1, "model": {"fcnet_hiddens": [8]}},
}


class World:
    """Returns the same tensors from every step, as simulators may."""

    def __init__(self, count, device="cpu", length=5, spread=0):
        self.lengths = length + spread * torch.arange(count, device=device)
        self.age = torch.zeros(count, dtype=torch.long, device=device)
        self.place, self.rewards, self.cost = torch.zeros(3, count, device=device).unbind()
        self.seen = torch.zeros(count, 2, device=device)
        self.over = torch.zeros(count, dtype=torch.bool, device=device)
        self.restart(~self.over)

    def restart(self, which):
        self.age.mul_(~which)
        self.place.copy_(torch.randn_like(self.place).where(which, self.place))
        return self.observe()

    def advance(self, actions):
        self.age += 1
        self.place += actions.reshape(len(self.age), -1).sum(1) + torch.rand_like(self.place)
        actions.zero_()
        self.over.copy_(self.age >= self.lengths)
        self.rewards.fill_(1), self.cost.fill_(2)
        return self.observe()

    def observe(self):
        return self.seen.copy_(torch.stack([self.age.float(), self.place], 1))

    def legal(self):
        return (self.age % 3)[:, None] != torch.arange(3, device=self.age.device)


class Saving:
    def state_dict(self):
        return {"age": self.world.age, "place": self.world.place, "over": self.world.over}

    def load_state_dict(self, state):
        for name, value in state.items():
            getattr(self.world, name).copy_(value)


class Vector(VectorEnv):
    """A Gymnasium vector env of torch tensors. `declares` may differ from the true `mode`."""

    def __init__(
        self, num_envs, device="cpu", mode="SameStep", declares="", masks="", discrete=False, **task
    ):
        self.num_envs, self.mode, self.masks = num_envs, mode, masks
        self.gives_final, self.render_mode = task.pop("final", True), task.pop("render_mode", None)
        self.metadata = (
            {} if declares is None else {"autoreset_mode": AutoresetMode(declares or mode)}
        )
        self.world = World(num_envs, device, **task)
        self.single_action_space = spaces.Discrete(3) if masks or discrete else MOVES
        self.single_observation_space = SEEN
        if masks == "observation":
            parts = {"seen": SEEN, "action_mask": spaces.MultiBinary(3)}
            self.single_observation_space = spaces.Dict(parts)
        if masks == "method":
            self.action_masks = self.world.legal
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.world.restart(~self.world.over.fill_(False))
        return self.observe(), self.info()

    def step(self, actions):
        world, waited = self.world, self.world.over.clone()
        is_next = self.mode == "NextStep"
        if self.masks:
            is_legal = world.legal().gather(1, actions[:, None])[:, 0]
            assert (is_legal | (waited & is_next)).all(), "an illegal action"
        world.advance(actions)
        final = {}
        if is_next:
            world.restart(waited)
            world.over &= ~waited
            world.rewards *= ~waited
        else:
            last = torch.utils._pytree.tree_map(torch.clone, self.observe())
            final = {"final_obs": last} if self.gives_final else {}
            world.restart(world.over)
        info = self.info() | final
        return self.observe(), world.rewards, torch.zeros_like(waited), world.over, info

    def observe(self):
        if self.masks == "observation":
            return {"seen": self.world.seen, "action_mask": self.world.legal()}
        return self.world.seen

    def info(self):
        masks = {"action_mask": self.world.legal()} if self.masks == "info" else {}
        return {"cost": self.world.cost, **masks}

    def render(self):
        return torch.full((self.num_envs, 8, 8, 3), 9 * int(self.world.age[0]), dtype=torch.uint8)


class SavingVector(Saving, Vector):
    pass


class Single(gym.Env):
    """The same task in NumPy, for Gymnasium's own vector envs to batch. A reset has no cost."""

    observation_space, action_space = SEEN, MOVES

    def __init__(self):
        self.metadata = {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return np.float32([0, self.np_random.normal()]), {"cost": 0.0}

    def step(self, action):
        assert action.dtype == np.float32
        self.age += 1
        return np.float32([self.age, action[0]]), 1.0, False, self.age == 5, {"cost": 2.0}


def synced(num_envs, mode="NextStep"):
    return gym.vector.SyncVectorEnv([Single] * num_envs, copy=False, autoreset_mode=mode)


def unsigned(**kwargs):
    return synced(kwargs.get("num_envs", 1))


def four_envs():
    return Vector(4)


class Rsl:
    """Has what rsl_rl's `VecEnv` declares, which is neither spaces nor a `reset`."""

    num_actions, cfg = 1, None

    def __init__(self, num_envs, device="cpu", times_out=True, **task):
        self.num_envs, self.device, self.times_out = num_envs, device, times_out
        self.world = World(num_envs, device, **task)
        self.episode_length_buf, self.max_episode_length = self.world.age, self.world.lengths

    def get_observations(self):
        return {"policy": self.world.seen}

    def step(self, actions):
        world = self.world
        world.advance(actions)
        world.restart(world.over)
        extras = {"time_outs": world.over & self.times_out, "log": {"cost": world.cost.mean()}}
        return self.get_observations(), world.rewards, world.over.long(), extras


class SavingRsl(Saving, Rsl):
    pass


class Isaac(gym.Env):
    """Like Isaac Lab's `ManagerBasedRLEnv`: batched spaces, and no last observation."""

    def __init__(self, num_envs, device="cpu", **task):
        self.num_envs, self.world = num_envs, World(num_envs, device, **task)
        own = spaces.Dict({"policy": SEEN, "critic": spaces.Box(-np.inf, np.inf, (1,))})
        self.observation_space = batch_space(own, num_envs)
        self.action_space = batch_space(MOVES, num_envs)

    def reset(self, seed=None, env_ids=None, options=None):
        torch.manual_seed(seed)
        self.world.restart(torch.ones_like(self.world.over))
        return self.observe(), {}

    def step(self, actions):
        world = self.world
        world.advance(actions)
        self.restart()
        extras = {"log": {"cost": 2.0}}
        return self.observe(), world.rewards, torch.zeros_like(world.over), world.over, extras

    def restart(self):
        self.world.restart(self.world.over)

    def observe(self):
        return {"policy": self.world.seen, "critic": self.world.lengths[:, None].float()}


class SavingIsaac(Saving, Isaac):
    pass


class NeverResets(Isaac):
    """Like ManiSkill's `BaseEnv` without its vector wrapper."""

    def restart(self):
        pass


@dataclasses.dataclass
class MjlabBox:
    shape: tuple
    low: float = -math.inf
    high: float = math.inf


class Mjlab:
    """Like mjlab's `ManagerBasedRlEnv`, which has neither Gymnasium's base class nor its spaces."""

    is_vector_env = True

    def __init__(self, num_envs, device):
        inner = Isaac(num_envs, device)
        self.num_envs, self.reset, self.step = num_envs, inner.reset, inner.step
        parts = {"policy": MjlabBox((2,)), "critic": MjlabBox((1,))}
        self.single_observation_space = SimpleNamespace(spaces=parts)
        self.single_action_space = MjlabBox((1,))


class ManiSkill(Vector):
    """Like `ManiSkillVectorEnv`: in a step that ends an episode, `info` is that of the reset."""

    def step(self, actions):
        *others, over, info = super().step(actions)
        last = info.pop("final_obs")
        if over.any():
            masks = dict.fromkeys(("_final_info", "_final_observation"), over)
            info = {"cost": 2.0 * ~over, "final_observation": last, "final_info": info, **masks}
        return *others, over, info


def only_once(kind):
    """Return a subclass that a process can build one time. It counts the attempts."""

    class Once(kind):
        attempts = 0

        def __init__(self, num_envs, **options):
            Once.attempts += 1
            if Once.attempts > 1:
                raise RuntimeError("Simulation context already exists.")
            super().__init__(num_envs, **options)

    return Once


OnceIsaac = only_once(SavingIsaac)
