"""The env runner. It returns columns, skipping RLlib's episodes and connectors."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.env_runner import EnvRunner

from rollcast import seeding
from rollcast.algorithms.base.rl_module import ActorCriticModule
from rollcast.envs.factory import make_vector_env
from rollcast.envs.recipe import EnvRecipe
from rollcast.nn.runtime import choose_device, deterministic_kernels
from rollcast.nn.weights import write_weights
from rollcast.policy.actor import Actor
from rollcast.preprocessing.spec import PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.training.collector import Collector, RolloutStats
from rollcast.training.rollout import Rollout
from rollcast.training.sampling import SampleRequest, network_builder

if TYPE_CHECKING:
    from rollcast.algorithms.base.config import RollcastConfig


class StreamPosition(NamedTuple):
    """The values from which a runner's envs derive their seeds and tasks when they start."""

    seed: int
    iteration: int = 0
    curriculum_level: int = 0


class ColumnEnvRunner(EnvRunner):
    config: "RollcastConfig[Any]"

    def __init__(
        self,
        *,
        config: "RollcastConfig[Any]",
        settings: SamplingSettings,
        recipe: EnvRecipe,
        spec: PolicySpec,
    ) -> None:
        super().__init__(config=config.unseeded())
        self.config, self._settings = config, settings
        self._recipe, self._spec = recipe, spec
        self.collector: Collector | None = None

    def start(self, worker_index: int, position: StreamPosition) -> None:
        """Build the envs. In `__init__`, Ray would report their errors as the actor's death."""
        settings, spec = self._settings, self._spec
        self.worker_index = worker_index
        device = choose_device(settings.num_gpus_per_env_runner, "num_gpus_per_env_runner")
        # From the config, since an algorithm's `sampling()` may leave the learners' keys out.
        self._is_deterministic = device.type == "cuda" and self.config.settings().deterministic_cuda
        with self._own_generators(position.seed, position.iteration):
            build_network = network_builder(spec, settings.run_seed)
            module: Any = ActorCriticModule.spec(spec, build_network).build()
            self.module = module.to(device)
            envs = make_vector_env(self._recipe, settings, spec, worker_index)
            actor = Actor(spec, module.network)
            self.collector = Collector(envs, actor, settings, self._recipe.name, worker_index)
            self.collector.start(*position)

    def reconfigure(self, config: "RollcastConfig[Any]", settings: SamplingSettings) -> None:
        """Use new settings without restarting the running episodes."""
        self.config, self._settings = config, settings
        self._started().settings = settings

    def sample(self, request: SampleRequest) -> tuple[Rollout, RolloutStats]:  # type: ignore[override]
        collector = self._started()
        write_weights(collector.actor.network, request.weights)
        collector.actor.set_observation_stats(request.observation_stats)
        position = (self.worker_index, request.iteration, request.at_random)
        rng = seeding.generator(request.seed, seeding.Stream.ACTIONS, *position)
        with (
            self._own_generators(request.seed, request.iteration),
            deterministic_kernels(self._is_deterministic),
        ):
            collector.follow_level(request.curriculum_level)
            return collector.collect(request.steps, rng, request.at_random, request.keeps_raw)

    def snapshot(self) -> dict[str, Any]:
        with self._own_generators(0, 0):
            return self._started().snapshot()

    def restore(self, snapshot: dict[str, Any] | None, position: StreamPosition) -> int:
        """Continue the saved episodes, and return how many had to be restarted instead."""
        with self._own_generators(position.seed, position.iteration):
            return self._started().restore(snapshot, *position)

    def _own_generators(self, seed: int, iteration: int) -> AbstractContextManager[None]:
        """Seed `random` and `np.random` for a block, for encoders and native vector envs."""
        rng = seeding.generator(seed, seeding.Stream.GLOBALS, self.worker_index, iteration)
        return seeding.GlobalGenerators(rng).active()

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # RLlib's own logs an exception, sleeps for a minute and exits.
        return func(self, *args, **kwargs)

    def assert_healthy(self) -> None:
        self._started()

    def get_spaces(self) -> dict[str, Any]:
        spaces = (self._spec.observation_space, self._spec.action_space)
        return {INPUT_ENV_SPACES: spaces, DEFAULT_MODULE_ID: spaces}

    def stop(self) -> None:
        if self.collector:
            with self._own_generators(0, 0):
                self.collector.envs.close()
            self.collector = None

    def _started(self) -> Collector:
        if self.collector is None:
            raise RuntimeError("This env runner is not running.")
        return self.collector
