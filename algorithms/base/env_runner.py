"""The env runner. It returns columns, skipping RLlib's episodes and connectors."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner

from rollcast import seeding
from rollcast.algorithms.base.config import RollcastConfig
from rollcast.envs.factory import make_vector_env
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.runtime import choose_device
from rollcast.nn.weights import Weights, write_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import Collector, RolloutStats
from rollcast.training.rollout import Rollout


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """All that a runner needs from the driver travels with the call, so it is never stale."""

    steps: int
    seed: int
    iteration: int
    weights: Weights
    observation_stats: RunningMeanStd
    at_random: bool = False
    level: int = 0
    for_dynamics: bool = False


class ColumnEnvRunner(EnvRunner):
    def __init__(
        self,
        *,
        config: RollcastConfig[Any],
        settings: SamplingSettings,
        recipe: EnvRecipe,
        module_spec: RLModuleSpec,
    ) -> None:
        super().__init__(config=config.unseeded())
        self.config, self._settings = config, settings
        self._recipe, self._module_spec = recipe, module_spec
        self.collector: Collector | None = None

    def start(self, worker_index: int, position: tuple[int, int, int] | None = None) -> None:
        """Not part of `__init__`, where Ray would bury the env's error in an actor's death.

        A replacement's `position` is the seed, the iteration and the level that its envs follow.
        """
        settings, self.worker_index = self._settings, worker_index
        # Some envs draw from the global generators.
        rng = seeding.generator(settings.run_seed, seeding.Stream.GLOBALS, worker_index)
        random.seed(seeding.draw_seed(rng))
        np.random.seed(seeding.draw_seed(rng))

        device = choose_device(settings.num_gpus_per_env_runner, "num_gpus_per_env_runner")
        module: Any = self._module_spec.build()
        self.module = module.to(device)
        envs = make_vector_env(self._recipe, settings, module.spec, worker_index)
        actor = Actor(module.spec, module.network)
        self.collector = Collector(envs, actor, settings, self._recipe.name, worker_index)
        self.collector.start(*position or (settings.run_seed, 0))

    def sample(self, request: SampleRequest) -> tuple[Rollout, RolloutStats]:  # type: ignore[override]
        collector = self._started()
        write_weights(collector.actor.network, request.weights)
        collector.actor.set_observation_stats(request.observation_stats)
        collector.follow_level(request.level)
        position = (self.worker_index, request.iteration, request.at_random)
        rng = seeding.generator(request.seed, seeding.Stream.ACTIONS, *position)
        return collector.collect(request.steps, rng, request.at_random, request.for_dynamics)

    def snapshot(self) -> dict[str, Any]:
        return self._started().snapshot()

    def restore(self, snapshot: dict[str, Any] | None, *position: int) -> int:
        return self._started().restore(snapshot, *position)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # RLlib's own logs an exception, sleeps for a minute and exits.
        return func(self, *args, **kwargs)

    def assert_healthy(self) -> None:
        self._started()

    def get_spaces(self) -> dict[str, Any]:
        spaces = (self._module_spec.observation_space, self._module_spec.action_space)
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def stop(self) -> None:
        if self.collector:
            self.collector.envs.close()
            self.collector = None

    def _started(self) -> Collector:
        if self.collector is None:
            raise RuntimeError("This env runner is not running.")
        return self.collector
