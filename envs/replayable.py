"""One env that resets itself, and whose unfinished episode can be saved and restored.

Simulators cannot be copied in general. So every episode starts from a seed of its own, and an
episode is restored by playing its actions again and checking that it arrives at the same place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast import seeding
from rollcast.envs.generators import EnvGenerators
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import EnvReader, checked_reset, checked_step, info_numbers
from rollcast.envs.watchdog import watched
from rollcast.envs.wrappers import begin_task
from rollcast.preprocessing.features import Features, digest
from rollcast.preprocessing.spec import PolicySpec

MAX_REPLAY_STEPS = 100_000  # bounds the memory and the restore time of an endless episode


class EpisodeEnd(NamedTuple):
    observation: Features  # the episode's last observation
    task: str | None
    info: dict[str, float]


# The observation to act on, reward, terminated, truncated, and how an episode ended.
Transition = tuple[Features, float, bool, bool, EpisodeEnd | None]


class ReplayableEnv:
    """Build and use it within `generators.restoring_globals`."""

    def __init__(
        self, recipe: EnvRecipe, spec: PolicySpec, seed: int, worker_index: int, vector_index: int
    ) -> None:
        self._name, self._info_metrics = recipe.name, recipe.settings.info_metrics
        rng = seeding.generator(seed, seeding.Stream.ENV_GLOBALS, worker_index, vector_index)
        self._building_seed = seeding.draw_seed(rng)
        self._generators = EnvGenerators(self._building_seed)
        with self._generators:
            self._env = recipe.make(worker_index, vector_index)
        self._read = EnvReader(self._env, spec, self._name)
        self._task_names = recipe.settings.task_names
        self._shares: Sequence[float] | None = None

    def set_task_probabilities(self, shares: Sequence[float]) -> None:
        self._shares = shares

    def start(self, seeds: np.random.Generator) -> Features:
        self._seeds = seeds
        return self._begin_next_episode()

    def step(self, action: Any) -> Transition:
        reward, terminated, truncated, info = self._advance(action)
        if terminated or truncated:
            numbers = info_numbers(info, self._info_metrics, self._name)
            ending = EpisodeEnd(self._observation, self._task, numbers)
            return self._begin_next_episode(), reward, terminated, truncated, ending
        return self._observation, reward, False, False, None

    def snapshot(self) -> dict[str, Any]:
        return {
            "seeds": self._seeds.bit_generator.state,
            "episode_seed": self._episode_seed,
            "task": self._task,
            "actions": None if self._actions is None else np.array(self._actions),
            "observation_sha256": digest(self._observation),
            "episode_return": self._return,
        }

    def restore(self, snapshot: dict[str, Any]) -> tuple[Features, bool]:
        """Return the observation to act on, and whether it continues the saved episode."""
        self._seeds = np.random.default_rng()
        self._seeds.bit_generator.state = snapshot["seeds"]
        task, names = snapshot["task"], self._task_names
        has_task = task in names if task else not names
        if has_task and snapshot["actions"] is not None and self._replay(snapshot):
            return self._observation, True
        return self._begin_next_episode(), False

    @watched
    def close(self) -> None:
        self._env.close()

    def _begin_next_episode(self) -> Features:
        names = self._task_names
        seed = seeding.draw_seed(self._seeds)
        task = names[self._seeds.choice(len(names), p=self._shares)] if names else None
        return self._begin_episode(seed, task)

    def _begin_episode(self, seed: int, task: str | None) -> Features:
        self._episode_seed, self._task = seed, task
        self._return, self._steps = 0.0, 0
        self._actions: list[Any] | None = []
        with self._generators:
            if task:
                self._generators.seed(self._building_seed)  # the task's env may be built only now
                begin_task(self._env, self._task_names.index(task))
            self._generators.seed(seed)
            self._observation = self._read(*checked_reset(self._env, seed, self._name), step=0)
        return self._observation

    def _advance(self, action: Any) -> tuple[float, bool, bool, Any]:
        if self._actions is not None:
            self._actions.append(action.copy())  # an env may change its action in place
            if len(self._actions) > MAX_REPLAY_STEPS:
                self._actions = None
        self._steps += 1
        with self._generators:
            raw, reward, terminated, truncated, info = checked_step(self._env, action, self._name)
            self._observation = self._read(raw, info, self._steps, terminated or truncated)
        self._return += reward
        return reward, terminated, truncated, info

    def _replay(self, snapshot: dict[str, Any]) -> bool:
        self._begin_episode(snapshot["episode_seed"], snapshot["task"])
        for action in snapshot["actions"].copy():
            if not self._read.allows(self._observation, action):
                return False
            _, terminated, truncated, _ = self._advance(action)
            if terminated or truncated:
                return False
        same_place = digest(self._observation) == snapshot["observation_sha256"]
        return bool(same_place and self._return == snapshot["episode_return"])
