"""Play one episode, and keep its steps for a dataset."""

import copy
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollcast.data import writers
from rollcast.envs.recipe import Env
from rollcast.evaluation.episodes import EnvEpisode
from rollcast.policy.policy import Episode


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
    stacked, taken = (
        concatenate(space, items, create_empty_array(space, len(items)))
        for space, items in ((env.observation_space, observations), (env.action_space, actions))
    )
    terminated = env_episode.is_terminated
    return writers.Recording(stacked, taken, np.array(rewards), terminated)
