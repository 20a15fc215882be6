"""What can play an agent in evaluation: a policy or a function."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from rollcast import seeding
from rollcast.envs.multi_agent.adapters import AgentId
from rollcast.envs.multi_agent.agents import AgentSpec
from rollcast.evaluation.function_policy import FunctionCaller, load_function
from rollcast.policy.policy import Policy


class Act(Protocol):
    def __call__(self, observation: Any, mask: Any, reward: float | None, previous: Any) -> Any:
        """`reward` is what the agent has earned since its `previous` action."""


class Player(Protocol):
    @property
    def policy_id(self) -> str:
        """Its name in metrics and datasets."""

    def misfit(self, spec: AgentSpec) -> str | None:
        """Say why it cannot play an agent with these spaces, if it cannot."""

    def start(self, agent: AgentId | None, spec: AgentSpec, seed: int, number: int = 0) -> Act:
        """Begin the episode with this `seed`. `number` is the agent's place among several."""


@dataclasses.dataclass(frozen=True)
class PolicyPlayer:
    policy_id: str
    policy: Policy
    explore: bool = False
    target_return: float | None = None

    def misfit(self, spec: AgentSpec) -> str | None:
        return spec.misfit(self.policy)

    def start(self, agent: AgentId | None, spec: AgentSpec, seed: int, number: int = 0) -> Act:
        return PolicyAct(self)


class PolicyAct:
    def __init__(self, player: PolicyPlayer) -> None:
        self.player = player
        self.episode = player.policy.without_columns().start_episode(player.target_return)
        reader = player.policy.actor.reader_spec
        self._takes_mask = reader and reader.action_mask_source in ("info", "method")

    def __call__(self, observation: Any, mask: Any, reward: float | None, previous: Any) -> Any:
        mask = mask if self._takes_mask else None
        return self.episode.act(
            observation, reward, explore=self.player.explore, prev_action=previous, action_mask=mask
        )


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

    def start(self, agent: AgentId | None, spec: AgentSpec, seed: int, number: int = 0) -> Act:
        seed = seeding.draw_seed(seeding.generator(seed, seeding.Stream.EXPLORATION, number))
        generators = seeding.GlobalGenerators(np.random.default_rng(seed))
        source = spec.mask_source("auto", agent)
        with generators.active():
            caller = FunctionCaller(self.function, self.name, spec.action_space, source, agent)
        return FunctionAct(self, caller, generators)


@dataclasses.dataclass(frozen=True)
class FunctionAct:
    player: FunctionPlayer
    caller: FunctionCaller
    generators: seeding.GlobalGenerators

    def __call__(self, observation: Any, mask: Any, reward: float | None, previous: Any) -> Any:
        with self.generators.active():
            return self.caller(observation, mask)
