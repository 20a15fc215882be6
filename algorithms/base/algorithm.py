"""What every algorithm does around its training step: settings, counters, evaluation, saving."""

import abc
import contextlib
import time
from pathlib import Path
from typing import Any, ClassVar, Generic

import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rollcast import seeding
from rollcast.algorithms.base import callbacks, ray_private
from rollcast.algorithms.base.checkpointing import Checkpointing
from rollcast.algorithms.base.config import RollcastConfig, SettingsT
from rollcast.algorithms.base.placement import Placement
from rollcast.envs.recipe import Creator, EnvRecipe
from rollcast.evaluation import video
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.policy import Policy
from rollcast.settings import references, user_code
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage.checkpoints import Checkpoint
from rollcast.training.progress import Progress, score_basis


class RollcastAlgorithm(  # type: ignore[misc]
    Checkpointing, ray_private.AlgorithmInternals, Algorithm, Generic[SettingsT]
):
    settings_class: ClassVar[type[AlgorithmSettings]]
    config: RollcastConfig[SettingsT]
    metrics: MetricsLogger
    _policy: Policy

    @classmethod
    @abc.abstractmethod
    def get_default_config(cls) -> RollcastConfig[SettingsT]: ...

    @abc.abstractmethod
    def _start(self) -> None:
        """Build the policy and the workers."""

    @abc.abstractmethod
    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Learn, count that in `progress`, and return the iteration's metrics."""

    @abc.abstractmethod
    def _play(self, seed: int) -> dict[str, Any]:
        """The metrics of one evaluation."""

    @abc.abstractmethod
    def _state_and_policy(self, trained_with: dict[str, Any]) -> tuple[dict[str, Any], ...]: ...

    @abc.abstractmethod
    def _restore(self, checkpoint: Checkpoint, seed: int) -> None: ...

    @abc.abstractmethod
    def _stop_workers(self) -> None: ...

    @abc.abstractmethod
    def init_from(self, path: str | Path) -> None:
        """Take the weights and normalisers of a run, trial, checkpoint or policy."""

    @abc.abstractmethod
    def inherit(self, donor: Checkpoint) -> None:
        """Take what another trial has learned, but keep this one's counters, envs and settings."""

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        placement = Placement.of(cls._as_config(config).settings())
        if ray.is_initialized():
            placement.check_fits_cluster()
        return placement.for_tune()

    @classmethod
    def _as_config(cls, config: Any) -> RollcastConfig[SettingsT]:
        values = config if isinstance(config, dict) else config.to_dict()
        own = cls.get_default_config().update_from_dict(values)
        own.validate()
        return own

    def __init__(self, config: RollcastConfig[SettingsT] | dict[str, Any], **kwargs: Any) -> None:
        with contextlib.nullcontext() if ray.is_initialized() else ray_private.loopback_only():
            Algorithm.__init__(self, self._as_config(config), **kwargs)
        self.adopt_trial_info(config)

    def setup(self, config: RollcastConfig[SettingsT]) -> None:  # type: ignore[override]
        given = config.settings()
        self._seed_was_drawn = given.seed is None
        self._use_settings(user_code.anchored(given.resolved(), [references.working_folder()]))
        self.progress = Progress()
        self._start()
        self.callbacks = callbacks.build(config)
        callbacks.fire(self, "on_algorithm_init", metrics_logger=self.metrics)

    def _use_settings(self, settings: SettingsT) -> None:
        self._settings, self.config = settings, self.config.with_settings(settings)
        self.config.freeze()

    def step(self) -> dict[str, Any]:
        started = time.perf_counter()
        progress, interval = self.progress, self._settings.evaluation_interval
        result = self.training_step()
        progress.iterations += 1
        progress.episode_return = None if self._settings.evaluates else progress.training_return
        if interval and progress.iterations % interval == 0:
            result["evaluation"] = self.evaluate()
        result["num_env_steps_sampled_lifetime"] = progress.env_steps
        result["num_updates_lifetime"] = progress.updates
        result["time_this_iter_s"] = time.perf_counter() - started
        progress.time_s += result["time_this_iter_s"]
        if self.metrics.stats:  # what callbacks have logged
            result = tune.utils.merge_dicts(self.metrics.compile(), result)
        return result

    def evaluate(self) -> dict[str, Any]:  # type: ignore[override]
        """Play greedy episodes. Every evaluation of a run starts from the same seed."""
        callbacks.fire(self, "on_evaluate_start", metrics_logger=self.metrics)
        result = self._play(self._evaluation_seed())
        if self._settings.evaluates:
            self.progress.episode_return = result["env_runners"]["episode_return_mean"]
        callbacks.fire(
            self, "on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=result
        )
        return result

    def record_video(self, file: str | Path) -> None:
        """Write an evaluation's first episode to an .mp4 or a .gif file."""
        recipe, policy = recipe_of(self._settings.evaluation_env()), self._policy
        policy = policy.only(policy.policy_ids[0])
        video.record(policy, recipe, self._evaluation_seed(), Path(file))

    def _evaluation_seed(self) -> int:
        return seeding.draw_seed(
            seeding.generator(self._settings.run_seed, seeding.Stream.EVALUATION)
        )

    def log_result(self, result: dict[str, Any]) -> None:
        callbacks.fire(self, "on_train_result", metrics_logger=self.metrics, result=result)

    def compute_single_action(self, *args: Any, **kwargs: Any) -> Any:
        """See `Policy.compute_single_action`."""
        return self._policy.compute_single_action(*args, **kwargs)

    def _checkpoint(self) -> Checkpoint:
        name, settings = type(self).__name__, user_code.storable(self._settings)
        progress = vars(self.progress) | {
            "scored_on": score_basis(settings, self._settings.evaluates)
        }
        state, policy = self._state_and_policy({"algorithm": name, "settings": settings})
        return Checkpoint(name, progress, settings, state, policy)

    def _load(self, checkpoint: Checkpoint) -> None:
        self._check_algorithm(checkpoint)
        seed = checkpoint.settings["seed"] if self._seed_was_drawn else self._settings.run_seed
        self._restore(checkpoint, seed)
        if self._seed_was_drawn:
            self._use_settings(self._settings.replace(seed=seed))
        self.progress = Progress(**checkpoint.progress)
        self.set_tune_counters(self.progress.iterations, self.progress.time_s)
        callbacks.fire(self, "on_checkpoint_loaded")

    def stop(self) -> None:
        Algorithm.stop(self)

    def cleanup(self) -> None:
        self._stop_workers()
        self.remove_temporary_logdir()


class OneModuleAlgorithm(RollcastAlgorithm[SettingsT]):
    _module: TorchRLModule

    @abc.abstractmethod
    def _share_weights(self) -> None:
        """Send the driver's to the learners."""

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """The current weights, on the CPU. To change what is trained, use `set_weights`."""
        return self._module if module_id == DEFAULT_MODULE_ID else None

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        wanted = policies is None or DEFAULT_MODULE_ID in policies
        return {DEFAULT_MODULE_ID: read_weights(self._module)} if wanted else {}

    def set_weights(self, weights: dict[str, Any]) -> None:
        write_weights(self._module, weights[DEFAULT_MODULE_ID])
        self._share_weights()


def recipe_of(settings: EnvironmentSettings) -> EnvRecipe:
    create = ray_private.registered_env(settings.env) if isinstance(settings.env, str) else None
    return EnvRecipe(settings, Creator(create) if create else None)
