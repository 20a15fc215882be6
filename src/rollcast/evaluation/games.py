"""Play episodes of a multi-agent env, with a player for each agent."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rollcast import seeding
from rollcast.envs.multi_agent.adapters import AgentId, ByAgent
from rollcast.envs.multi_agent.agents import Agents
from rollcast.envs.multi_agent.env import MultiAgentEnv
from rollcast.envs.multi_agent.mapping import NewEpisode, Teams
from rollcast.envs.outcomes import EpisodeResult
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, notices
from rollcast.evaluation import matches, video
from rollcast.evaluation.episodes import STEP_LIMIT, current_observer, episode_seeds, own_generators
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


class GameResult(NamedTuple):
    result: EpisodeResult
    """In a match, its return is only that of the team whose result counts."""
    outcome: matches.Outcome | None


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

    def choose_actions(self) -> ByAgent:
        return {agent: self._choose(agent) for agent in self.latest.acting}

    def step(self, actions: ByAgent) -> None:
        env = self._env
        is_cut = env.time_limit is None and env.steps + 1 == STEP_LIMIT
        if is_cut:
            notices.warning(
                "An evaluation episode was cut at %d steps. Set `max_episode_steps`.", STEP_LIMIT
            )
        self._previous |= actions
        self._earned |= dict.fromkeys(actions, 0.0)
        self.latest = step = env.step(copy.deepcopy(actions), is_cut)  # an env may write to them
        for agent in step.rewards.keys() & self._earned.keys():
            self._earned[agent] += step.rewards[agent]
        for agent, kept in ((a, k) for a in step.ended for k in (self._acts, self._earned)):
            kept.pop(agent, None)
        if self._observer:
            self._observer.after_step(0, actions, step)

    def play(self) -> GameResult:
        while not self.latest.is_over:
            self.step(self.choose_actions())
        return self.result()

    def result(self) -> GameResult:
        result, teams = self._env.result(self.policy_ids), self.lineup.teams
        if teams is None:
            return GameResult(result, None)
        own = sum(self._env.returns.get(agent, 0.0) for agent in teams[0])
        return GameResult(
            result._replace(episode_return=own), matches.outcome_for(teams, 0, result)
        )

    def _choose(self, agent: AgentId) -> Any:
        if agent not in self._acts:
            self._previous.pop(agent, None)
            number = list(self._agents).index(agent)
            rng = seeding.generator(self._seed, seeding.Stream.EXPLORATION, number)
            player, spec = self.lineup.players[agent], self._agents[agent]
            self._acts[agent] = player.start(agent, spec, seeding.draw_seed(rng))
        seen, info = self.latest.observations[agent], self.latest.infos.get(agent)
        try:
            return self._acts[agent](seen, info, self._earned.get(agent), self._previous.get(agent))
        except InputError as error:
            place = f"`{agent}` at step {self._env.steps} of `{self._env.name}`"
            raise InputError(f"For {place}: {error}") from None


@contextlib.contextmanager
def opened(recipe: EnvRecipe, seed: int, render_mode: str | None = None) -> Iterator[MultiAgentEnv]:
    with (
        own_generators(seed),
        contextlib.closing(MultiAgentEnv(recipe, None, 0, render_mode)) as env,
    ):
        if observer := current_observer():
            observer.after_building([env], recipe)
        yield env


def play(
    lineups: Lineups,
    recipe: EnvRecipe,
    agents: Agents,
    episodes: int,
    seed: int,
    render_mode: str | None = None,
    share: slice = slice(None),
) -> list[GameResult]:
    """Play each episode from a seed of its own, so that other processes can take a `share`."""
    with opened(recipe, seed, render_mode) as env:
        seeds = list(enumerate(episode_seeds(seed, episodes)))[share]
        return [Game(env, agents, lineups, *numbered).play() for numbered in seeds]


def record_video(
    lineups: Lineups, recipe: EnvRecipe, agents: Agents, seed: int, file: Path
) -> None:
    video.check_file(file)
    with opened(recipe, seed, "rgb_array") as env:
        game = Game(env, agents, lineups, 0, seed)

        def steps() -> Iterator[None]:
            yield
            while not game.latest.is_over:
                game.step(game.choose_actions())
                yield

        video.write(file, env.native, recipe, steps())
