"""Play one episode, and keep its steps for a dataset."""

import collections
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollcast import seeding
from rollcast.data import writers
from rollcast.envs.multi_agent.agents import Agents
from rollcast.envs.recipe import Env
from rollcast.evaluation.episodes import EnvEpisode
from rollcast.evaluation.games import Game
from rollcast.evaluation.players import Player
from rollcast.policy.policy import Episode
from rollcast.preprocessing.spaces import Space


def record(
    episode: Episode,
    env_episode: EnvEpisode,
    env: Env,
    explore: bool,
    random_actions: float,
    rng: np.random.Generator,
) -> writers.Recording:
    """`random_actions` is the chance that a step replaces the policy's action at random."""
    rewards = []
    observations, actions = [copy.deepcopy(env_episode.observation)], list[Any]()
    while not env_episode.is_over:
        previous = actions[-1] if actions else None
        action = env_episode.action_from(episode, explore=explore, prev_action=previous)
        if rng.random() < random_actions:
            action = env_episode.random_action(rng)
        actions.append(action)
        env_episode.step(copy.deepcopy(action))  # an env may write to it, and reuse its observation
        observations.append(copy.deepcopy(env_episode.observation))
        rewards.append(env_episode.reward)
    env_episode.features()  # checks the last observation
    spaces = (env.observation_space, env.action_space)
    return _stacked(spaces, observations, actions, rewards, env_episode.is_terminated)


def record_game(
    game: Game,
    index: int,
    agents: Agents,
    random: Player,
    random_actions: float,
    rng: np.random.Generator,
) -> Iterator[writers.AgentRecording]:
    """Yield each agent's steps when it leaves. A reward belongs to the agent's last action."""
    steps = collections.defaultdict[Any, tuple[list[Any], ...]](lambda: ([], [], []))
    draw = {
        agent: random.start(agent, own, seeding.draw_seed(rng)) for agent, own in agents.items()
    }
    while not game.latest.is_over:
        chosen, before = game.choose_actions(), game.latest
        for agent in chosen:
            observation, (observations, actions, rewards) = before.observations[agent], steps[agent]
            if rng.random() < random_actions:
                chosen[agent] = draw[agent](observation, before.infos.get(agent), None, None)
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
