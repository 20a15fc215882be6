"""The on-policy loop: sample, merge statistics, learn, evaluate."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rollcast import seeding
from rollcast.algorithms.common import callbacks, ray_private
from rollcast.algorithms.common.config import OnPolicyConfig
from rollcast.algorithms.common.learner import UpdateRequest
from rollcast.algorithms.common.module import ActorCriticModule, module_spec
from rollcast.algorithms.common.placement import Placement
from rollcast.algorithms.common.progress import Progress, RecentEpisodes, score_basis
from rollcast.algorithms.common.runner import SampleRequest
from rollcast.algorithms.common.saving import Saving
from rollcast.algorithms.common.team import Team
from rollcast.envs import playing
from rollcast.envs.building import probe
from rollcast.envs.recipe import Creator, Env, EnvRecipe
from rollcast.errors import InputError
from rollcast.learning.objective import Objective
from rollcast.policy.actor import Actor
from rollcast.policy.moments import Moments
from rollcast.policy.policy import Policy, policy_document, read_policy
from rollcast.policy.spec import PolicySpec
from rollcast.policy.weights import read_weights, write_weights
from rollcast.settings import references, user_code
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.sections import EnvironmentSettings
from rollcast.storage.checkpoints import Checkpoint


class OnPolicyAlgorithm(Saving, ray_private.AlgorithmInternals, Algorithm):  # type: ignore[misc]
    """Subclass this and name an `Objective`, and a settings class if it has settings of its own."""

    objective_class: ClassVar[type[Objective[Any]]]
    settings_class: ClassVar[type[OnPolicySettings]] = OnPolicySettings
    config: OnPolicyConfig
    metrics: MetricsLogger

    @classmethod
    def get_default_config(cls) -> OnPolicyConfig:
        return OnPolicyConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        placement = Placement.of(cls._as_config(config).settings())
        if ray.is_initialized():
            placement.check_fits_cluster()
        return placement.for_tune()

    @classmethod
    def _as_config(cls, config: Any) -> OnPolicyConfig:
        values = config if isinstance(config, dict) else config.to_dict()
        own = cls.get_default_config().update_from_dict(values)
        own.validate()
        return own

    def __init__(self, config: OnPolicyConfig | dict[str, Any], **kwargs: Any) -> None:
        if not hasattr(self, "objective_class"):
            raise InputError(f"{type(self).__name__} needs an `objective_class`.")
        with contextlib.nullcontext() if ray.is_initialized() else ray_private.loopback_only():
            Algorithm.__init__(self, self._as_config(config), **kwargs)
        self.adopt_trial_info(config)

    def setup(self, config: OnPolicyConfig) -> None:  # type: ignore[override]
        given = config.settings()
        self._seed_was_drawn = given.seed is None
        self._use_settings(user_code.anchored(given.resolved(), [references.working_folder()]))
        settings = self._settings
        recipe = _recipe(settings.training_env())
        spec = module_spec(probe(recipe, settings), settings.run_seed)

        # The driver's copy of the weights: what is sent to runners, evaluated and saved.
        self._module: ActorCriticModule = spec.build()  # type: ignore[assignment]
        self._actor = Actor(self._module.spec, self._module.network)
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self._policy = Policy(self._actor, exploration)
        self._return_moments = Moments.empty()
        self.progress = Progress()
        self._recent = RecentEpisodes(settings.metrics_num_episodes_for_smoothing)
        self._evaluation_recipe = _recipe(settings.evaluation_env())
        if settings.evaluation_interval:
            self._evaluation_env().close()  # a misfit is refused now, not after hours

        self._team = Team(self.config, recipe, spec, read_weights(self._actor.network))
        self.env_runner_group = ray_private.env_runner_group(config, self._team.runners.members)
        self.learner_group = ray_private.learner_group(config, self._team.learners.members)
        self.callbacks = callbacks.build(config)
        callbacks.fire(self, "on_algorithm_init", metrics_logger=self.metrics)

    def _use_settings(self, settings: OnPolicySettings) -> None:
        self._settings, self.config = settings, self.config.with_settings(settings)
        self.config.freeze()

    def step(self) -> dict[str, Any]:
        started = time.perf_counter()
        progress, interval = self.progress, self._settings.evaluation_interval
        result = self.training_step()
        progress.iterations += 1
        mean_return = result["env_runners"]["episode_return_mean"]
        progress.training_return = None if math.isnan(mean_return) else mean_return
        progress.episode_return = None if interval else progress.training_return
        if interval and progress.iterations % interval == 0:
            result["evaluation"] = self.evaluate()
        result["time_this_iter_s"] = time.perf_counter() - started
        progress.time_s += result["time_this_iter_s"]
        if self.metrics.stats:  # what callbacks have logged
            result = tune.utils.merge_dicts(self.metrics.compile(), result)
        return result

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Sample one batch and learn from it."""
        settings, progress = self._settings, self.progress
        steps_before, episodes_before = progress.env_steps, self._recent.lifetime_count
        started = time.perf_counter()
        has_statistics = self._actor.moments.count or self._return_moments.count
        if settings.normalizer_warmup_steps and not has_statistics:
            self._sample(math.ceil(settings.normalizer_warmup_steps / settings.num_envs), True)
        rollouts = self._sample(settings.steps_per_env)
        sampled = time.perf_counter()

        seed = settings.run_seed
        request = UpdateRequest(seed, progress.iterations, steps_before, self._return_moments)
        metrics, weights = self._team.update(rollouts, request)
        write_weights(self._actor.network, weights)
        progress.updates += metrics["num_updates"]
        return {
            "env_runners": {
                **self._recent.episodes().metrics(),
                "num_episodes": self._recent.lifetime_count - episodes_before,
                "num_episodes_lifetime": self._recent.lifetime_count,
                "num_env_steps_sampled": progress.env_steps - steps_before,
                "num_env_steps_sampled_lifetime": progress.env_steps,
            },
            "learners": {DEFAULT_MODULE_ID: metrics},
            "timers": {
                "env_runner_sampling_timer": sampled - started,
                "learner_update_timer": time.perf_counter() - sampled,
            },
            "num_env_steps_sampled_lifetime": progress.env_steps,
            "num_updates_lifetime": progress.updates,
        }

    def _sample(self, steps: int, at_random: bool = False) -> list[Any]:
        actor, seed, progress = self._actor, self._settings.run_seed, self.progress
        weights = read_weights(actor.network)
        request = SampleRequest(steps, seed, progress.iterations, weights, actor.moments, at_random)
        rollouts, reports = self._team.sample(request)
        actor.set_moments(sum((report.observations for report in reports), actor.moments))
        self._return_moments = sum((report.returns for report in reports), self._return_moments)
        progress.env_steps += sum(report.env_steps for report in reports)
        self._recent.add(reports)
        return rollouts

    def evaluate(self) -> dict[str, Any]:  # type: ignore[override]
        """Play greedy episodes. Every evaluation of a run starts from the same seed."""
        settings, recipe = self._settings, self._evaluation_recipe
        callbacks.fire(self, "on_evaluate_start", metrics_logger=self.metrics)
        seed = seeding.draw_seed(seeding.generator(settings.run_seed, seeding.Stream.EVALUATION))
        count, limit = settings.evaluation_duration, recipe.settings.max_episode_steps
        with contextlib.closing(self._evaluation_env()) as env:
            episodes = playing.play(self._policy, env, recipe.name, count, seed, limit)
        metrics = episodes.metrics()
        if settings.evaluation_interval:
            self.progress.episode_return = metrics["episode_return_mean"]
        result = {"env_runners": {**metrics, "num_episodes": count}}
        callbacks.fire(
            self, "on_evaluate_end", metrics_logger=self.metrics, evaluation_metrics=result
        )
        return result

    def _evaluation_env(self) -> Env:
        # A new one each time, so that an evaluation depends on nothing but the weights.
        env = self._evaluation_recipe.make()
        playing.check_fits(self._policy, env)
        return env

    def log_result(self, result: dict[str, Any]) -> None:
        callbacks.fire(self, "on_train_result", metrics_logger=self.metrics, result=result)

    def compute_single_action(self, *args: Any, **kwargs: Any) -> Any:
        """See `Policy.compute_single_action`."""
        return self._policy.compute_single_action(*args, **kwargs)

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> ActorCriticModule | None:
        """The current weights, on the CPU. To change what is trained, use `set_weights`."""
        return self._module if module_id == DEFAULT_MODULE_ID else None

    def get_weights(self, policies: list[str] | None = None) -> dict[str, Any]:
        wanted = policies is None or DEFAULT_MODULE_ID in policies
        return {DEFAULT_MODULE_ID: read_weights(self._module)} if wanted else {}

    def set_weights(self, weights: dict[str, Any]) -> None:
        write_weights(self._module, weights[DEFAULT_MODULE_ID])
        self._team.learners.call("load", read_weights(self._actor.network))

    def init_from(self, path: str | Path) -> None:
        """Take the weights and normalisers of a run, trial, checkpoint or policy."""
        self._load_policy(read_policy(Path(path)))
        self._team.learners.call("load", read_weights(self._actor.network))

    def inherit(self, donor: Checkpoint) -> None:
        """Take what another trial has learned, but keep this one's counters, envs and settings."""
        self._load_policy(donor.policy)
        self._team.learners.call("load", donor.policy["weights"], donor.state["learner"])
        count = {"lifetime_count": self._recent.lifetime_count}
        self._recent.restore({**donor.state["recent_episodes"], **count})

    def _load_policy(self, document: dict[str, Any]) -> None:
        self._actor.spec.check_fits(PolicySpec.from_dict(document["spec"]))
        write_weights(self._actor.network, document["weights"])
        self._actor.set_moments(Moments(**document["normalizers"]["observations"]))
        self._return_moments = Moments(**document["normalizers"]["returns"])

    def _checkpoint(self) -> Checkpoint:
        name, settings = type(self).__name__, user_code.storable(self._settings)
        return Checkpoint(
            algorithm=name,
            progress=vars(self.progress) | {"scored_on": score_basis(settings)},
            settings=settings,
            state={**self._team.state(), "recent_episodes": self._recent.state()},
            policy=policy_document(
                self._actor, self._return_moments, {"algorithm": name, "settings": settings}
            ),
        )

    def _load(self, checkpoint: Checkpoint) -> None:
        self._check_algorithm(checkpoint)
        self._load_policy(checkpoint.policy)
        if self._seed_was_drawn:
            self._use_settings(self._settings.replace(seed=checkpoint.settings["seed"]))
        progress = self.progress = Progress(**checkpoint.progress)
        self.set_tune_counters(progress.iterations, progress.time_s)
        self._recent.restore(checkpoint.state["recent_episodes"])
        weights, seed = checkpoint.policy["weights"], self._settings.run_seed
        self._team.restore(checkpoint.state, weights, seed, progress.iterations)
        callbacks.fire(self, "on_checkpoint_loaded")

    def stop(self) -> None:
        Algorithm.stop(self)

    def cleanup(self) -> None:
        self._team.stop()
        self.remove_temporary_logdir()


def _recipe(settings: EnvironmentSettings) -> EnvRecipe:
    create = ray_private.registered_env(settings.env) if isinstance(settings.env, str) else None
    return EnvRecipe(settings, Creator(create) if create else None)
