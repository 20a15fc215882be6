"""The engine's driver as RLlib's `Algorithm`, with its callbacks, modules and groups of workers."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, cast

import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rollcast.distributed import resources
from rollcast.distributed.placement import Placement
from rollcast.distributed.ray_private import loopback_only, registered_env
from rollcast.distributed.workers import RayWorkers
from rollcast.engine import unused_settings
from rollcast.engine.description import AlgorithmDescription
from rollcast.engine.driver import Driver
from rollcast.engine.gpu_choice import GpuGain
from rollcast.engine.multi_agent import MultiAgentState
from rollcast.engine.runner import RunnerReport
from rollcast.engine.state import Progress
from rollcast.engine.worker_group import WorkerGroup
from rollcast.envs.recipe import Creator, EnvRecipe
from rollcast.errors import InputError
from rollcast.nn.weights import read_weights
from rollcast.policy.actor import Actor
from rollcast.rllib import callbacks, logged_metrics, ray_private
from rollcast.rllib.acting import Acting
from rollcast.rllib.checkpointing import Checkpointing
from rollcast.rllib.configs.base import RollcastConfig, SamplingConfig, SettingsT
from rollcast.rllib.env_runner import RollcastEnvRunner, rllib_spaces
from rollcast.rllib.env_runner_group import SharedRunners
from rollcast.rllib.learner import RollcastLearner
from rollcast.rllib.rl_module import ActorCriticModule, NetworkModule, joined
from rollcast.rllib.runners import ColumnEnvRunner, EvaluationEnvRunner
from rollcast.rllib.unsupported import Unsupported
from rollcast.settings import overrides
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage.checkpoints import Checkpoint

_LEARNER = ("learner_group", "learner")  # in RLlib's layout of a state


class RollcastAlgorithm(  # type: ignore[misc]
    Checkpointing,
    Acting,
    Unsupported,
    ray_private.AlgorithmInternals,
    Algorithm,
    Generic[SettingsT],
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
        elif hasattr(cls, "description"):  # a user's subclass, which may bring settings of its own
            own: dict[str, Any] = {"name": cls.__name__, "settings_class": cls.settings_class}
            cls.description = dataclasses.replace(cls.description, **own)

    @classmethod
    def get_default_config(cls) -> RollcastConfig[SettingsT]:
        return cls.config_class(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        settings: Any = cls._as_config(config).settings()
        if ray.is_initialized():
            # Tune does not say how many trials there are, so they are taken to fill the cluster.
            gain = functools.partial(cls._gpu_gain, settings)
            settings = resources.GpuSharing(gain, math.inf).given_to(settings)
            resources.check_fits_cluster(Placement.of(settings))
        return resources.for_tune(Placement.of(settings))

    @classmethod
    def _gpu_gain(cls, settings: SettingsT) -> GpuGain:
        return GpuGain.of(Driver(cls.description, settings, recipe_of).state)

    @classmethod
    def _as_config(cls, config: Any) -> RollcastConfig[SettingsT]:
        values = config if isinstance(config, dict) else config.to_dict()
        checked = cls.get_default_config().update_from_dict(values)
        checked.validate()
        return checked

    def __init__(self, config: RollcastConfig[SettingsT] | dict[str, Any], **kwargs: Any) -> None:
        self._is_from_a_script = isinstance(config, RollcastConfig)  # and not a saved run's dict
        with contextlib.nullcontext() if ray.is_initialized() else loopback_only():
            Algorithm.__init__(self, self._as_config(config), **kwargs)
        self.adopt_trial_info(config)

    def setup(self, config: RollcastConfig[SettingsT]) -> None:  # type: ignore[override]
        self._driver = driver = Driver(self.description, config.settings(), recipe_of)
        state, driver.name = driver.state, type(self).__name__  # Ray renames an actor's class
        if self._is_from_a_script:
            unused_settings.check(state)
        self._follow_settings()
        self.callbacks = callbacks.build(config)
        self._evaluation_metrics = MetricsLogger(root=True)
        plays_episodes = state.sampling or (state.policy and driver.settings.env)
        if not plays_episodes and (unused := callbacks.in_use(self, callbacks.RUNNER_EVENTS)):
            raise InputError(
                f"The callback `{unused[0]}` would never be called: no env is stepped."
            )
        self._wrap_networks()
        self._start_workers()
        self._fire("on_algorithm_init", metrics_logger=self.metrics)

    def reset_config(self, new_config: Any) -> bool:
        """Start afresh with another config, so that Tune can give this process a new trial."""
        config = self._as_config(new_config)
        if config.settings().runs_on_rllib:
            return False
        self._stop_workers()
        self.forget_trial()
        self.metrics.reset()
        self.config = config
        self.setup(config)
        return True

    def _fire(self, event: str, **arguments: Any) -> None:
        callbacks.fire(self, event, algorithm=self, **arguments)

    def _follow_settings(self) -> None:
        self.config = self.config.with_settings(self._driver.settings)
        self.config.freeze()

    def _wrap_networks(self) -> None:
        state, spaces = self._driver.state, self._driver.state.spaces()
        self._modules: dict[str, Any] = {
            name: self.module_class.around(network, spaces[name]).eval()
            for name, network in state.networks.items()
        }
        for name, module in self._modules.items():
            if state.policy and isinstance(module, ActorCriticModule):
                module.actor = cast(Actor, state.policy.only(name).actor)
        is_multi_agent = isinstance(state, MultiAgentState)
        self._runners_module = joined(self._modules) if is_multi_agent else self.get_module()
        self.spaces = rllib_spaces(spaces, getattr(state.settings, "num_envs_per_env_runner", 1))

    def _start_workers(self) -> None:
        driver, config = self._driver, self.config
        self.evaluation_config = config.for_evaluation()
        classes = (RollcastLearner, ColumnEnvRunner, EvaluationEnvRunner)
        driver.start(RayWorkers(*classes, {"config": config}))
        self.learner_group = ray_private.learner_group(config, driver.learners.group.members)
        sampling, runners = driver.state.sampling, driver.runners
        self._runners = (
            SharedRunners(runners.group, runners.ask_each, sampling) if runners else None
        )
        self._evaluation_runners: SharedRunners | None = None
        if driver.evaluation_runners:
            group = driver.evaluation_runners.group
            self._evaluation_runners = SharedRunners(group, group.ask_each, sampling)
        elif driver.state.policy:
            group = WorkerGroup([EvaluationEnvRunner(config=config, module=self._runners_module)])
            self._evaluation_runners = SharedRunners(group, group.ask_each, None)
        driver.after_sampling, driver.after_new_weights = self._after_sampling, self._share_weights
        driver.restart = self._restart_workers

    def _restart_workers(self) -> None:
        self._stop_workers()
        self._start_workers()

    @property
    def progress(self) -> Progress:
        return self._driver.progress

    @property
    def scored_on(self) -> str:
        return self._driver.scored_on

    def reconfigure(self, settings: SettingsT) -> None:
        """Change the settings that can change mid-run. No worker and no episode is restarted."""
        self._driver.reconfigure(settings)
        self._follow_settings()

    def step(self) -> dict[str, Any]:
        result = self._driver.train(self.training_step, self.evaluate)
        if self.metrics.stats:  # what callbacks have logged
            logged = self.metrics.compile()
            if "evaluation" not in result:  # a trial takes this key to mean that there was one
                logged.pop("evaluation", None)
            result = tune.utils.merge_dicts(logged, result)
        return result

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Sample if there are env runners, let the learners update, and return metrics."""
        return self._driver.training_step()

    def log_result(self, result: dict[str, Any]) -> None:
        self._fire("on_train_result", metrics_logger=self.metrics, result=result)

    def evaluate(self) -> dict[str, Any]:  # type: ignore[override]
        """Play greedy episodes, always from the same seed. With no env, estimate their return."""
        self._fire("on_evaluate_start", metrics_logger=self.metrics)
        runners = self._evaluation_runners
        here = runners.group[0] if runners and not runners.group.remote else None
        result = self._driver.evaluate(here.calling_hooks if here else contextlib.nullcontext)
        if runners:
            logged = runners.ask_each(lambda runner: runner.get_metrics())
            logged_metrics.add(self._evaluation_metrics, logged)
            result = tune.utils.merge_dicts(self._evaluation_metrics.compile(), result)
            self._announce_replacements(runners)
        self._fire("on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=result)
        return result

    def record_video(self, file: str | Path) -> None:
        """Write an evaluation's first episode to an .mp4 or a .gif file."""
        self._driver.record_video(file)

    def _after_sampling(self, reports: Sequence[RunnerReport]) -> None:
        assert self._runners
        logged_metrics.add(self.metrics, [report.metrics for report in reports])
        self._announce_replacements(self._runners)

    def _share_weights(self) -> None:
        for runners in filter(None, (self._runners, self._evaluation_runners)):
            runners.share_weights()

    def _announce_replacements(self, runners: SharedRunners) -> list[int]:
        numbers, runners.group.replaced = sorted(runners.group.replaced), set()
        if numbers and callbacks.in_use(self, ["on_env_runners_recreated"]):
            is_evaluation = runners is self._evaluation_runners
            group = self.eval_env_runner_group if is_evaluation else self.env_runner_group
            self._fire(
                "on_env_runners_recreated",
                env_runner_group=group,
                env_runner_indices=numbers,
                is_evaluation=is_evaluation,
            )
        return numbers

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        """Replace the group's dead runners now, and return their numbers. `train` also does."""
        runners = getattr(env_runner_group, "owner", None)
        if runners is None or runners not in (self._runners, self._evaluation_runners):
            raise InputError("Pass the algorithm's `env_runner_group` or `eval_env_runner_group`.")
        runners.ask_each(lambda runner: runner.ping())
        return self._announce_replacements(runners)

    @property
    def env_runner_group(self) -> Any:  # type: ignore[override]
        if self._driver.runners:
            self._driver.runners.take_back()  # the caller may change the envs
        return self._runners and self._runners.for_rllib(self.config, self.set_weights)

    @property
    def eval_env_runner_group(self) -> Any:
        runners = self._evaluation_runners
        return runners and runners.for_rllib(self.evaluation_config, self.set_weights)

    @eval_env_runner_group.setter
    def eval_env_runner_group(self, _: Any) -> None:
        """RLlib's constructor sets it to None."""

    @property
    def env_runner(self) -> Any:
        """The local runner. Beside remote ones it has the module but no envs, as in RLlib."""
        if self._runners and self._runners.group.remote:
            return RollcastEnvRunner(config=self.config, module=self._runners_module)
        return super().env_runner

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
        self._driver.set_weights(by_policy, {})

    def init_from(self, path: str | Path) -> None:
        """Load the weights and normalisers of a run, trial, checkpoint or policy."""
        self._driver.init_from(path)

    def inherit(self, donor: Checkpoint) -> None:
        self._driver.inherit(donor)

    def to_checkpoint(self) -> Checkpoint:
        checkpoint, runners = self._driver.to_checkpoint(), self._evaluation_runners
        logged: dict[str, Any] = {n: logged_metrics.state_of(own) for n, own in self._loggers()}
        by_runner = runners.ask_each(lambda runner: runner.metrics_state()) if runners else []
        logged["evaluation_runners"] = by_runner if any(by_runner) else None
        checkpoint.state.update({name: saved for name, saved in logged.items() if saved})
        return checkpoint

    def resume_from(self, checkpoint: Checkpoint) -> None:
        self._check_algorithm(checkpoint)
        self._driver.resume_from(checkpoint)
        self._follow_settings()
        for name, logger in self._loggers():
            logged_metrics.restore(logger, checkpoint.state.get(name))
        if self._evaluation_runners:
            saved = [*checkpoint.state.get("evaluation_runners", [])]
            self._evaluation_runners.group.foreach_with(
                itertools.chain(saved, itertools.repeat({})),
                lambda runner, logged: runner.restore_metrics(logged),
            )
        self.set_tune_counters(self.progress.iterations, self.progress.time_s)
        self._fire("on_checkpoint_loaded")

    def _loggers(self) -> list[tuple[str, MetricsLogger]]:
        return [("metrics", self.metrics), ("evaluation_metrics", self._evaluation_metrics)]

    def _components(self) -> dict[str, Any]:
        optimizers = self._driver.learners.trainer_states()
        learner = {"rl_module": self.get_weights(), "optimizer": optimizers}
        logged = {"stats": logged_metrics.state_of(self.metrics)}
        return {"learner_group": {"learner": learner}, "metrics_logger": logged}

    def _load_components(self, state: dict[str, Any]) -> None:
        self.set_weights(overrides.get(state, (*_LEARNER, "rl_module")) or {})
        self._driver.set_weights({}, overrides.get(state, (*_LEARNER, "optimizer")) or {})
        if "metrics_logger" in state:
            logged_metrics.restore(self.metrics, state["metrics_logger"]["stats"])

    def stop(self) -> None:
        Algorithm.stop(self)  # `Checkpointing` comes first, and its `stop` is abstract

    def cleanup(self) -> None:
        self._stop_workers()
        self.remove_temporary_logdir()

    def _stop_workers(self) -> None:
        self._driver.stop()
        if self._evaluation_runners:
            self._evaluation_runners.group.members = []  # a local one is not the driver's


def recipe_of(settings: EnvironmentSettings) -> EnvRecipe:
    """Return an `EnvRecipe` that also knows the names from `tune.register_env`."""
    create = registered_env(settings.env) if isinstance(settings.env, str) else None
    return EnvRecipe(settings, Creator(create) if create else None)
