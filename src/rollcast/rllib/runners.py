"""The engine's env runners as RLlib's `EnvRunner`s, with hooks, `sample` and `make_env`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rollcast import seeding
from rollcast.collect.multi_agent.spec import MultiAgentSpec
from rollcast.collect.rollout import Rollout
from rollcast.collect.sampling import SampleRequest
from rollcast.collect.tensor_collector import TensorCollector
from rollcast.engine.evaluation_runner import EvaluationRunner
from rollcast.engine.runner import Runner, RunnerReport, StreamPosition
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.envs.native import NativeEnvs
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.simulators.orders import needs_separate_envs
from rollcast.envs.tensor.pure import PureEnvs
from rollcast.envs.vector import SeparateEnvs
from rollcast.envs.view import VectorEnvView
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import observed_by
from rollcast.policy.actor import ActorWeights
from rollcast.rllib import callbacks
from rollcast.rllib.env_runner import RollcastEnvRunner
from rollcast.settings import overrides
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import EnvironmentSettings

if TYPE_CHECKING:
    from rollcast.rllib.configs.base import RollcastConfig


class ColumnEnvRunner(Runner, RollcastEnvRunner):
    """It builds episodes only for the user's code."""

    def __init__(self, *arguments: Any, config: "RollcastConfig[Any]") -> None:
        RollcastEnvRunner.__init__(self, config=config)
        Runner.__init__(self, *arguments)
        self._given_config = config
        self._builds_episodes = bool(callbacks.in_use(self, callbacks.EPISODE_EVENTS))
        self._has_hooks = bool(callbacks.in_use(self, callbacks.RUNNER_EVENTS))
        self._is_stepping = self._rebuilds_afterwards = False
        self._num_own_samples = 0

    def reconfigure(self, settings: AlgorithmSettings, sampling: SamplingSettings) -> None:
        self._given_config = self._given_config.with_settings(settings)
        self._use_env_changes(self._env_changes)
        super().reconfigure(settings, sampling)

    def collect(
        self, request: SampleRequest, limit_s: float = math.inf
    ) -> tuple[dict[str, Rollout], RunnerReport]:
        rollouts, report = super().collect(request, limit_s)
        return rollouts, report._replace(metrics=self.get_metrics())

    def sample(  # type: ignore[override]
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> list[SingleAgentEpisode]:
        """Step the envs and return episodes, as RLlib's runner does. Nothing learns from them."""
        if self._is_stepping:
            raise InputError("A hook cannot call `sample` on the runner that is sampling.")
        if num_timesteps is not None and num_episodes is not None:
            raise InputError("Give `num_timesteps` or `num_episodes`, and not both.")
        if not self._builds_episodes:
            self._check_can_build_episodes("`sample()`")
            self._builds_episodes = True
            self._separate_envs("`sample()` needs whole episodes from separate envs")
        collector, settings = self.collector, self._sampling
        assert not isinstance(collector, TensorCollector), "its envs have been separated"
        seed, iteration, level = self._position
        self._num_own_samples += 1
        own = (self.worker_index, iteration, self._num_own_samples)
        rng = seeding.generator(seed, seeding.Stream.EXPLORATION, *own)
        options = {"at_random": random_actions, "explores": explore is not False or random_actions}
        with self._stepping(seeding.draw_seed(rng), iteration):
            if force_reset or num_episodes is not None:
                collector.start(seeding.draw_seed(rng), iteration, level)
            if num_episodes is not None:
                while self._hooks.num_finished < num_episodes:
                    collector.collect(1, rng, **options)
                self._hooks.keep_only_finished(num_episodes)
                if settings.samples_whole_episodes:  # or the next batch would begin in the middle
                    collector.start(seeding.draw_seed(rng), iteration, level)
            elif num_timesteps is None:
                whole = settings.samples_whole_episodes
                collector.collect(settings.steps_per_env, rng, whole_episodes=whole, **options)
            elif num_timesteps > 0:
                collector.collect(math.ceil(num_timesteps / self.num_envs), rng, **options)
            return self._hooks.end_sample(returns_them=True)

    @property
    def env(self) -> Any:
        """The envs, as a Gymnasium vector env. A native one is first replaced by separate ones."""
        is_native = isinstance(self.collector.envs, NativeEnvs | BatchedEnvs | PureEnvs)
        if is_native and self._sampling.gym_env_vectorize_mode == "auto":
            self._separate_envs(
                "`env_runner.env` needs separate envs in place of a native vector env"
            )
        return self._hooks.env

    @env.setter
    def env(self, value: Any) -> None:
        RollcastEnvRunner.env.fset(self, value)  # type: ignore[attr-defined]

    def make_env(self) -> None:
        """Build new envs from `config`. If a hook calls this, it happens at the batch's end."""
        if self._is_stepping:
            self._rebuilds_afterwards = True
            return
        if self.config.num_envs_per_env_runner != self._sampling.num_envs_per_env_runner:
            raise InputError("`make_env` cannot change `num_envs_per_env_runner`.")
        before, self._env_changes = self._env_changes, {}
        for (name, *keys), value in _env_values(self.config).items():
            if repr(value) != self._given_env.get((name, *keys)):
                own = self._env_changes.setdefault(name, {}) if keys else self._env_changes
                own[keys[0] if keys else name] = value
        try:
            self._rebuild()
        except InputError:
            self._use_env_changes(before)
            self._rebuild()
            raise

    def snapshot(self) -> dict[str, Any]:
        logged = self.metrics_state()
        return super().snapshot() | ({"metrics": logged} if logged else {})

    def restore(self, snapshot: dict[str, Any] | None, position: StreamPosition) -> int:
        restarted = super().restore(snapshot, position)
        self._hooks.begin_sample()  # the hooks have seen the episodes so far for a second time
        self.restore_metrics((snapshot or {}).get("metrics"))
        return restarted

    def assert_healthy(self) -> None:
        assert self.collector

    def stop(self) -> None:
        super().stop()
        self._hooks.env = None

    def _use_env_changes(self, changes: dict[str, Any]) -> None:
        """Set `config` to a copy of the algorithm's, which users may edit, with these changes."""
        self.config = self._given_config.copy(copy_frozen=False)
        # As text, since arrays do not compare and an edit in place must show.
        self._given_env = {keys: repr(value) for keys, value in _env_values(self.config).items()}
        self.config.environment(**changes)
        self._env_changes = changes

    def _separate_envs(self, cause: str) -> None:
        notices.warning("%s, so the runner's envs are built again and its episodes restart.", cause)
        self._keeps_envs_separate = True
        self._rebuild()

    def _build_envs(self) -> None:
        if self._builds_episodes:
            self._check_can_build_episodes("An episode hook")
            self.observer = self._hooks
        super()._build_envs()

    def _needs_separate_envs(self) -> bool:
        return self._has_hooks or self._keeps_envs_separate

    def _before_first_reset(self, recipe: EnvRecipe) -> None:
        spec: Any = self._spec
        envs: Any = self.collector.envs
        if isinstance(spec, MultiAgentSpec):
            agents: Any = spec.agents.items()
            observations = spaces.Dict({a: own.observation_space for a, own in agents})
            actions = spaces.Dict({a: own.action_space for a, own in agents})
            view = VectorEnvView(envs, observations, actions)
        elif isinstance(envs, SeparateEnvs):
            view = VectorEnvView(envs.group, spec.observation_space, spec.action_space)
        else:
            view = getattr(envs, "env", None)  # type: ignore[assignment]
        self._hooks.announce(view, recipe, self.worker_index)

    def _after_batch(self) -> None:
        if self._builds_episodes:
            self._hooks.end_sample()

    def _check_can_build_episodes(self, user: str) -> None:
        if self._given_recipe.is_simulator():
            raise needs_separate_envs(user, self._given_recipe.name)
        if (mode := self._sampling.gym_env_vectorize_mode) in ("vector_entry_point", "tensor"):
            raise InputError(
                f"{user} needs separate envs, so `gym_env_vectorize_mode` cannot be {mode}. Leave "
                "it out."
            )

    @contextlib.contextmanager
    def _stepping(self, seed: int, iteration: int) -> Iterator[None]:
        self._is_stepping = True
        try:
            with super()._stepping(seed, iteration):
                yield
        finally:
            self._is_stepping = False
        if self._rebuilds_afterwards:
            self._rebuilds_afterwards = False
            self.make_env()


class EvaluationEnvRunner(EvaluationRunner, RollcastEnvRunner):
    """A local one has the algorithm's module, and only calls the hooks while the driver plays."""

    without_envs = (
        "Each `evaluate()` builds envs of its own, as `evaluation_config` says. The hook "
        "`on_environment_created` gets them."
    )

    def __init__(self, *, config: "RollcastConfig[Any]", module: Any = None) -> None:
        super().__init__(config=config.for_evaluation(), module=module)

    def evaluate(self, weights: dict[str, ActorWeights], seed: int) -> Sequence[Any]:
        with self.calling_hooks():
            return super().evaluate(weights, seed)

    @contextlib.contextmanager
    def calling_hooks(self) -> Iterator[None]:
        """Call the hooks for what is played in this block, which counts as one sample."""
        if not callbacks.in_use(self, callbacks.RUNNER_EVENTS):
            yield
            return
        hooks: Any = self._hooks
        hooks.begin_sample()
        try:
            with observed_by(hooks):
                yield
        finally:
            hooks.env = None
        hooks.end_sample()


def _env_values(config: Any) -> overrides.Overrides:
    """Return a config's env settings by their paths, with `env_config` key by key."""
    names = [name for name in EnvironmentSettings.names() if name != "env_config"]
    values: overrides.Overrides = {(name,): getattr(config, name) for name in names}
    return values | {("env_config", key): value for key, value in config.env_config.items()}
