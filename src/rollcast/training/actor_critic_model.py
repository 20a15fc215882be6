"""The `Model` of any algorithm that trains an actor-critic in an env."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

from rollcast import seeding
from rollcast.envs.factory import probe
from rollcast.envs.outcomes import EpisodeResults
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.steps import EnvReader, checked_reset
from rollcast.envs.wrappers import begin_task
from rollcast.evaluation.episodes import MAX_ENVS, check_fits, play
from rollcast.nn.actor_critic import ActorCritic
from rollcast.policy.actor import Actor
from rollcast.policy.policy import ActorCriticPolicy
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import EnvironmentSettings
from rollcast.training.model import Model
from rollcast.training.sampling import RecentEpisodes, Sampling, network_builder
from rollcast.training.trainer import Trainer, TrainerContext, TrainerSpec

BuildTrainer = Callable[[ActorCritic, TrainerContext], Trainer]


class ActorCriticModel(Model):
    """A subclass only has to say how its trainer is built."""

    policy: ActorCriticPolicy
    sampling: Sampling

    def __init__(
        self, settings: SamplingSettings, make_recipe: Callable[[EnvironmentSettings], EnvRecipe]
    ) -> None:
        super().__init__(settings)
        recipe = make_recipe(settings.training_env()).among_runners(settings.num_env_runners)
        self.spec = probe(recipe, settings)
        self._build_network = network_builder(self.spec, settings.run_seed)
        actor = Actor(self.spec, self._build_network())
        actor.network.check_bf16(settings.bf16)
        self.networks = {DEFAULT_POLICY: actor.network}
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self.policy = ActorCriticPolicy(actor, exploration)
        self.sampling = Sampling(settings, recipe, actor, RecentEpisodes(settings))
        self.evaluation_recipe = make_recipe(settings.evaluation_env()).among_runners(
            settings.num_env_runners, runs_beside_them=True
        )
        if settings.evaluation_interval:  # an env that does not fit is refused now, not after hours
            with contextlib.closing(self.evaluation_recipe.make()) as env:
                check_fits(self.spec, env)

    @abc.abstractmethod
    def trainer_builder(self) -> BuildTrainer:
        """Return the trainer's class, or another picklable function that builds it."""

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        spec = TrainerSpec(
            self.spec.observation_space,
            self.spec.action_space,
            self._build_network,
            self.trainer_builder(),
        )
        return {DEFAULT_POLICY: spec}

    def evaluate(self, seed: int) -> dict[str, Any]:
        return evaluation_metrics(
            play_evaluation(self.policy, self.evaluation_recipe, self.settings, seed)
        )

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        normalizers = {
            "observations": self.sampling.actor.observation_stats.as_dict(),
            "returns": self.sampling.return_stats.as_dict(),
        }
        weights = self.weights()[DEFAULT_POLICY]
        return {"spec": self.spec.as_dict(), "normalizers": normalizers, "weights": weights}

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        self.spec.check_fits(PolicySpec.saved_in(document))
        self.set_weights({DEFAULT_POLICY: document["weights"]})
        normalizers = document["normalizers"]
        self.sampling.actor.set_observation_stats(RunningMeanStd(**normalizers["observations"]))
        self.sampling.return_stats = RunningMeanStd(**normalizers["returns"])

    def check_envs(self) -> None:
        recipes = [self.sampling.recipe]
        if self.evaluation_recipe.settings != self.sampling.recipe.settings:
            recipes.append(self.evaluation_recipe)
        for recipe in recipes:
            with contextlib.closing(recipe.make()) as env:
                check_fits(self.spec, env)
                read = EnvReader(env, self.spec, recipe.name)
                for task in range(max(len(recipe.settings.tasks), 1)):
                    begin_task(env, task)
                    read(*checked_reset(env, None, recipe.name), step=0)


def play_evaluation(
    policy: ActorCriticPolicy,
    recipe: EnvRecipe,
    settings: SamplingSettings,
    seed: int,
    share: slice = slice(None),
) -> EpisodeResults:
    # No more envs than a runner has, since that may be all that a simulator allows.
    num_envs = min(settings.num_envs_per_env_runner, MAX_ENVS)
    return play(policy, recipe, settings.evaluation_duration, seed, num_envs=num_envs, share=share)


def evaluation_metrics(episodes: EpisodeResults) -> dict[str, Any]:
    return {"env_runners": {**episodes.metrics(), "num_episodes": len(episodes.outcomes)}}
