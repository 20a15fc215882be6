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
from rollcast.preprocessing.random_actions import RandomActions
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import layout
from rollcast.settings.sections import MaskSource

_PROBING_STEPS = 50


@dataclasses.dataclass(frozen=True)
class AgentSpec:
    observation_space: Space
    action_space: Space
    mask_sources: tuple[MaskSource, ...]  # where its masks can be found
    may_have_info_mask: bool = False  # since it was never seen to act

    def mask_source(self, asked: Literal["auto", MaskSource], agent: AgentId) -> MaskSource:
        if asked == "auto":
            return next(iter(self.mask_sources), "none")
        if asked not in (*self.mask_sources, "none", "info" if self.may_have_info_mask else ""):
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
            _look_for_info_masks(env, has_info_mask)
    if len(set(map(str, env.spaces))) < len(env.spaces):
        raise InputError(f"Two agents of `{recipe.name}` have ids that read the same as text.")
    return {agent: _spec_of(env, agent, has_info_mask) for agent in env.spaces}


def _look_for_info_masks(env: MultiAgentEnv, found: dict[AgentId, bool]) -> None:
    """An agent's `info` shows only when it is to act, so this may play a few random steps."""
    step = env.reset(0)
    for _ in range(_PROBING_STEPS):
        infos = {agent: step.infos.get(agent) for agent in step.acting}
        masks = {a: i.get(MASK_KEY) if isinstance(i, Mapping) else None for a, i in infos.items()}
        found |= {agent: mask is not None for agent, mask in masks.items() if agent not in found}
        specs = {agent: _spec_of(env, agent, found) for agent in env.spaces}
        if step.is_over or not any(spec.may_have_info_mask for spec in specs.values()):
            return
        actions = {}
        for agent, mask in masks.items():
            spec = specs[agent]
            draw = RandomActions(spec.action_space, spec.mask_source("auto", agent), env.steps)
            actions[agent] = draw(step.observations[agent], mask)
        step = env.step(actions)


def _spec_of(env: MultiAgentEnv, agent: AgentId, has_info_mask: dict[AgentId, bool]) -> AgentSpec:
    """An agent that has not acted yet is taken to be like one with the same spaces that has."""
    observations, actions = pair = env.spaces[agent]
    if not can_be_masked(actions):
        return AgentSpec(observations, actions, ())
    sources: list[MaskSource] = []
    if isinstance(observations, spaces.Dict) and MASK_KEY in observations.spaces:
        sources.append("observation")
    alike = (has for other, has in has_info_mask.items() if env.spaces[other] == pair)
    if in_info := has_info_mask[agent] if agent in has_info_mask else next(alike, None):
        sources.append("info")
    return AgentSpec(observations, actions, tuple(sources), in_info is None and not sources)


def probe_state_space(recipe: EnvRecipe) -> Space | None:
    """Return the space of `env.state()`, or None if the env has no such method."""
    with contextlib.closing(MultiAgentEnv(recipe)) as env:
        env.reset(0)
        return own_state_space(env)
