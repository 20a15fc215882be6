"""One of a runner's multi-agent envs, with the agents in it that functions play."""

import copy
import hashlib
from typing import Any, NamedTuple

import numpy as np

from rollcast.envs.multi_agent.adapters import AgentId, ByAgent
from rollcast.envs.multi_agent.env import MultiAgentEnv, MultiAgentStep
from rollcast.envs.multi_agent.mapping import PolicyIds
from rollcast.envs.multi_agent.state import StateReader
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.replayable import MAX_REPLAY_STEPS, SeededEnv
from rollcast.envs.steps import EnvReader
from rollcast.evaluation.function_policy import FunctionCaller
from rollcast.preprocessing.action_spaces import as_env_action
from rollcast.preprocessing.features import Features, digest
from rollcast.training.multi_agent.spec import MultiAgentSpec


class Transition(NamedTuple):
    """What a reset or a step led to. `acting` and `ended` have only the agents of networks."""

    acting: dict[AgentId, Features]
    rewards: dict[AgentId, float]
    ended: dict[AgentId, tuple[Features, bool]]  # the last observation, and whether it terminated
    state: Features  # for a central critic
    acted: list[AgentId]
    result: EpisodeResult | None  # once the episode is over
    raw: tuple[ByAgent, MultiAgentStep] | None  # the actions and the step, for callbacks


class TrainingEnv(SeededEnv):
    """Keeps the actions of its episode, so that a resume can play them again.

    Functions draw from the env's own `random` and `np.random`, so a replay repeats them too.
    """

    def __init__(
        self,
        recipe: EnvRecipe,
        spec: MultiAgentSpec,
        seed: int,
        worker_index: int,
        keeps_raw: bool,
        vector_index: int,
    ) -> None:
        super().__init__(recipe, seed, worker_index, vector_index)
        with self._generators:
            self.env: MultiAgentEnv = MultiAgentEnv(recipe, worker_index, vector_index)
        self._spec, self._keeps_raw = spec, keeps_raw
        self._readers: dict[tuple[AgentId, str], EnvReader] = {}
        self._read_state = spec.state and StateReader(spec.state, recipe.name)
        self._state: Features = {}

    def begin_episode(self, seed: int, task: int, policy_ids: PolicyIds) -> Transition:
        self._policy_ids = policy_ids
        self._actions: dict[AgentId, list[Any]] = {}
        self._callers: dict[AgentId, FunctionCaller] = {}
        with self._generators:
            if task:  # its env may be built only now
                self._generators.seed(self._building_seed)
            self.env.begin_task(task)
            self._generators.seed(seed)
            return self._read({}, self.env.reset(seed))

    def step(self, actions: ByAgent | None) -> Transition | None:
        """`actions` are rows of an actor's `env_actions`. With None, the env waits."""
        if actions is None:
            return None
        agents, given = self._spec.agents, {}
        with self._generators:
            for agent in self._step.acting:
                if agent in actions:
                    if self.env.steps < MAX_REPLAY_STEPS:
                        self._actions.setdefault(agent, []).append(actions[agent])
                    given[agent] = as_env_action(agents[agent].action_space, actions[agent].copy())
                else:
                    given[agent] = self._ask_function(agent)
            taken = copy.deepcopy(given) if self._keeps_raw else dict.fromkeys(given)
            return self._read(taken, self.env.step(given))

    def replay_step(self, actions: ByAgent) -> Transition | None:
        """Like `step`, but return None if an action is illegal now, or if the episode ends."""
        for agent, seen in self._acting.items():
            if agent not in actions or not self._reader_of(agent).allows(seen, actions[agent]):
                return None
        transition = self.step(actions)
        return None if transition is None or transition.result else transition

    def snapshot(self) -> dict[str, Any]:
        return {
            "steps": self.env.steps if self.env.steps <= MAX_REPLAY_STEPS else None,
            "actions": {str(agent): np.array(rows) for agent, rows in self._actions.items()},
            "sha256": self.checksum(),
        }

    def checksum(self) -> str:
        """Tell where the episode is, to see whether a replay has arrived there."""
        seen = [(str(agent), digest(features)) for agent, features in self._acting.items()]
        returns = sorted((str(agent), total) for agent, total in self.env.returns.items())
        return hashlib.sha256(repr((seen, returns)).encode()).hexdigest()

    def _read(self, actions: ByAgent, step: MultiAgentStep) -> Transition:
        self._step, self._acting, ended = step, {}, {}
        for agent, observation in step.observations.items():
            if self._policy_ids[agent] in self._spec.functions:
                continue
            read, info = self._reader_of(agent), step.infos.get(agent)
            if agent in step.ended:
                ended[agent] = (read(observation, info, self.env.steps, True), step.ended[agent])
            else:
                self._acting[agent] = read(observation, info, self.env.steps)
        # Nothing is bootstrapped after a termination, when an env may have no state left.
        if self._read_state and not (step.is_over and all(step.ended.values())):
            self._state = self._read_state(self.env, step)
        return Transition(
            acting=self._acting,
            rewards=step.rewards,
            ended=ended,
            state=self._state,
            acted=list(actions),
            result=self.env.result(self._policy_ids) if step.is_over else None,
            raw=(actions, step) if self._keeps_raw else None,
        )

    def _reader_of(self, agent: AgentId) -> EnvReader:
        key = (agent, self._policy_ids[agent])
        if key not in self._readers:
            spec, name = self._spec.networks[key[1]], f"{self.env.name}[{agent!r}]"
            self._readers[key] = EnvReader(self.env.native, spec, name)
        return self._readers[key]

    def _ask_function(self, agent: AgentId) -> Any:
        if agent not in self._callers:
            self._callers[agent] = self._spec.caller(self._policy_ids[agent], agent)
        step = self._step
        return self._callers[agent].act_on(step.observations[agent], step.infos.get(agent))
