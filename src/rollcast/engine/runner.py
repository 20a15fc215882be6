"""An env runner of training. It steps its envs with the driver's weights, and returns columns."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollcast import seeding
from rollcast.collect.collector import Collector
from rollcast.collect.multi_agent.collector import MultiAgentCollector
from rollcast.collect.multi_agent.sampling import MultiAgentRequest
from rollcast.collect.multi_agent.spec import MultiAgentSpec
from rollcast.collect.multi_agent.training_env import TrainingEnv
from rollcast.collect.rollout import Rollout
from rollcast.collect.sampling import SampleRequest
from rollcast.collect.stats import RolloutStats
from rollcast.collect.tensor_collector import TensorCollector
from rollcast.engine.acting import ActingWorker
from rollcast.engine.description import MakeRecipe
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.factory import make_env_group, make_vector_env
from rollcast.envs.multi_agent.agents import probe_agents
from rollcast.envs.observed import ObservedEnvs
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.tensor.base import TensorEnvs
from rollcast.envs.tensor.pure import PureEnvs
from rollcast.envs.vector import SeparateEnvs
from rollcast.errors import notices
from rollcast.evaluation.episodes import check_fits
from rollcast.nn.runtime import deterministic_kernels, runner_device
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.sampling import SamplingSettings
from rollcast.storage import trees

AnyCollector = Collector | TensorCollector | MultiAgentCollector


class StreamPosition(NamedTuple):
    """The values from which a runner's envs derive their seeds and tasks when they start."""

    seed: int
    iteration: int = 0
    curriculum_level: int = 0

    @classmethod
    def of(cls, request: SampleRequest) -> "StreamPosition":
        return cls(request.seed, request.iteration, request.curriculum_level)


class RunnerReport(NamedTuple):
    """What the driver gets with each rollout."""

    stats: RolloutStats
    env_changes: dict[str, Any]  # the env's settings that the user's code has changed here
    seconds: float
    metrics: dict[str, Any]  # what the user's code has logged


class Runner(ActingWorker):
    observer: Any = None
    """An `EpisodeObserver` or a `MultiAgentObserver`, which is told of every reset and step."""

    def __init__(
        self,
        settings: AlgorithmSettings,
        sampling: SamplingSettings,
        recipe: EnvRecipe,
        spec: PolicySpec | MultiAgentSpec,
        make_recipe: MakeRecipe,
        free_cores: int = 1,
    ) -> None:
        """`sampling` may differ from `settings`, as for a model that learns from another policy."""
        self._settings, self._sampling, self._spec = settings, sampling, spec
        self._given_recipe, self._make_recipe, self._free_cores = recipe, make_recipe, free_cores
        self._collector: AnyCollector | None = None
        self._keeps_envs_separate = False  # although they could be stepped in one call
        self._saved_kind = ""  # of envs that `auto` would not choose, but whose episodes go on
        self._env_changes: dict[str, Any] = {}

    @property
    def collector(self) -> AnyCollector:
        if self._collector is None:
            raise RuntimeError("This env runner is not running.")
        return self._collector

    def start(self, worker_index: int, position: StreamPosition, changes: dict[str, Any]) -> None:
        """Build the envs. In `__init__`, Ray would report their errors as the actor's death."""
        self.worker_index, self._position = worker_index, position
        self._device = device = runner_device(self._sampling)
        self._use_env_changes(changes)
        with self._own_generators(position.seed, position.iteration):
            self._build_actors(self._spec, self._sampling.run_seed, device)
            self._build_envs()

    def reconfigure(self, settings: AlgorithmSettings, sampling: SamplingSettings) -> None:
        """Use new settings without restarting the running episodes."""
        self._settings, self._sampling = settings, sampling
        self.collector.settings = sampling

    def collect(
        self, request: SampleRequest, limit_s: float = math.inf
    ) -> tuple[dict[str, Rollout], RunnerReport]:
        """Sample this runner's part of a training batch, and return it by policy id.

        After `limit_s`, it returns the steps that it has.
        """
        started, collector = time.monotonic(), self.collector
        self.load_weights(request.weights)
        if isinstance(request, MultiAgentRequest) and isinstance(collector, MultiAgentCollector):
            collector.state_stats = request.state_stats
            collector.players.load_pool(request.pool, request.opponent_probabilities)
        self._position = StreamPosition.of(request)._replace(iteration=request.iteration + 1)
        with self._stepping(request.seed, request.iteration):
            rollout, stats = self._collect(request, started + limit_s)
            self._after_batch()
        rollouts = {DEFAULT_POLICY: rollout} if isinstance(rollout, Rollout) else rollout
        if self._sampling.num_env_runners or self._settings.num_learners:
            rollouts = {name: own.on_host() for name, own in rollouts.items()}
        return rollouts, RunnerReport(stats, self._env_changes, time.monotonic() - started, {})

    def _collect(self, request: SampleRequest, deadline: float) -> tuple[Any, RolloutStats]:
        collector, options = self.collector, (request.at_random, request.keeps_raw)
        if isinstance(collector, TensorCollector):
            if collector.envs.was_interrupted:
                collector.start(request.seed, request.iteration)
            earlier = request.iteration * request.steps
            return collector.collect(request.steps, *options, earlier, deadline)
        position = (self.worker_index, request.iteration, request.at_random)
        rng = seeding.generator(request.seed, seeding.Stream.ACTIONS, *position)
        collector.follow_level(request.curriculum_level)
        whole = self._sampling.samples_whole_episodes
        return collector.collect(request.steps, rng, *options, whole, deadline=deadline)

    def snapshot(self) -> dict[str, Any]:
        with self._own_generators(0, 0):
            snapshot = self.collector.snapshot()
        own = {"env_changes": self._env_changes, "was_asked_for_envs": self._keeps_envs_separate}
        return snapshot | {key: value for key, value in own.items() if value}

    def restore(self, snapshot: dict[str, Any] | None, position: StreamPosition) -> int:
        """Continue the saved episodes, and return how many had to be restarted instead."""
        saved, self._position = snapshot or {}, position
        changes = saved_env_changes(snapshot)
        if saved.get("env_changes") and not changes:
            notices.warning("The changes of `make_env` held objects, so they were not saved.")
        # Earlier releases chose other kinds of envs, and only the kind that saved them can go on.
        envs, kind = self.collector.envs, ""
        if isinstance(envs, BatchedEnvs | PureEnvs) and saved.get("kind", envs.kind) != envs.kind:
            kind = saved["kind"] if self._sampling.gym_env_vectorize_mode == "auto" else ""
        needs_separate = kind == SeparateEnvs.kind or (
            saved.get("was_asked_for_envs") and not self._keeps_envs_separate
        )
        if changes or self._env_changes or needs_separate or kind:
            self._saved_kind = kind or self._saved_kind
            self._keeps_envs_separate |= bool(needs_separate)
            self._use_env_changes(changes)
            self._rebuild()
        with self._own_generators(position.seed, position.iteration):
            return self.collector.restore(snapshot, *position)

    def stop(self) -> None:
        if self._collector:
            with self._own_generators(0, 0):
                self._collector.envs.close()
            self._collector = None

    def _use_env_changes(self, changes: dict[str, Any]) -> None:
        self._env_changes = changes

    def _rebuild(self) -> None:
        self.stop()
        with self._own_generators(self._position.seed, self._position.iteration):
            self._build_envs()

    def _build_envs(self) -> None:
        recipe = self._changed_recipe() if self._env_changes else self._given_recipe
        self._collector = self._build_collector(recipe)
        self._before_first_reset(recipe)
        self._collector.start(*self._position)

    def _changed_recipe(self) -> EnvRecipe:
        changes, given = self._env_changes, self._given_recipe
        env_config = self._settings.env_config | changes.get("env_config", {})
        changed = self._settings.replace(**changes | {"env_config": env_config}).training_env()
        recipe = given.with_settings(changed)
        if "env" in changes:
            recipe = self._make_recipe(changed).among_runners(given.num_workers)
            recipe = recipe.with_info_columns(given.info_columns).with_batch(given.batch)
        if isinstance(self._spec, MultiAgentSpec):
            self._spec.check_fits(probe_agents(recipe), "The env of `make_env`")
        else:
            with contextlib.closing(recipe.make(self.worker_index)) as env:
                check_fits(self._spec, env, "The env of `make_env`")
        return recipe

    def _build_collector(self, recipe: EnvRecipe) -> AnyCollector:
        sampling, spec = self._sampling, self._spec
        index, observer = self.worker_index, self.observer
        if isinstance(spec, MultiAgentSpec):
            build = functools.partial(
                TrainingEnv, recipe, spec, sampling.run_seed, index, bool(observer)
            )
            group = make_env_group(build, sampling, recipe.name)
            return MultiAgentCollector(group, self.actors, spec, sampling, recipe, index, observer)
        choices = (self._needs_separate_envs(), self._free_cores, self._saved_kind, self._device)
        envs = make_vector_env(recipe, sampling, spec, index, *choices)
        if isinstance(envs, TensorEnvs):
            return TensorCollector(envs, self.actors[DEFAULT_POLICY], sampling, recipe, index)
        if observer and isinstance(envs, SeparateEnvs):
            envs = ObservedEnvs(envs, observer)
        return Collector(envs, self.actors[DEFAULT_POLICY], sampling, recipe.name, index)

    def _needs_separate_envs(self) -> bool:
        return self._keeps_envs_separate

    def _before_first_reset(self, recipe: EnvRecipe) -> None:
        """A subclass may show new envs to the user's code."""

    def _after_batch(self) -> None:
        """A subclass may show the batch to the user's code, while the batch's seeds still hold."""

    @contextlib.contextmanager
    def _stepping(self, seed: int, iteration: int) -> Iterator[None]:
        kernels = deterministic_kernels(self._settings.deterministic_cuda, self._device)
        with self._own_generators(seed, iteration), kernels:
            yield

    def _own_generators(self, seed: int, iteration: int) -> contextlib.AbstractContextManager[None]:
        """Seed `random` and `np.random` for a block, for hooks, encoders and native vector envs."""
        rng = seeding.generator(seed, seeding.Stream.GLOBALS, self.worker_index, iteration)
        return seeding.GlobalGenerators(rng).active()


def saved_env_changes(snapshot: dict[str, Any] | None) -> dict[str, Any]:
    changes: dict[str, Any] = (snapshot or {}).get("env_changes", {})
    return {} if trees.holds_unsaved(changes) else changes
