"""Which policy plays which agent, and which agents are a team."""

import fnmatch
import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.multi_agent.agents import Agents, AgentSpec
from rollcast.errors import InputError, suggestion
from rollcast.preprocessing.spec import DEFAULT_POLICY

PolicyIds = dict[AgentId, str]
Teams = list[list[AgentId]]


def matching(pattern: str, agents: Iterable[AgentId], setting: str) -> list[AgentId]:
    """Return the agent with this id, or those that match it as a shell pattern."""
    names = {str(agent): agent for agent in agents}
    if pattern in names:
        return [names[pattern]]
    if found := [agent for name, agent in names.items() if fnmatch.fnmatchcase(name, pattern)]:
        return found
    raise InputError(
        f"{setting} names `{pattern}`, but the agents are {listed(names)}."
        f"{suggestion(pattern, names)}"
    )


def by_pattern(patterns: Mapping[str, str], agents: Agents) -> PolicyIds:
    """An agent's own id counts first, and then the first pattern that matches it."""
    chosen = {agent: patterns[str(agent)] for agent in agents if str(agent) in patterns}
    for pattern, policy_id in patterns.items():
        for agent in matching(pattern, agents, "`policy_mapping`"):
            chosen.setdefault(agent, policy_id)
    if missing := [agent for agent in agents if agent not in chosen]:
        raise InputError(f"The agent `{missing[0]}` has no policy: `policy_mapping` leaves it out.")
    return {agent: chosen[agent] for agent in agents}


def by_default(agents: Agents, policy_ids: Collection[str] = ()) -> PolicyIds:
    """Let agents with equal spaces share a policy, unless one is named after the agent.

    `policy_ids` are the names to choose from, as far as there are any.
    """
    groups: Teams = []
    for agent, spec in agents.items():
        if group := next((each for each in groups if not spec.misfit(agents[each[0]])), None):
            group.append(agent)
        else:
            groups.append([agent])
    names = [_common_name(group) for group in groups]
    if len(groups) == 1:
        others = [name for name in policy_ids if name not in map(str, agents)]
        names = others if len(others) == 1 else [DEFAULT_POLICY]
    elif len(set(names)) < len(names) or not all(names):
        names = [_common_name(group[:1]) or f"policy_{n}" for n, group in enumerate(groups)]
    shared = {agent: name for group, name in zip(groups, names, strict=True) for agent in group}
    return {agent: str(agent) if str(agent) in policy_ids else shared[agent] for agent in agents}


def among(
    policy_ids: Collection[str], agents: Agents, patterns: Mapping[str, str], whose: str
) -> PolicyIds:
    """Map the agents to policies that exist already. `whose` names those, as in "the data"."""
    chosen = by_pattern(patterns, agents) if patterns else by_default(agents, policy_ids)
    for agent, policy_id in chosen.items():
        if policy_id not in policy_ids:
            raise InputError(
                f"The agent `{agent}` has no policy: {whose} has {listed(policy_ids)}, and no "
                f"`{policy_id}`. Say which one plays it in `policy_mapping`."
            )
    return chosen


def first_agents(policy_ids: PolicyIds, agents: Agents) -> dict[str, AgentSpec]:
    """Return the spaces of each policy's agents, which must be alike."""
    own: dict[str, list[AgentId]] = {}
    for agent, policy_id in policy_ids.items():
        own.setdefault(policy_id, []).append(agent)
    for policy_id, group in own.items():
        check_alike(policy_id, group, agents)
    return {policy_id: agents[group[0]] for policy_id, group in own.items()}


def check_alike(policy_id: str, own: list[AgentId], agents: Agents) -> None:
    for first, other in itertools.pairwise(own):
        if misfit := agents[first].misfit(agents[other]):
            raise InputError(
                f"`{first}` and `{other}` cannot share the policy `{policy_id}`: they have "
                f"{misfit}."
            )


def teams_of(patterns: Sequence[Sequence[str]] | None, policy_ids: PolicyIds) -> Teams:
    """By default a policy's agents are a team, or if all share one, each is on its own."""
    if patterns is None:
        names = dict.fromkeys(policy_ids.values())
        teams = [[agent for agent, own in policy_ids.items() if own == name] for name in names]
        return teams if len(teams) > 1 else [[agent] for agent in policy_ids]
    setting = "`self_play.teams`"
    teams = [
        list(dict.fromkeys(a for pattern in team for a in matching(pattern, policy_ids, setting)))
        for team in patterns
    ]
    for agent in policy_ids:
        if (count := sum(agent in team for team in teams)) != 1:
            raise InputError(f"The agent `{agent}` is in {count} of {setting}, and not in one.")
    return teams


class EpisodeId(str):
    """Has the same `hash` in every process, since RLlib's mapping functions draw lots with it."""

    def __hash__(self) -> int:
        return int(self, 16)


class NewEpisode:
    """What a mapping function gets as `episode` when no callback needs a real one."""

    def __init__(self, seed: int) -> None:
        self.id_, self.episode_id = EpisodeId(f"{seed:08x}"), seed
        self.custom_data: dict[Any, Any] = {}


class MappingFunction:
    """Calls a `policy_mapping_fn` with the arguments that it takes: RLlib has had three forms."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"`policy_mapping_fn` should be a function, not {function!r}.")
        self._function, signature = function, inspect.signature(function)
        counts = [count for count in (2, 3, 1) if _binds(signature, count)]
        if not counts:
            raise InputError("`policy_mapping_fn` should take `(agent_id, episode, **kwargs)`.")
        self._count = counts[0]

    def __call__(self, agent: AgentId, episode: Any) -> str:
        try:
            policy_id = self._function(*(agent, episode, None)[: self._count])
        except LookupError as error:
            raise InputError(
                f"The agent {agent!r} has no policy: `policy_mapping_fn` raised {error!r}."
            ) from None
        if not isinstance(policy_id, str):
            raise InputError(
                f"The agent {agent!r} has no policy: `policy_mapping_fn` gave {policy_id!r}."
            )
        return str(policy_id)


def listed(names: Iterable[Any], most: int = 12) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True


def _common_name(group: list[AgentId]) -> str:
    """Return `adversary` for `adversary_0` and `adversary_1`, and also for the first alone."""
    names = [re.sub(r"[^\w.\-]", "_", str(agent)) for agent in group]
    first, *others = (name.rstrip("0123456789").rstrip("_-.") for name in names)
    return first if all(name == first for name in others) else ""
