"""An episode of a multi-agent env, with a player for each agent."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollcast import seeding
from rollcast.envs.multi_agent.adapters import AgentId, ByAgent
from rollcast.envs.multi_agent.agents import Agents
from rollcast.envs.multi_agent.env import MultiAgentEnv
from rollcast.envs.multi_agent.mapping import NewEpisode, Teams
from rollcast.errors import InputError
from rollcast.evaluation import matches
from rollcast.evaluation.episodes import STEP_LIMIT, Played, current_observer, report_cut
from rollcast.evaluation.function_policy import mask_in
from rollcast.evaluation.players import Act, Player

OPPONENT = "opponent"  # the policy id of the other side of a match


class Lineup(NamedTuple):
    players: Mapping[AgentId, Player]
    teams: Teams | None = None
    """In a match, the team whose result counts, and then the others."""

    @classmethod
    def of_match(
        cls,
        own: Mapping[AgentId, Player],
        others: Mapping[AgentId, Player],
        teams: Teams,
        side: int,
    ) -> "Lineup":
        players = {agent: player for agent, player in others.items() if agent not in teams[side]}
        players |= {agent: own[agent] for agent in teams[side] if agent in own}
        return cls(players, [teams[side], *teams[:side], *teams[side + 1 :]])


Lineups = Callable[[int, Any], Lineup]  # by an episode's index, and for a mapping function, itself


class Game:
    """One episode. Episodes take the tasks in turn, by `index`."""

    def __init__(
        self, env: MultiAgentEnv, agents: Agents, lineups: Lineups, index: int, seed: int
    ) -> None:
        self._env, self._agents, self._seed = env, agents, seed
        self._observer = current_observer()
        tasks = max(len(env.settings.tasks), 1)
        env.begin_task(index % tasks)
        seeding.seed_globals(seed)
        episode = self._observer.before_reset(0, seed) if self._observer else NewEpisode(seed)
        self.lineup = lineups(index // tasks, episode)
        self.policy_ids = {agent: own.policy_id for agent, own in self.lineup.players.items()}
        self._acts: dict[AgentId, Act] = {}
        self._earned: dict[AgentId, float] = {}
        self._previous: ByAgent = {}
        self.latest = env.reset(seed)
        if self._observer:
            self._observer.after_reset(0, self.latest, self.policy_ids)

    @property
    def is_over(self) -> bool:
        return self.latest.is_over

    def choose(self) -> ByAgent:
        return {agent: self._choose(agent) for agent in self.latest.acting}

    def step(self, actions: ByAgent) -> None:
        env = self._env
        is_cut = env.time_limit is None and env.steps + 1 == STEP_LIMIT
        if is_cut:
            report_cut(STEP_LIMIT)
        self._previous |= actions
        self._earned |= dict.fromkeys(actions, 0.0)
        self.latest = step = env.step(copy.deepcopy(actions), is_cut)  # an env may write to them
        for agent in step.rewards.keys() & self._earned.keys():
            self._earned[agent] += step.rewards[agent]
        for agent, kept in ((a, k) for a in step.ended for k in (self._acts, self._earned)):
            kept.pop(agent, None)
        if self._observer:
            self._observer.after_step(0, actions, step)

    def result(self) -> Played:
        result, teams = self._env.result(self.policy_ids), self.lineup.teams
        if teams is None:
            return Played(result)
        own = sum(self._env.returns.get(agent, 0.0) for agent in teams[0])
        return Played(result._replace(episode_return=own), matches.outcome_for(teams, 0, result))

    def act_of(self, agent: AgentId) -> Act:
        """Return what plays an agent until it leaves."""
        if agent not in self._acts:
            self._previous.pop(agent, None)
            player, number = self.lineup.players[agent], list(self._agents).index(agent)
            self._acts[agent] = player.start(agent, self._agents[agent], self._seed, number)
        return self._acts[agent]

    def _choose(self, agent: AgentId) -> Any:
        act = self.act_of(agent)
        seen, mask = self.latest.observations[agent], mask_in(self.latest.infos.get(agent))
        try:
            return act(seen, mask, self._earned.get(agent), self._previous.get(agent))
        except InputError as error:
            place = f"`{agent}` at step {self._env.steps} of `{self._env.name}`"
            raise InputError(f"For {place}: {error}") from None
