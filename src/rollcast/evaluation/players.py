"""What can play an agent of a multi-agent env in evaluation: a policy or a function."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from rollcast import seeding
from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.multi_agent.agents import AgentSpec
from rollcast.evaluation.function_policy import FunctionCaller, load_function
from rollcast.policy.policy import Policy
from rollcast.preprocessing.masks import MASK_KEY


class Act(Protocol):
    def __call__(self, observation: Any, info: Any, reward: float | None, previous: Any) -> Any:
        """`reward` is what the agent has earned since its `previous` action."""


class Player(Protocol):
    @property
    def policy_id(self) -> str:
        """Its name in metrics and datasets."""

    def misfit(self, spec: AgentSpec) -> str | None:
        """Say why it cannot play an agent with these spaces, if it cannot."""

    def start(self, agent: AgentId, spec: AgentSpec, seed: int) -> Act:
        """Begin an episode."""


@dataclasses.dataclass(frozen=True)
class PolicyPlayer:
    policy_id: str
    policy: Policy
    explore: bool = False
    target_return: float | None = None

    def misfit(self, spec: AgentSpec) -> str | None:
        return spec.misfit(self.policy)

    def start(self, agent: AgentId, spec: AgentSpec, seed: int) -> Act:
        episode, reader = (
            self.policy.start_episode(self.target_return),
            self.policy.actor.reader_spec,
        )
        has_info_mask = reader and reader.action_mask_source == "info"

        def act(observation: Any, info: Any, reward: float | None, previous: Any) -> Any:
            mask = info.get(MASK_KEY) if has_info_mask and isinstance(info, Mapping) else None
            return episode.act(
                observation, reward, explore=self.explore, prev_action=previous, action_mask=mask
            )

        return act


@dataclasses.dataclass(frozen=True)
class FunctionPlayer:
    """It has its own `random` and `np.random`, so it does not change what the env draws."""

    policy_id: str
    function: Any
    name: str

    @classmethod
    def of(cls, given: Any, python_path: Sequence[str], policy_id: str) -> "FunctionPlayer":
        return cls(policy_id, *load_function(given, python_path))

    def misfit(self, spec: AgentSpec) -> str | None:
        return None

    def start(self, agent: AgentId, spec: AgentSpec, seed: int) -> Act:
        generators = seeding.GlobalGenerators(np.random.default_rng(seed))
        source = spec.mask_source("auto", agent)
        with generators.active():
            caller = FunctionCaller(self.function, self.name, spec.action_space, source, agent)

        def act(observation: Any, info: Any, reward: float | None, previous: Any) -> Any:
            with generators.active():
                return caller.act_on(observation, info)

        return act
