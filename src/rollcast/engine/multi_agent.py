"""The `DriverState` of an algorithm that trains actor-critics in an env with several agents."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from rollcast import metrics, seeding
from rollcast.collect.multi_agent.sampling import MultiAgentSampling
from rollcast.collect.multi_agent.spec import MultiAgentSpec, naming_the_policy
from rollcast.collect.multi_agent.training_env import TrainingEnv
from rollcast.engine.actor_critic import BuildTrainer, load_network
from rollcast.engine.multi_agent_evaluation import MultiAgentEvaluation
from rollcast.engine.saved_networks import (
    read_source,
    with_saved_architectures,
)
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerSpec
from rollcast.envs.multi_agent.agents import probe_agents
from rollcast.envs.multi_agent.mapping import NewEpisode, listed
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.policy.actor import Actor
from rollcast.policy.actor_critic import ActorCriticPolicy
from rollcast.policy.documents import network_in
from rollcast.preprocessing.groups import refuse_for_several_agents
from rollcast.preprocessing.named_columns import require_listed, saved_fields
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spec import KIND, PolicySpec
from rollcast.settings import references
from rollcast.settings.sections import EnvironmentSettings


class MultiAgentState(DriverState):
    """Holds a network for each policy that is not random or a function."""

    policy: ActorCriticPolicy
    sampling: MultiAgentSampling
    evaluation: MultiAgentEvaluation

    def __init__(
        self,
        settings: Any,
        make_recipe: Callable[[EnvironmentSettings], EnvRecipe],
        build_trainer: BuildTrainer,
    ) -> None:
        super().__init__(settings := with_saved_architectures(settings))
        if settings.gym_env_vectorize_mode == "vector_entry_point":
            raise InputError(
                "`gym_env_vectorize_mode`: a multi-agent env has no native vector env."
            )
        refuse_for_several_agents(settings.observation_groups)
        recipe = make_recipe(settings.training_env()).among_runners(settings.num_env_runners)
        self.spec = spec = MultiAgentSpec.of(settings, recipe)
        self._build_trainer = build_trainer
        rng = seeding.generator(settings.run_seed, seeding.Stream.WEIGHTS)
        self._builders, actors = {}, {}
        for name, own in spec.networks.items():
            self._builders[name] = functools.partial(ActorCritic, own, seeding.draw_seed(rng))
            with naming_the_policy(name):
                actors[name] = Actor(own, self._builders[name]())
        self.networks = {name: actor.network for name, actor in actors.items()}
        trained = [actors[name].network for name in spec.trained]
        max(trained, key=lambda network: len(network.trunk.images)).check_bf16(settings.bf16)
        exploration = seeding.generator(settings.run_seed, seeding.Stream.EXPLORATION)
        self.policy = ActorCriticPolicy(actors, exploration, spec.policy_ids)
        self.sampling = MultiAgentSampling(settings, recipe, spec, actors)
        evaluation_recipe = make_recipe(settings.evaluation_env()).among_runners(
            settings.num_env_runners, runs_beside_them=True
        )
        self.evaluation = MultiAgentEvaluation(spec, evaluation_recipe, settings)
        if settings.evaluation_interval:  # what does not fit is refused now, not after hours
            self.evaluation.check(probe_agents(evaluation_recipe))
        self._unread: InputError | None = None
        for name, source in settings.policies.items():
            if source.init_from:
                try:
                    self._load_network(name, read_source(name, source), resumes=False)
                except InputError as error:  # a checkpoint may be about to replace the weights
                    self._unread = error

    def trainer_specs(self) -> dict[str, TrainerSpec]:
        return {
            name: TrainerSpec(
                own.observation_space, own.action_space, self._builders[name], self._build_trainer
            )
            for name, own in self.spec.networks.items()
            if name in self.spec.trained
        }

    def spaces(self) -> dict[str, PolicySpec]:
        return self.spec.networks

    def reconfigure(self, settings: Any) -> None:
        super().reconfigure(with_saved_architectures(settings))

    def after_update(self, learner_metrics: dict[str, Any]) -> dict[str, Any]:
        own = self.sampling.after_update()
        return {metrics.SELF_PLAY: own} if own else {}

    def evaluate(self, seed: int) -> dict[str, Any]:
        self.check_can_start()
        return super().evaluate(seed)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        self.check_can_start()
        spec, sampling = self.spec, self.sampling
        normalizers = {
            name: {
                "observations": actor.observation_stats.as_dict(),
                "returns": sampling.return_stats[name].as_dict(),
            }
            for name, actor in sampling.actors.items()
        }
        for name, stats in sampling.state_stats.items():
            normalizers[name]["states"] = stats.as_dict()
        functions = {
            name: references.name_of(own) if callable(own) else own
            for name, own in spec.functions.items()
        }
        described = {
            "kind": KIND,
            "policies": {name: own.as_dict() for name, own in spec.networks.items()},
            "functions": functions,
            "agents": [list(pair) for pair in spec.policy_ids.items()],
            "teams": spec.teams,
        }
        return {"spec": described, "normalizers": normalizers, "weights": self.weights()}

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        """`init_from` gives each policy the saved one of its id, or all of them the only one."""
        saved = list(document["spec"].get("policies", ()))
        if resumes and sorted(saved) != sorted(self.networks):
            raise InputError(
                f"The saved weights do not fit: they are of {listed(saved) or 'a single agent'}, "
                f"and here the networks are {listed(self.networks)}."
            )
        for name in self.networks:
            source = self.settings.policies.get(name)
            if resumes or not (source and source.init_from):
                with naming_the_policy(name):
                    own = network_in(document, name if len(saved) > 1 else None)
                self._load_network(name, own, resumes)
        if resumes:
            self._unread = None

    def check_can_start(self) -> None:
        if self._unread:
            raise self._unread

    def check_envs(self) -> None:
        recipe, spec = self.sampling.recipe, self.spec
        with contextlib.closing(TrainingEnv(recipe, spec, 0, 0, False, 0)) as env:
            for task in range(max(len(recipe.settings.tasks), 1)):
                env.begin_episode(0, task, spec.choose_policies(NewEpisode(0)))

    def _load_network(self, name: str, document: dict[str, Any], resumes: bool) -> None:
        actor, normalizers = self.sampling.actors[name], document["normalizers"]
        with naming_the_policy(name):
            require_listed(saved_fields(document, name))
            load_network(actor, document, resumes)
        self.sampling.return_stats[name] = RunningMeanStd(**normalizers["returns"])
        if (
            actor.spec.global_state
            and document["spec"].get("global_state") == actor.spec.global_state
        ):
            self.sampling.state_stats[name] = RunningMeanStd(**normalizers["states"])
