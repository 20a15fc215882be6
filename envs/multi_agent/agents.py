"""Finds out which agents an env has, with their spaces and masks."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from gymnasium import spaces

from rollcast.envs.apis import multi_agent_api
from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.multi_agent.env import MultiAgentEnv
from rollcast.envs.multi_agent.state import own_state_space
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.preprocessing.masks import MASK_KEY, can_be_masked
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import layout
from rollcast.settings.sections import MaskSource


@dataclasses.dataclass(frozen=True)
class AgentSpec:
    observation_space: Space
    action_space: Space
    mask_sources: tuple[MaskSource, ...]  # where its masks can be found

    def mask_source(self, asked: Literal["auto", MaskSource], agent: AgentId) -> MaskSource:
        if asked == "auto":
            return next(iter(self.mask_sources), "none")
        if asked not in (*self.mask_sources, "none"):
            raise InputError(
                f"`action_mask_source` cannot be {asked}: `{agent}` has no mask there."
            )
        return asked

    def misfit(self, other: Any) -> str | None:
        """Say how the spaces of a policy or of another agent differ, if they do.

        Only actions are scaled to their bounds, so those of the observations may differ.
        """
        if (own := layout(self.observation_space)) != (its := layout(other.observation_space)):
            return f"the observation spaces {own} and {its}"
        own, its = layout(self.action_space), layout(other.action_space)
        if own != its or self.action_space != other.action_space:
            return f"the action spaces {self.action_space} and {other.action_space}"
        return None


Agents = dict[AgentId, AgentSpec]


def is_multi_agent(recipe: EnvRecipe) -> bool:
    if recipe.is_known_to_have_one_agent():
        return False
    first = recipe.of_task(0) if recipe.settings.tasks else recipe
    env = first.construct()
    if hasattr(env, "close"):
        env.close()
    return multi_agent_api(env) is not None


def probe_agents(recipe: EnvRecipe) -> Agents:
    """Build and reset the env of each task."""
    has_info_mask: dict[AgentId, bool] = {}
    with contextlib.closing(MultiAgentEnv(recipe)) as env:
        for task in range(max(len(recipe.settings.tasks), 1)):
            env.begin_task(task)
            first = env.reset(0)
            for agent in first.acting:
                info = first.infos.get(agent)
                has_info_mask[agent] = isinstance(info, Mapping) and MASK_KEY in info
    if len(set(map(str, env.spaces))) < len(env.spaces):
        raise InputError(f"Two agents of `{recipe.name}` have ids that read the same as text.")
    agents = {}
    for agent, (observations, actions) in env.spaces.items():
        sources: list[MaskSource] = []
        if isinstance(observations, spaces.Dict) and MASK_KEY in observations.spaces:
            sources.append("observation")
        if has_info_mask.get(agent, any(has_info_mask.values())):  # it may only act later
            sources.append("info")
        agents[agent] = AgentSpec(observations, actions, tuple(sources) * can_be_masked(actions))
    return agents


def probe_state_space(recipe: EnvRecipe) -> Space | None:
    """Return the space of `env.state()`, or None if the env has no such method."""
    with contextlib.closing(MultiAgentEnv(recipe)) as env:
        env.reset(0)
        return own_state_space(env)
