"""The driver that every algorithm shares: sample, update, evaluate and save."""

import contextlib
import dataclasses
import math
import time
from pathlib import Path
from typing import Any, ClassVar, Generic

import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rollcast import metrics, seeding
from rollcast.algorithms.base import callbacks, ray_private
from rollcast.algorithms.base.checkpointing import Checkpointing
from rollcast.algorithms.base.config import RollcastConfig, SamplingConfig, SettingsT
from rollcast.algorithms.base.env_runner import StreamPosition
from rollcast.algorithms.base.env_runner_group import EnvRunners
from rollcast.algorithms.base.learner import Learners, Shard
from rollcast.algorithms.base.placement import Placement
from rollcast.algorithms.base.rl_module import ActorCriticModule, NetworkModule
from rollcast.algorithms.base.workers import prepare_cluster
from rollcast.algorithms.description import AlgorithmDescription
from rollcast.envs.recipe import Creator, EnvRecipe
from rollcast.errors import InputError
from rollcast.evaluation import video
from rollcast.nn.weights import read_weights
from rollcast.policy.policy import Policy, read_policy
from rollcast.settings import references, user_code
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage.checkpoints import Checkpoint
from rollcast.training.model import Progress, score_basis
from rollcast.training.sampling import Sampling
from rollcast.training.trainer import UpdateRequest


class RollcastAlgorithm(  # type: ignore[misc]
    Checkpointing, ray_private.AlgorithmInternals, Algorithm, Generic[SettingsT]
):
    """The base of all algorithms. A subclass sets `description`, which says what to train."""

    description: ClassVar[AlgorithmDescription]
    config_class: ClassVar[type[RollcastConfig[Any]]] = SamplingConfig
    module_class: ClassVar[type[NetworkModule]] = ActorCriticModule
    config: RollcastConfig[SettingsT]
    metrics: MetricsLogger

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "description" in vars(cls):
            cls.settings_class = cls.description.settings_class
        else:  # a user's subclass, which may bring settings of its own
            own: dict[str, Any] = {"name": cls.__name__, "settings_class": cls.settings_class}
            cls.description = dataclasses.replace(cls.description, **own)

    @classmethod
    def get_default_config(cls) -> RollcastConfig[SettingsT]:
        return cls.config_class(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        placement = Placement.of(cls._as_config(config).settings())
        if ray.is_initialized():
            placement.check_fits_cluster()
        return placement.for_tune()

    @classmethod
    def _as_config(cls, config: Any) -> RollcastConfig[SettingsT]:
        values = config if isinstance(config, dict) else config.to_dict()
        checked = cls.get_default_config().update_from_dict(values)
        checked.validate()
        return checked

    def __init__(self, config: RollcastConfig[SettingsT] | dict[str, Any], **kwargs: Any) -> None:
        with contextlib.nullcontext() if ray.is_initialized() else ray_private.loopback_only():
            Algorithm.__init__(self, self._as_config(config), **kwargs)
        self.adopt_trial_info(config)

    def setup(self, config: RollcastConfig[SettingsT]) -> None:  # type: ignore[override]
        given = config.settings()
        self._seed_was_drawn = given.seed is None
        self._settings = user_code.anchored(given.resolved(), [references.working_folder()])
        with self._own_generators():
            self._model = self.description.build_model(self._settings, recipe_of)
        self._use_settings(self._model.settings)
        self.progress = Progress()
        self._earlier_basis: dict[str, str] = {}
        self._start_workers()
        self.callbacks = callbacks.build(config)
        callbacks.fire(self, "on_algorithm_init", metrics_logger=self.metrics)

    def _use_settings(self, settings: SettingsT) -> None:
        self._settings = settings
        self.config = self.config.with_settings(settings)
        self.config.freeze()

    def _start_workers(self) -> None:
        model, specs = self._model, self._model.trainer_specs()
        self._modules = {
            name: self.module_class.around(network, specs[name])
            for name, network in model.networks.items()
        }
        placement, runner_indices, learner_indices = prepare_cluster(self._settings)
        self._runners = None
        if model.sampling:
            self._runners = EnvRunners(
                self.config, model.sampling, placement.runners, runner_indices
            )
        self._learners = Learners(self.config, specs, placement.learners, learner_indices)
        try:
            if self._runners is not None:
                self._runners.start()
                self.env_runner_group = self._runners.rllib_group()
            self._learners.start(model.weights())
        except BaseException:
            self._stop_workers()
            raise
        self.learner_group = ray_private.learner_group(self.config, self._learners.members)

    def reconfigure(self, settings: SettingsT) -> None:
        """Change the settings that can change mid-run. No worker and no episode is restarted."""
        if settings.as_dict() == self._settings.as_dict():
            return
        self._model.reconfigure(settings)
        self._use_settings(settings)
        self._learners.reconfigure(self.config, self._model.trainer_specs())
        if self._runners is not None and self._model.sampling:
            self._runners.reconfigure(self.config, self._model.sampling.settings)

    def step(self) -> dict[str, Any]:
        started = time.perf_counter()
        progress, interval = self.progress, self._settings.evaluation_interval
        result = self.training_step()
        progress.iterations += 1
        progress.episode_return = None if self._settings.evaluates else progress.training_return
        if interval and progress.iterations % interval == 0:
            result["evaluation"] = self.evaluate()
        result[metrics.ENV_STEPS] = progress.env_steps
        result[metrics.UPDATES] = progress.updates
        result["time_this_iter_s"] = time.perf_counter() - started
        progress.time_s += result["time_this_iter_s"]
        if self.metrics.stats:  # what callbacks have logged
            result = tune.utils.merge_dicts(self.metrics.compile(), result)
        return result

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Sample a batch if there are env runners, let the learners update, and return metrics."""
        model, progress, sampling = self._model, self.progress, self._model.sampling
        request = UpdateRequest(
            seed=self._settings.run_seed,
            iteration=progress.iterations,
            env_steps=progress.env_steps,
            updates=progress.updates,
            counters=model.counters,
        )
        shards: list[Shard] = [[]] * len(self._learners)
        result: dict[str, Any] = {"timers": {}}
        return_stats = None
        if self._runners is not None and sampling:
            shards, result = self._sample(self._runners, sampling)
            return_stats = sampling.return_stats if sampling.settings.normalize_rewards else None

        started = time.perf_counter()
        learner_metrics, weights = self._learners.update(shards, request, return_stats)
        model.set_weights(weights)
        result["timers"]["learner_update_timer"] = time.perf_counter() - started
        progress.updates += max(learner_metrics[name]["num_updates"] for name in weights)
        if not sampling:
            progress.env_steps += self._settings.steps_per_iteration
        model_metrics = model.after_update(learner_metrics)
        return {**result, "learners": learner_metrics, **model_metrics, **model.counters}

    def _sample(
        self, runners: EnvRunners, sampling: Sampling
    ) -> tuple[list[Shard], dict[str, Any]]:
        """Return each learner's share of a new batch, and the metrics of sampling it."""
        started = time.perf_counter()
        progress, recent = self.progress, sampling.recent
        steps_before, episodes_before = progress.env_steps, recent.lifetime_count if recent else 0
        for is_warm_up in (True, False) if sampling.needs_warm_up else (False,):
            request = sampling.request(self._settings.run_seed, progress.iterations, is_warm_up)
            rollouts, stats = runners.sample(request)
            sampling.add(stats)
            progress.env_steps += sum(each.env_steps for each in stats)
        self.env_runner_group = runners.rllib_group()
        result: dict[str, Any] = {}
        if recent:
            result["env_runners"] = recent.metrics() | {
                "num_episodes": recent.lifetime_count - episodes_before,
                "num_episodes_lifetime": recent.lifetime_count,
                "num_env_steps_sampled": progress.env_steps - steps_before,
                metrics.ENV_STEPS: progress.env_steps,
            }
            mean_return = result["env_runners"]["episode_return_mean"]
            progress.training_return = None if math.isnan(mean_return) else mean_return
        result["fault_tolerance"] = {"num_remote_worker_restarts": runners.restarts}
        result["timers"] = {"env_runner_sampling_timer": time.perf_counter() - started}
        return runners.shard(rollouts, len(self._learners)), result

    def log_result(self, result: dict[str, Any]) -> None:
        callbacks.fire(self, "on_train_result", metrics_logger=self.metrics, result=result)

    def evaluate(self) -> dict[str, Any]:  # type: ignore[override]
        """Play greedy episodes. Every evaluation of a run starts from the same seed."""
        callbacks.fire(self, "on_evaluate_start", metrics_logger=self.metrics)
        with self._own_generators():
            result = self._model.evaluate(self._evaluation_seed())
        if self._settings.evaluates:
            self.progress.episode_return = result["env_runners"]["episode_return_mean"]
        callbacks.fire(
            self, "on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=result
        )
        return result

    def record_video(self, file: str | Path) -> None:
        """Write an evaluation's first episode to an .mp4 or a .gif file."""
        policy = self._policy.only(self._policy.policy_ids[0])
        recipe = recipe_of(self._settings.evaluation_env())
        if sampling := self._model.sampling:
            recipe = recipe.among_runners(sampling.recipe.num_workers, runs_beside_them=True)
        video.record(policy, recipe, self._evaluation_seed(), Path(file))

    def _evaluation_seed(self) -> int:
        rng = seeding.generator(self._settings.run_seed, seeding.Stream.EVALUATION)
        return seeding.draw_seed(rng)

    def _own_generators(self) -> contextlib.AbstractContextManager[None]:
        """Seed `random` and `np.random` for a block, since the driver's envs may use them."""
        rng = seeding.generator(self._settings.run_seed, seeding.Stream.DRIVER_GLOBALS)
        return seeding.GlobalGenerators(rng).active()

    @property
    def _policy(self) -> Policy:
        if self._model.policy is None:
            raise InputError(f"{type(self).__name__} learns no policy.")
        return self._model.policy

    def compute_single_action(self, *args: Any, **kwargs: Any) -> Any:
        """See `Policy.compute_single_action`."""
        return self._policy.compute_single_action(*args, **kwargs)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """Return the driver's CPU copy of a module. Use `set_weights` to change the weights."""
        if module_id == DEFAULT_MODULE_ID and len(self._modules) == 1:
            (module_id,) = self._modules
        return self._modules.get(module_id)

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        wanted = [name for name in self._modules if policies is None or name in policies]
        return {name: read_weights(self._modules[name]) for name in wanted}

    def set_weights(self, weights: dict[str, Any]) -> None:
        # A module's weights are its network's, under the name of that attribute.
        by_policy = {
            name: {key.removeprefix("network."): value for key, value in arrays.items()}
            for name, arrays in weights.items()
        }
        self._model.set_weights(by_policy)
        self._learners.load(self._model.weights(), {})

    def init_from(self, path: str | Path) -> None:
        """Load the weights and normalisers of a run, trial, checkpoint or policy."""
        document = read_policy(path)
        self._model.load(document, resumes=False)
        self._learners.load(self._model.weights(), self._model.trainer_states_in(document))

    def inherit(self, donor: Checkpoint) -> None:
        """Load another trial's weights and optimiser for PBT, keeping counters and envs."""
        state = donor.state
        self._model.load(donor.policy, resumes=True)
        self._learners.load(self._model.weights(), state["trainers"])
        if self._model.sampling and (recent := self._model.sampling.recent):
            recent.restore(state["recent_episodes"] | {"lifetime_count": recent.lifetime_count})

    def _checkpoint(self) -> Checkpoint:
        model, name = self._model, type(self).__name__
        settings = user_code.storable(self._settings)
        basis = score_basis(settings, self._settings.evaluates)
        basis = self._earlier_basis.get(basis, basis)
        state = {**self._learners.state(), **model.state(), "counters": dict(model.counters)}
        if self._runners is not None:
            state |= self._runners.state()
        if model.sampling and model.sampling.recent:
            state["recent_episodes"] = model.sampling.recent.state()
        policy = model.document(state["trainers"])
        policy["trained_with"] = {"algorithm": name, "settings": settings}
        return Checkpoint(name, vars(self.progress) | {"scored_on": basis}, settings, state, policy)

    def _load(self, checkpoint: Checkpoint) -> None:
        self._check_algorithm(checkpoint)
        model, state = self._model, checkpoint.state
        model.check_can_resume(state)
        model.load(checkpoint.policy, resumes=True)
        model.counters = dict(state["counters"])
        self._learners.load(model.weights(), state["trainers"])
        self._learners.load_buffers(state["buffers"])
        self.progress = progress = Progress(**checkpoint.progress)
        # An earlier release hashed the same settings in another way.
        saved = self._settings.model_copy(update=checkpoint.settings)
        self._earlier_basis = {
            score_basis(checkpoint.settings, saved.evaluates): progress.scored_on
        }
        if self._seed_was_drawn:
            self._use_settings(self._settings.replace(seed=checkpoint.settings["seed"]))
        if self._runners is not None and (sampling := model.sampling):
            if sampling.recent:
                sampling.recent.restore(state["recent_episodes"])
            seed, level = self._settings.run_seed, sampling.curriculum_level
            self._runners.restore(state, StreamPosition(seed, progress.iterations, level))
        self.set_tune_counters(progress.iterations, progress.time_s)
        callbacks.fire(self, "on_checkpoint_loaded")

    def stop(self) -> None:
        Algorithm.stop(self)  # `Checkpointing` comes first, and its `stop` is abstract

    def cleanup(self) -> None:
        self._stop_workers()
        self.remove_temporary_logdir()

    def _stop_workers(self) -> None:
        if self._runners is not None:
            self._runners.stop(lambda runner: runner.stop())
        self._learners.stop(lambda learner: learner.shutdown())


def recipe_of(settings: EnvironmentSettings) -> EnvRecipe:
    """Return an `EnvRecipe` that also knows the names from `tune.register_env`."""
    create = ray_private.registered_env(settings.env) if isinstance(settings.env, str) else None
    return EnvRecipe(settings, Creator(create) if create else None)
