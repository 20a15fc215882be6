"""Steps a `TensorEnv`: all its copies for the tensor collector, or one as a Gymnasium env."""

import functools
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rollcast.envs.info_metrics import missing_column
from rollcast.envs.tensor.base import (
    TensorEnvs,
    TensorStep,
    assign,
    fits,
    form_of,
    saved_copy,
    where,
)
from rollcast.envs.tensor.env import TensorEnv
from rollcast.envs.tensor.reader import TensorReader
from rollcast.errors import InputError
from rollcast.preprocessing.action_spaces import is_float_box, nest
from rollcast.preprocessing.features import Features
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observations import leaves, part_at
from rollcast.preprocessing.spec import PolicySpec
from rollcast.random_streams import Random, draw_key, fold_in


class Stepped(NamedTuple):
    state: Any
    rewards: Tensor
    terminated: Tensor
    info: Mapping[str, Any]


def checked_step(env: TensorEnv, name: str, state: Any, actions: Any, random: Random) -> Stepped:
    """Check the form of what the env returns, which needs none of its values."""
    result = env.step(state, actions, random)
    if not (isinstance(result, tuple) and len(result) in (3, 4)):
        raise InputError(
            f"`step` of `{name}` should return the state, the rewards, `terminated` and "
            f"optionally `info`, not {reprlib.repr(result)}."
        )
    (following, rewards, terminated), info = result[:3], result[3] if result[3:] else {}
    if (found := form_of(following)) != (expected := form_of(state)):
        raise InputError(f"`step` of `{name}` turns a state of {expected} into one of {found}.")
    if not isinstance(info, Mapping):
        raise InputError(f"The `info` of `{name}` should be a dict, not {reprlib.repr(info)}.")
    if MASK_KEY in info:
        raise InputError(f"`{name}` is a `TensorEnv`, so `{MASK_KEY}` belongs in its observation.")
    rewards = _per_env(rewards, random.count, f"The rewards of `{name}`").float()
    terminated = _per_env(terminated, random.count, f"`terminated` of `{name}`").bool()
    return Stepped(following, rewards, terminated, info)


def checked_reset(env: TensorEnv, name: str, random: Random) -> Any:
    state = env.reset(random)
    for part in tree_leaves(state):
        if not isinstance(part, Tensor) or part.shape[:1] != (random.count,):
            raise InputError(
                f"`reset` of `{name}` should return tensors with a row for each of the "
                f"{random.count} envs, as `random` gives them, not {form_of(state)}."
            )
    return state


def _per_env(value: Any, count: int, what: str) -> Tensor:
    if not isinstance(value, Tensor) or value.shape not in ((count,), (count, 1)):
        raise InputError(f"{what} should be a tensor of shape [{count}], not {form_of(value)}.")
    return value.reshape(count)


class PureEnvs(TensorEnvs):
    """Adds the time limit, and resets in the step that ends an episode."""

    kind = "tensor"
    state: dict[str, Any]
    """The env's own state, and each copy's counters. Its tensors are only ever written in place."""

    def __init__(
        self, env: TensorEnv, recipe: Any, spec: PolicySpec, num_envs: int, device: torch.device
    ) -> None:
        self.env, self.num_envs, self.device = env, num_envs, device
        self._name, self._columns = recipe.name, recipe.info_columns
        self._time_limit = recipe.settings.max_episode_steps or env.max_episode_steps
        self.info_names = list(dict.fromkeys([*self._columns, *recipe.settings.info_reductions]))
        self.read = TensorReader(spec, device, f" from `{recipe.name}`")
        self.state = {}

    def start(self, rng: np.random.Generator) -> Features:
        indices = torch.arange(self.num_envs, device=self.device)
        state = {name: fold_in(draw_key(rng), indices) for name in ("reset_keys", "step_keys")}
        state |= {name: torch.zeros_like(indices) for name in ("episodes", "steps", "age")}
        state["env"] = checked_reset(self.env, self._name, Random(state["reset_keys"]))
        self.state = assign(self.state, state)
        return self._observations(self.state["env"])

    def transition(self, state: dict[str, Any], actions: Any) -> tuple[dict[str, Any], TensorStep]:
        """Compute a step without taking it. Every copy's reset is computed, and a few are used."""
        random = Random(state["step_keys"], state["steps"])
        own, rewards, terminated, info = checked_step(
            self.env, self._name, state["env"], actions, random
        )
        age = state["age"] + 1
        truncated = age >= self._time_limit if self._time_limit else torch.zeros_like(terminated)
        ended = terminated | truncated
        episodes = state["episodes"] + ended
        fresh = checked_reset(self.env, self._name, Random(state["reset_keys"], episodes))
        following = tree_map(functools.partial(where, ended), fresh, own)
        counters = {"episodes": episodes, "steps": state["steps"] + 1, "age": age * ~ended}
        observations = (self._observations(following), self._observations(own))
        outcome = (rewards, terminated, truncated, torch.ones_like(ended))
        step = TensorStep(*observations, *outcome, *self._numbers_in(info, rewards))
        return state | counters | {"env": following}, step

    def step(self, actions: Any) -> TensorStep:
        state, step = self.transition(tree_map(torch.clone, self.state), actions)
        assign(self.state, state)
        return step

    def _observations(self, state: Any) -> Features:
        return self.read(self.env.observe(state), self.num_envs)

    def _numbers_in(self, info: Mapping[str, Any], like: Tensor) -> tuple[Tensor, Tensor]:
        values = like.new_zeros(len(self.info_names), self.num_envs)
        is_given = torch.zeros_like(values, dtype=torch.bool)
        for index, name in enumerate(self.info_names):
            if name in info:
                what = f"`info[{name!r}]` of `{self._name}`"
                values[index].copy_(_per_env(info[name], self.num_envs, what))
                is_given[index].fill_(True)
            elif name in self._columns:
                raise missing_column(name, info, self._name)
        return values.T, is_given.T

    def snapshot(self) -> Any:
        return saved_copy(self.state)

    def restore(self, snapshot: Any) -> bool:
        saved = tree_map(torch.tensor, snapshot)
        if is_fitting := fits(self.state, saved):
            assign(self.state, saved)
        return is_fitting


class SingleTensorEnv(gym.Env[Any, Any]):
    """One copy on the CPU and without its time limit, for whatever needs a Gymnasium env."""

    def __init__(self, env: TensorEnv, name: str) -> None:
        self.env, self._name = env, name
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._key, self._steps = torch.tensor([draw_key(self.np_random)]), 0
        self._state = checked_reset(self.env, self._name, Random(self._key))
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        actions, random = as_tensors(self.action_space, action, 1), Random(self._key, self._steps)
        self._state, reward, terminated, info = checked_step(
            self.env, self._name, self._state, actions, random
        )
        own = tree_map(_first_row, dict(info))
        return self._observation(), reward.item(), bool(terminated), False, own

    def _observation(self) -> Any:
        observation = tree_map(_first_row, self.env.observe(self._state))
        is_choice = isinstance(self.observation_space, spaces.Discrete)
        return observation[()] if is_choice else observation


def as_tensors(space: gym.Space[Any], actions: Any, count: int) -> Any:
    """Turn `count` actions in NumPy into what a `TensorEnv` takes."""
    parts = [
        torch.tensor(np.reshape(part_at(actions, place), (count, *(leaf.shape or ())))).to(
            torch.float32 if is_float_box(leaf) else torch.int64
        )
        for place, leaf in leaves(space).items()
    ]
    return nest(space, parts)


def single_env(env: TensorEnv, recipe: Any) -> gym.Env[Any, Any]:
    """Return one copy, with the env's own time limit unless the settings have another."""
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gym.Space):
            raise InputError(f"`{recipe.name}` has no Gymnasium `{space}`.")
    single = SingleTensorEnv(env, recipe.name)
    if env.max_episode_steps and not recipe.settings.max_episode_steps:
        return gym.wrappers.TimeLimit(single, env.max_episode_steps)
    return single


def _first_row(value: Any) -> Any:
    return value[0].numpy(force=True).copy() if isinstance(value, Tensor) and value.ndim else value
