"""Play episodes, and write their steps as a dataset."""

import collections
import copy
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollcast import seeding
from rollcast.data import writers
from rollcast.envs.multi_agent.agents import Agents
from rollcast.evaluation.episodes import EnvEpisode, Played, step_together
from rollcast.evaluation.evaluator import Evaluator, MultiAgentEvaluator, episode_seeds
from rollcast.evaluation.function_policy import mask_in
from rollcast.evaluation.games import Game
from rollcast.evaluation.players import FunctionPlayer
from rollcast.preprocessing.spaces import Space
from rollcast.settings.multi_agent import RANDOM


def collect(
    evaluator: Evaluator, out: Path, episodes: int, seed: int, random_actions: float, origin: str
) -> list[Played]:
    """`random_actions` is the chance that a step replaces a player's action at random."""
    rng, played = seeding.generator(seed, seeding.Stream.ACTIONS), list[Played]()
    with evaluator.opened(seed, episodes=episodes) as envs:

        def rounds() -> Iterator[list[Any]]:
            for running in evaluator.rounds(envs, episode_seeds(seed, episodes)):
                yield running
                played.extend(episode.result() for episode in running)

        if isinstance(evaluator, MultiAgentEvaluator):
            agents = evaluator.agents
            by_policy = {
                player.policy_id: (agents[agent].observation_space, agents[agent].action_space)
                for agent, player in evaluator.lineups(0, None).players.items()
            }
            games = (
                _record_game(index, game, agents, random_actions, rng)
                for index, (game,) in enumerate(rounds())
            )
            writers.write_agents(out, itertools.chain.from_iterable(games), by_policy, origin)
        else:
            for env in envs:
                env.action_space.seed(seeding.draw_seed(rng))
            spaces = (envs[0].observation_space, envs[0].action_space)
            recordings = (_record(running, spaces, random_actions, rng) for running in rounds())
            writers.write(out, itertools.chain.from_iterable(recordings), *spaces, origin)
    return played


def _record(
    episodes: list[EnvEpisode],
    spaces: tuple[Space, Space],
    random_actions: float,
    rng: np.random.Generator,
) -> Iterator[writers.Recording]:
    steps: dict[EnvEpisode, tuple[list[Any], list[Any], list[Any]]]
    steps = {episode: ([copy.deepcopy(episode.observation)], [], []) for episode in episodes}
    while running := [episode for episode in episodes if not episode.is_over]:
        for episode in running:
            actions = steps[episode][1]
            actions.append(episode.choose(actions[-1] if actions else None))
            if rng.random() < random_actions:
                actions[-1] = episode.random_action(rng)
        # An env may write to its action, and reuse its observation.
        step_together(running, [copy.deepcopy(steps[episode][1][-1]) for episode in running])
        for episode in running:
            observations, _, rewards = steps[episode]
            observations.append(copy.deepcopy(episode.observation))
            rewards.append(episode.reward)
    for episode, own in steps.items():
        episode.features()  # checks the last observation
        yield _stacked(spaces, *own, episode.is_terminated)


def _record_game(
    index: int, game: Game, agents: Agents, random_actions: float, rng: np.random.Generator
) -> Iterator[writers.AgentRecording]:
    """Yield each agent's steps when it leaves. A reward belongs to the agent's last action."""
    steps = collections.defaultdict[Any, tuple[list[Any], ...]](lambda: ([], [], []))
    random = FunctionPlayer.of(RANDOM, (), RANDOM)
    draw = {
        agent: random.start(agent, own, seeding.draw_seed(rng)) for agent, own in agents.items()
    }
    while not game.is_over:
        chosen, before = game.choose(), game.latest
        for agent in chosen:
            observation, (observations, actions, rewards) = before.observations[agent], steps[agent]
            if rng.random() < random_actions:
                chosen[agent] = draw[agent](
                    observation, mask_in(before.infos.get(agent)), None, None
                )
            observations.append(copy.deepcopy(observation))
            actions.append(chosen[agent])
            rewards.append(0.0)
        game.step(chosen)
        for agent in game.latest.rewards.keys() & steps.keys():
            steps[agent][2][-1] += game.latest.rewards[agent]
        for agent, is_terminated in game.latest.ended.items():
            if agent in steps:
                (observations, actions, rewards), own = steps.pop(agent), agents[agent]
                observations.append(game.latest.observations[agent])
                spaces = (own.observation_space, own.action_space)
                recording = _stacked(spaces, observations, actions, rewards, is_terminated)
                yield writers.AgentRecording(index, str(agent), game.policy_ids[agent], recording)


def _stacked(
    spaces: tuple[Space, Space],
    observations: list[Any],
    actions: list[Any],
    rewards: list[Any],
    is_terminated: bool,
) -> writers.Recording:
    stacked, taken = (
        concatenate(space, items, create_empty_array(space, len(items)))
        for space, items in zip(spaces, (observations, actions), strict=True)
    )
    return writers.Recording(stacked, taken, np.array(rewards), is_terminated)
