"""The driver's side of an on-policy algorithm: an actor-critic, and how to build its trainer."""

import contextlib
import functools
import zlib
from typing import Any

from rollcast.algorithms.dynamics.builders import build_network, check_window_in_env
from rollcast.algorithms.dynamics.network import DynamicsNetwork, DynamicsSpec
from rollcast.algorithms.dynamics.trainer import Curiosity
from rollcast.algorithms.on_policy.objective import Objective
from rollcast.algorithms.on_policy.settings import OnPolicySettings
from rollcast.algorithms.on_policy.trainer import OnPolicyTrainer
from rollcast.collect.multi_agent.spec import naming_the_policy
from rollcast.collect.rollout import envs_of_learner
from rollcast.engine.actor_critic import ActorCriticState, BuildTrainer
from rollcast.engine.description import MakeRecipe
from rollcast.engine.driver_objective import DriverObjective
from rollcast.engine.multi_agent import MultiAgentState
from rollcast.engine.objective import build_objective
from rollcast.engine.objective_trainer import MODULES
from rollcast.engine.saved_networks import read_source
from rollcast.engine.state import DriverState
from rollcast.engine.trainer import TrainerContext
from rollcast.envs.apis import MultiAgentEnvError
from rollcast.errors import InputError
from rollcast.nn.actor_critic import ActorCritic
from rollcast.nn.weights import Weights, read_weights, write_weights
from rollcast.policy.documents import network_in
from rollcast.preprocessing.spec import DEFAULT_POLICY

_CuriosityInit = tuple[DynamicsSpec, Weights]  # the dynamics network that every learner starts with


def build_state(
    settings: OnPolicySettings, make_recipe: MakeRecipe, objective: type[Objective[Any]]
) -> DriverState:
    """Return the model for one agent or for several, whichever the env has."""
    with contextlib.suppress(MultiAgentEnvError):
        model = OnPolicyState(settings, make_recipe, objective)
        if keys := settings.multi_agent_keys():
            name = model.sampling.recipe.name
            raise InputError(f"`{keys[0]}` needs several agents, and `{name}` has one.")
        return model
    if settings.curiosity:
        raise InputError("`curiosity` is for envs with one agent.")
    return OnPolicyMultiAgentState(settings, make_recipe, objective)


class OnPolicyState(ActorCriticState):
    def __init__(
        self, settings: OnPolicySettings, make_recipe: MakeRecipe, objective: type[Objective[Any]]
    ) -> None:
        super().__init__(settings, make_recipe)
        self._objective = objective
        self.sampling.ask_for_info(objective.info_columns)
        self.reconfigure(settings)

    def reconfigure(self, settings: OnPolicySettings) -> None:
        super().reconfigure(settings)
        self._on_driver = DriverObjective(self._objective, self.actor.network, settings)
        self._curiosity: _CuriosityInit | None = None
        if curiosity := settings.curiosity:
            check_window_in_env(curiosity, self.sampling.recipe)
            network = build_network(curiosity, self.spec, settings.run_seed)
            self._curiosity = (network.spec, read_weights(network))
        self.sampling.keeps_raw = curiosity is not None

    def trainer_builder(self) -> BuildTrainer:
        return functools.partial(_build_trainer, self._objective, self._curiosity)

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        modules = trainer_states.get(DEFAULT_POLICY, {}).get(MODULES)
        return super().document(trainer_states) | ({MODULES: modules} if modules else {})

    def load(self, document: dict[str, Any], resumes: bool) -> None:
        super().load(document, resumes)
        self._on_driver.after_load(self._saved_network(document, resumes), resumes)

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        saved = self._saved_network(document, resumes=False)
        return {DEFAULT_POLICY: {MODULES: self._on_driver.taken_from(saved)}}

    def check_can_resume(self, state: dict[str, Any]) -> None:
        saved = state["trainers"].get(DEFAULT_POLICY, {}).get("curiosity")
        if "agent_steps" in state:
            raise InputError("The checkpoint is of an env with several agents, and this has one.")
        if self._curiosity and saved:
            self._curiosity[0].check_fits(DynamicsSpec.from_dict(saved["spec"]))


class OnPolicyMultiAgentState(MultiAgentState):
    def __init__(
        self, settings: OnPolicySettings, make_recipe: MakeRecipe, objective: type[Objective[Any]]
    ) -> None:
        first: dict[str, dict[str, Weights]] = {}  # the modules of each policy's own `init_from`
        build_trainer = functools.partial(_build_multi_agent_trainer, objective, first)
        super().__init__(settings, make_recipe, build_trainer)
        self.sampling.ask_for_info(objective.info_columns)
        self._on_driver: dict[str, DriverObjective] = {}
        for name in self.trainer_specs():
            network, source = self.sampling.actors[name].network, self.settings.policies.get(name)
            own = DriverObjective(objective, network, self.settings.of_policy(name))
            if not (source and source.init_from):
                self._on_driver[name] = own
            elif not self._unread:
                first[name] = own.taken_from(read_source(name, source))

    def document(self, trainer_states: dict[str, Any]) -> dict[str, Any]:
        modules = {name: trainer_states.get(name, {}).get(MODULES, {}) for name in self.networks}
        own = {MODULES: modules} if any(modules.values()) else {}
        return super().document(trainer_states) | own

    def trainer_states_in(self, document: dict[str, Any]) -> dict[str, Any]:
        has_several, states = len(document["spec"].get("policies", ())) > 1, {}
        for name, own in self._on_driver.items():
            with naming_the_policy(name):
                saved = network_in(document, name if has_several else None)
                own.after_load(saved, resumes=False)
            states[name] = {MODULES: own.taken_from(saved)}
        return states


def _build_trainer(
    objective: type[Objective[Any]],
    curiosity_init: _CuriosityInit | None,
    network: ActorCritic,
    context: TrainerContext,
) -> OnPolicyTrainer:
    settings, collectives = context.settings, context.collectives
    own = build_objective(objective, network, settings)
    if curiosity_init:
        spec, weights = curiosity_init
        dynamics = DynamicsNetwork(spec).to(network.device)
        write_weights(dynamics, weights)
        envs = envs_of_learner(settings.num_envs, collectives)
        compiled = own.first_compiled_update()
        curiosity = Curiosity(dynamics, settings.curiosity, collectives, envs, compiled)
        own._added_rewards["curiosity"] = curiosity
    return OnPolicyTrainer(own, collectives)


def _build_multi_agent_trainer(
    objective: type[Objective[Any]],
    first_modules: dict[str, dict[str, Weights]],
    network: ActorCritic,
    context: TrainerContext,
) -> OnPolicyTrainer:
    name = context.policy_id
    settings, position = context.settings.of_policy(name), zlib.crc32(name.encode())
    own = build_objective(objective, network, settings, position)
    trainer = OnPolicyTrainer(own, context.collectives, is_multi_agent=True)
    trainer.load(read_weights(network), {MODULES: first_modules.get(name, {})})
    return trainer
