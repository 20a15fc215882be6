"""The on-policy loop: sample, merge statistics, learn, evaluate."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any, ClassVar

from ray.rllib.core import DEFAULT_MODULE_ID

from rollcast import seeding
from rollcast.algorithms.base import ray_private
from rollcast.algorithms.base.algorithm import OneModuleAlgorithm, recipe_of
from rollcast.algorithms.base.env_runner import SampleRequest
from rollcast.algorithms.on_policy.config import OnPolicyConfig
from rollcast.algorithms.on_policy.learner import UpdateRequest
from rollcast.algorithms.on_policy.module import ActorCriticModule, module_spec
from rollcast.algorithms.on_policy.objective import Objective
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.algorithms.on_policy.team import Team
from rollcast.envs.factory import probe
from rollcast.envs.recipe import Env
from rollcast.errors import InputError
from rollcast.evaluation.episodes import check_fits, play
from rollcast.nn.weights import read_weights, write_weights
from rollcast.policy.actor import Actor
from rollcast.policy.actor_critic_policy import ActorCriticPolicy
from rollcast.policy.policy import read_policy
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import PolicySpec
from rollcast.storage.checkpoints import Checkpoint
from rollcast.training.recent_episodes import RecentEpisodes


class OnPolicyAlgorithm(OneModuleAlgorithm[OnPolicySettings]):
    """Subclass this and name an `Objective`, and if it has them, its settings and its encoder."""

    objective_class: ClassVar[type[Objective[Any]]]
    settings_class: ClassVar[type[OnPolicySettings]] = OnPolicySettings
    encoder_class: ClassVar[type | None] = None
    config: OnPolicyConfig  # type: ignore[assignment]
    _policy: ActorCriticPolicy

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The schema has to know, as an experiment is checked and resolved with that alone.
        if (schema := cls.settings_class).encoder_class is not cls.encoder_class:
            own = {"encoder_class": cls.encoder_class, "__module__": cls.__module__}
            cls.settings_class = type(schema.__name__, (schema,), own)

    @classmethod
    def get_default_config(cls) -> OnPolicyConfig:
        return OnPolicyConfig(cls)

    def _start(self) -> None:
        require_objective(type(self))
        settings = self._settings
        recipe = recipe_of(settings.training_env())
        spec = module_spec(probe(recipe, settings), settings.run_seed)

        # The driver's copy of the weights: what is sent to runners, evaluated and saved.
        self._module: ActorCriticModule = spec.build()  # type: ignore[assignment]
        self._actor = Actor(self._module.spec, self._module.network)
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self._policy = ActorCriticPolicy(self._actor, exploration)
        self._return_stats = RunningMeanStd.empty()
        self._recent = RecentEpisodes(settings)
        self._evaluation_recipe = recipe_of(settings.evaluation_env())
        if settings.evaluation_interval:
            self._evaluation_env().close()  # a misfit is refused now, not after hours

        self._team = Team(self.config, recipe, spec, read_weights(self._actor.network))
        self.env_runner_group = self._team.runners.group()
        self.learner_group = ray_private.learner_group(self.config, self._team.learners.members)

    def training_step(self) -> dict[str, Any]:  # type: ignore[override]
        """Sample one batch and learn from it."""
        settings, progress = self._settings, self.progress
        steps_before, episodes_before = progress.env_steps, self._recent.lifetime_count
        started = time.perf_counter()
        has_statistics = self._actor.moments.count or self._return_stats.count
        if settings.normalizer_warmup_steps and not has_statistics:
            self._sample(math.ceil(settings.normalizer_warmup_steps / settings.num_envs), True)
        rollouts = self._sample(settings.steps_per_env)
        sampled = time.perf_counter()

        seed = settings.run_seed
        request = UpdateRequest(seed, progress.iterations, steps_before, self._return_stats)
        metrics, weights = self._team.update(rollouts, request)
        write_weights(self._actor.network, weights)
        progress.updates += metrics[DEFAULT_MODULE_ID]["num_updates"]
        episodes = self._recent.metrics()
        mean_return = episodes["episode_return_mean"]
        progress.training_return = None if math.isnan(mean_return) else mean_return
        return {
            "env_runners": {
                **episodes,
                "num_episodes": self._recent.lifetime_count - episodes_before,
                "num_episodes_lifetime": self._recent.lifetime_count,
                "num_env_steps_sampled": progress.env_steps - steps_before,
                "num_env_steps_sampled_lifetime": progress.env_steps,
            },
            "learners": metrics,
            "fault_tolerance": {"num_remote_worker_restarts": self._team.runners.restarts},
            "timers": {
                "env_runner_sampling_timer": sampled - started,
                "learner_update_timer": time.perf_counter() - sampled,
            },
        }

    def _sample(self, steps: int, at_random: bool = False) -> list[Any]:
        actor, seed, progress = self._actor, self._settings.run_seed, self.progress
        weights = read_weights(actor.network)
        request = SampleRequest(
            *(steps, seed, progress.iterations, weights, actor.moments, at_random),
            level=self._recent.level,
            for_dynamics=self._settings.curiosity is not None,
        )
        rollouts, reports = self._team.runners.sample(request)
        self.env_runner_group = self._team.runners.group()
        actor.set_observation_stats(sum((report.observations for report in reports), actor.moments))
        self._return_stats = sum((report.returns for report in reports), self._return_stats)
        progress.env_steps += sum(report.env_steps for report in reports)
        self._recent.add(reports)
        return rollouts

    def _play(self, seed: int) -> dict[str, Any]:
        recipe, count = self._evaluation_recipe, self._settings.evaluation_duration
        with contextlib.closing(self._evaluation_env()) as env:
            episodes = play(self._policy, env, recipe, count, seed)
        return {"env_runners": {**episodes.metrics(), "num_episodes": count}}

    def _evaluation_env(self) -> Env:
        # A new one each time, so that an evaluation depends on nothing but the weights.
        env = self._evaluation_recipe.make()
        check_fits(self._policy, env)
        return env

    def _share_weights(self) -> None:
        self._team.learners.call("load", read_weights(self._actor.network))

    def init_from(self, path: str | Path) -> None:
        self._load_policy(read_policy(Path(path)))
        self._share_weights()

    def inherit(self, donor: Checkpoint) -> None:
        self._load_policy(donor.policy)
        self._team.load(donor.policy["weights"], donor.state)
        count = {"lifetime_count": self._recent.lifetime_count}
        self._recent.restore({**donor.state["recent_episodes"], **count})

    def _load_policy(self, document: dict[str, Any]) -> None:
        self._actor.spec.check_fits(PolicySpec.saved_in(document))
        write_weights(self._actor.network, document["weights"])
        self._actor.set_observation_stats(RunningMeanStd(**document["normalizers"]["observations"]))
        self._return_stats = RunningMeanStd(**document["normalizers"]["returns"])

    def _state_and_policy(self, trained_with: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        state = {**self._team.state(), "recent_episodes": self._recent.state()}
        return state, self._policy.document(self._return_stats, trained_with)

    def _restore(self, checkpoint: Checkpoint, seed: int) -> None:
        self._load_policy(checkpoint.policy)
        self._recent.restore(checkpoint.state["recent_episodes"])
        weights, iteration = checkpoint.policy["weights"], checkpoint.progress["iterations"]
        self._team.restore(checkpoint.state, weights, seed, iteration, self._recent.level)

    def _stop_workers(self) -> None:
        self._team.stop()


def require_objective(algorithm: type) -> None:
    if issubclass(algorithm, OnPolicyAlgorithm) and not hasattr(algorithm, "objective_class"):
        raise InputError(f"{algorithm.__name__} needs an `objective_class`.")
