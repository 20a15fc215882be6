"""One env that resets itself, and whose episode in flight can be saved.

Simulators cannot be copied in general. So every episode starts from a seed of its own, and an
episode is restored by playing its actions again and checking that it arrives at the same place.
"""

from typing import Any

import numpy as np

from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import checked_reset, checked_step, observation_flattener
from rollcast.policy.spaces import Array
from rollcast.seeding import draw_seed

MAX_REPLAY_STEPS = 100_000  # bounds the memory and the restore time of an endless episode

# The observation to act on, reward, terminated, truncated, and the last one of an ended episode.
Transition = tuple[Array, float, bool, bool, Array | None]


class ReplayableEnv:
    def __init__(self, recipe: EnvRecipe, worker_index: int, vector_index: int) -> None:
        self._name = recipe.name
        self._env = recipe.make(worker_index, vector_index)
        self._flatten = observation_flattener(self._env, self._name)

    def start(self, seeds: np.random.Generator) -> Array:
        self._seeds = seeds
        return self._begin_episode(draw_seed(seeds))

    def step(self, action: Any) -> Transition:
        observation, reward, terminated, truncated = self._advance(action)
        if terminated or truncated:
            first = self._begin_episode(draw_seed(self._seeds))
            return first, reward, terminated, truncated, observation
        return observation, reward, False, False, None

    def snapshot(self) -> dict[str, Any]:
        return {
            "seeds": self._seeds.bit_generator.state,
            "episode_seed": self._episode_seed,
            "actions": None if self._actions is None else np.array(self._actions),
            "observation": self._observation,
            "episode_return": self._return,
        }

    def restore(self, snapshot: dict[str, Any]) -> tuple[Array, bool]:
        """Return the observation to act on, and whether it continues the saved episode."""
        self._seeds = np.random.default_rng()
        self._seeds.bit_generator.state = snapshot["seeds"]
        if snapshot["actions"] is not None and self._replay(snapshot):
            return self._observation, True
        return self._begin_episode(draw_seed(self._seeds)), False

    def close(self) -> None:
        self._env.close()

    def _begin_episode(self, seed: int) -> Array:
        self._episode_seed, self._return = seed, 0.0
        self._actions: list[Any] | None = []
        self._observation = self._flatten(checked_reset(self._env, seed, self._name))
        return self._observation

    def _advance(self, action: Any) -> tuple[Array, float, bool, bool]:
        if self._actions is not None:
            self._actions.append(action.copy())  # an env may change its action in place
            if len(self._actions) > MAX_REPLAY_STEPS:
                self._actions = None
        raw, reward, terminated, truncated = checked_step(self._env, action, self._name)
        self._observation = self._flatten(raw)
        self._return += reward
        return self._observation, reward, terminated, truncated

    def _replay(self, snapshot: dict[str, Any]) -> bool:
        self._begin_episode(snapshot["episode_seed"])
        for action in snapshot["actions"].copy():
            _, _, terminated, truncated = self._advance(action)
            if terminated or truncated:
                return False
        same_place = np.array_equal(self._observation, snapshot["observation"])
        return same_place and self._return == snapshot["episode_return"]
