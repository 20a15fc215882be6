"""The `DriverState` of any algorithm that trains an actor-critic in an env."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.collect.sampling import RecentEpisodes, Sampling, network_builder
from rollcast.engine.evaluation import Evaluation
from rollcast.engine.reordering import actor_critic_in_order
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import Trainer, TrainerContext, TrainerSpec
from rollcast.envs.factory import probe_for_training
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.simulators.orders import Batch
from rollcast.envs.steps import EnvReader, checked_reset
from rollcast.envs.wrappers import begin_task
from rollcast.errors import InputError, notices
from rollcast.evaluation.episodes import check_fits
from rollcast.nn.actor_critic import CRITIC_PARTS, ActorCritic
from rollcast.nn.weights import read_weights
from rollcast.policy.actor import Actor, ActorWeights
from rollcast.policy.actor_critic import ActorCriticPolicy
from rollcast.policy.documents import network_in
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.named_columns import Field
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec, check_same
from rollcast.settings.sampling import SamplingSettings
from rollcast.settings.sections import EnvironmentSettings

BuildTrainer = Callable[[ActorCritic, TrainerContext], Trainer]
_CRITICS_END = ("central_critic.", "value_head.")


class ActorCriticState(DriverState):
    """A subclass only has to say how its trainer is built."""

    policy: ActorCriticPolicy
    sampling: Sampling
    evaluation: Evaluation

    def __init__(
        self, settings: SamplingSettings, make_recipe: Callable[[EnvironmentSettings], EnvRecipe]
    ) -> None:
        super().__init__(settings)
        recipe = make_recipe(settings.training_env()).among_runners(settings.num_env_runners)
        recipe = recipe.with_batch(Batch.for_training(settings))
        self.columns: dict[str, list[Field]] = {}  # those of a dataset, if the run also reads one
        self.spec = self._adapted(probe_for_training(recipe, settings))
        space = self.spec.action_space
        if not (settings.normalize_actions or ActionCoding(space, False).is_real.any()):
            # This is no error, since RLlib's own files set it for Discrete actions.
            notices.warning("`normalize_actions` has no effect on the action space %s.", space)
        self._build_network = network_builder(self.spec, settings.run_seed)
        self.actor = actor = Actor(self.spec, self._build_network())
        actor.network.check_bf16(settings.bf16)
        self.networks = {DEFAULT_POLICY: actor.network}
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self.policy = ActorCriticPolicy(actor, exploration)
        self.sampling = Sampling(
            settings, recipe, {DEFAULT_POLICY: actor}, RecentEpisodes(settings)
        )
        evaluation_recipe = make_recipe(settings.evaluation_env()).among_runners(
            settings.num_env_runners, runs_beside_them=True
        )
        evaluation_recipe = evaluation_recipe.with_batch(Batch.for_evaluation(settings))
        self.evaluation = Evaluation(self.spec, evaluation_recipe, settings)
        # Evaluation runners are the way to a second simulator where a process can have only one.
        self._builds_both = not (settings.evaluation_num_env_runners and recipe.is_simulator())
        if settings.evaluation_interval and self._builds_both:  # a misfit is refused now
            with contextlib.closing(evaluation_recipe.make()) as env:
                check_fits(self.spec, env)

    def _adapted(self, spec: PolicySpec) -> PolicySpec:
        """Return the spec of the network to train, given that of an actor-critic for the env."""
        return spec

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

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        normalizers = {
            "observations": self.actor.observation_stats.as_dict(),
            "returns": self.sampling.return_stats[DEFAULT_POLICY].as_dict(),
        }
        weights = self.weights()[DEFAULT_POLICY]
        return {"spec": self.spec.as_dict(), "normalizers": normalizers, "weights": weights}

    def _saved_network(self, document: dict[str, Any], resumes: bool) -> dict[str, Any]:
        saved = network_in(document)
        if resumes:
            return saved
        return actor_critic_in_order(saved, self.spec, self.columns, DEFAULT_POLICY, self.settings)

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        document = self._saved_network(document, resumes)
        load_network(self.actor, document, resumes)
        self.sampling.return_stats[DEFAULT_POLICY] = RunningMeanStd(
            **document["normalizers"]["returns"]
        )

    def check_envs(self) -> None:
        recipes = [self.sampling.recipe]
        if self._builds_both and self.evaluation.recipe.settings != self.sampling.recipe.settings:
            recipes.append(self.evaluation.recipe)
        for recipe in recipes:
            with contextlib.closing(recipe.make()) as env:
                check_fits(self.spec, env)
                read = EnvReader(env, self.spec, recipe.name)
                for task in range(max(len(recipe.settings.tasks), 1)):
                    begin_task(env, task)
                    read.for_acting(*checked_reset(env, None, recipe.name), 0, False)


def load_network(actor: Actor, document: dict[str, Any], resumes: bool) -> None:
    """Where the two critics differ, or only one network has a critic, a new run keeps its own."""
    spec, saved, weights = actor.spec, PolicySpec.saved_in(document), document["weights"]
    spec.check_fits(saved)
    kept: tuple[str, ...] = ()
    if saved.global_state != spec.global_state:
        if resumes and spec.global_state:
            raise InputError("The saved weights do not fit: their critic saw another state.")
        kept = _CRITICS_END
    if spec.outputs_q_values:
        check_same({"dueling": spec.has_critic}, {"dueling": saved.has_critic})
    if saved.has_critic != spec.has_critic and not resumes:
        kept = CRITIC_PARTS
    own = {k: v for k, v in read_weights(actor.network).items() if k.startswith(kept)}
    weights = {k: v for k, v in weights.items() if not k.startswith(kept)} | own
    actor.load(ActorWeights(weights, RunningMeanStd(**document["normalizers"]["observations"])))
    old, new = (ActionCoding(s.action_space, s.normalize_actions).scaling for s in (saved, spec))
    if not resumes and not np.allclose(old, new):
        notices.warning(
            "The saved policy acted in %s. Its actions are now scaled to %s.",
            saved.action_space,
            spec.action_space,
        )
