"""Works out a multi-agent run's policies from its settings and its env, or refuses them."""

import contextlib
import dataclasses
from typing import Any

from rollcast.envs.multi_agent import mapping
from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.multi_agent.agents import Agents, probe_agents, probe_state_space
from rollcast.envs.multi_agent.mapping import MappingFunction, NewEpisode, PolicyIds, Teams, listed
from rollcast.envs.multi_agent.state import StateSpec
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, prefixed, suggestion
from rollcast.evaluation.function_policy import FunctionCaller, load_function
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spec import PolicySpec, layout
from rollcast.settings import references
from rollcast.settings.multi_agent import OVERRIDES, PolicySettings

_TRIAL_EPISODES = 200  # in which a mapping function is tried, since it may draw lots
AgentsByPolicy = dict[str, list[AgentId]]


@dataclasses.dataclass(frozen=True)
class MultiAgentSpec:
    agents: Agents
    networks: dict[str, PolicySpec]
    functions: dict[str, Any]
    """The policies that are no networks: `random`, or a function or its reference."""
    trained: list[str]
    policy_ids: PolicyIds
    """Each agent's policy. If the mapping function gives it several, a trained one comes first."""
    mapping_function: MappingFunction | None
    teams: Teams
    state: StateSpec | None
    python_path: list[str]

    @classmethod
    def of(cls, settings: Any, recipe: EnvRecipe) -> "MultiAgentSpec":
        """`settings` are `SamplingSettings` and `MultiAgentSettings`, and have `of_policy`."""
        agents, function = probe_agents(recipe), settings.policy_mapping_fn
        if isinstance(function, str):
            function = references.load(function, settings.python_path)
        function = function and MappingFunction(function)
        agents_of = _agents_by_policy(settings, agents, function)
        functions = {name: own.function for name, own in settings.policies.items() if own.function}
        trained = _trained(settings, list(agents_of), functions)
        for policy_id, own in agents_of.items():
            if policy_id not in functions:
                mapping.check_alike(policy_id, own, agents)
            _check_stated_spaces(policy_id, settings.policies.get(policy_id), own[0], agents)

        state = None
        if any(settings.of_policy(policy_id).central_critic for policy_id in trained):
            observations = {agent: own.observation_space for agent, own in agents.items()}
            state = StateSpec.of(probe_state_space(recipe), observations, settings)
        networks = {}
        for policy_id, own in agents_of.items():
            if policy_id not in functions:
                seen = state if policy_id in trained else None
                networks[policy_id] = _network(settings.of_policy(policy_id), own, agents, seen)

        preferred = sorted(agents_of, key=lambda name: (name not in trained, name in functions))
        policy_ids = {a: next(p for p in preferred if a in agents_of[p]) for a in agents}
        teams = mapping.teams_of(settings.self_play and settings.self_play.teams, policy_ids)
        spec = cls(
            agents=agents,
            networks=networks,
            functions=functions,
            trained=trained,
            policy_ids=policy_ids,
            mapping_function=function,
            teams=teams,
            state=state,
            python_path=settings.python_path,
        )
        for policy_id in functions:
            spec.caller(policy_id, agents_of[policy_id][0])  # refuses what cannot be called
        if settings.self_play and len(spec.learning_teams(policy_ids)) < 2:
            raise InputError("`self_play` needs two teams whose policies learn, and there is one.")
        return spec

    def choose_policies(self, episode: Any) -> PolicyIds:
        """Return each agent's policy for a new episode."""
        if self.mapping_function is None:
            return self.policy_ids
        chosen = {agent: self.mapping_function(agent, episode) for agent in self.agents}
        for agent, policy_id in chosen.items():
            if policy_id != self.policy_ids[agent] and not self.can_play(policy_id, agent):
                raise InputError(
                    f"`policy_mapping_fn` gave `{agent}` the policy `{policy_id}`, which does not "
                    "exist or has other spaces."
                )
        return chosen

    def check_fits(self, agents: Agents, which: str) -> None:
        """Refuse another env, named by `which`, that has other agents or spaces."""
        for agent, own in agents.items():
            if agent not in self.agents:
                raise InputError(f"{which} has the agent `{agent}`, and the training env does not.")
            if misfit := own.misfit(self.agents[agent]):
                raise InputError(f"{which} and the training env give `{agent}` {misfit}.")

    def can_play(self, policy_id: str, agent: AgentId) -> bool:
        network = self.networks.get(policy_id)
        return not self.agents[agent].misfit(network) if network else policy_id in self.functions

    def learning_teams(self, policy_ids: PolicyIds) -> list[int]:
        """Return the indices of the teams in which a trained policy plays."""
        teams = enumerate(self.teams)
        return [index for index, team in teams if any(policy_ids[a] in self.trained for a in team)]

    def caller(self, policy_id: str, agent: AgentId) -> FunctionCaller:
        """Start a function's episode."""
        function, name = load_function(self.functions[policy_id], self.python_path)
        own = self.agents[agent]
        source = own.mask_source("auto", agent)
        return FunctionCaller(function, name, own.action_space, source, agent)


def naming_the_policy(policy_id: str) -> contextlib.AbstractContextManager[None]:
    return prefixed(f"The policy `{policy_id}`:")


def _agents_by_policy(
    settings: Any, agents: Agents, function: MappingFunction | None
) -> AgentsByPolicy:
    declared = list(settings.policies)
    if function:
        episodes = map(NewEpisode, range(_TRIAL_EPISODES))
        pairs = [(a, function(a, episode)) for episode in episodes for a in agents]
    elif settings.policy_mapping:
        pairs = list(mapping.by_pattern(settings.policy_mapping, agents).items())
    else:
        pairs = list(mapping.by_default(agents, declared).items())
    agents_of: AgentsByPolicy = {}
    for agent, policy_id in dict.fromkeys(pairs):
        if function and declared and policy_id not in declared:
            raise InputError(
                f"The agent `{agent}` has no policy: `policy_mapping_fn` gave `{policy_id}`, and "
                f"`policies` has {listed(declared)}.{suggestion(policy_id, declared)}"
            )
        agents_of.setdefault(policy_id, []).append(agent)
    for policy_id in declared:
        if policy_id not in agents_of:
            raise InputError(
                f"No agent plays `{policy_id}` of `policies`: the agents {listed(agents)} are "
                f"mapped to {listed(agents_of)}.{suggestion(policy_id, agents_of)}"
            )
    return dict(sorted(agents_of.items()))


def _trained(settings: Any, policy_ids: list[str], functions: dict[str, Any]) -> list[str]:
    named = {"policies_to_train": settings.policies_to_train or ()}
    for setting, names in (named | {OVERRIDES: getattr(settings, OVERRIDES)}).items():
        for name in names:
            if name not in policy_ids:
                raise InputError(
                    f"`{setting}` names `{name}`, but the policies are {listed(policy_ids)}."
                    f"{suggestion(name, policy_ids)}"
                )
            if name in functions:
                raise InputError(f"`{setting}` names `{name}`, which is no network.")
    wanted = settings.policies_to_train or policy_ids
    if not (trained := [name for name in policy_ids if name in wanted and name not in functions]):
        raise InputError("Every policy is `random` or a function, so nothing would learn.")
    return trained


def _check_stated_spaces(
    policy_id: str, stated: PolicySettings | None, agent: AgentId, agents: Agents
) -> None:
    for name in ("observation_space", "action_space"):
        if description := stated and getattr(stated, name):
            given, found = layout(spaces.build(description)), layout(getattr(agents[agent], name))
            if given != found:
                raise InputError(
                    f"The policy `{policy_id}` has the `{name}` {given}, but `{agent}` has {found}."
                )


def _network(
    settings: Any, own: list[AgentId], agents: Agents, state: StateSpec | None
) -> PolicySpec:
    sources = {agents[agent].mask_source(settings.action_mask_source, agent) for agent in own}
    if len(sources) > 1:
        raise InputError(f"The agents {listed(own)} share a policy, but only some have masks.")
    first = agents[own[0]]
    spec = PolicySpec.of(settings, first.observation_space, first.action_space, sources.pop())
    shapes = state.shapes() if state and settings.central_critic else None
    return dataclasses.replace(spec, global_state=shapes)
