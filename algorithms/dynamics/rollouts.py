"""A rollout in a dynamics model's terms."""

from typing import NamedTuple

import numpy as np

from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.steps import Steps
from rollcast.preprocessing.features import RAW_VECTOR, VECTOR, Features, picked
from rollcast.preprocessing.spaces import Array
from rollcast.training.rollout import UNDER_WAY, Rollout


class Transitions(NamedTuple):
    lanes: list[Steps]
    """Each env's steps."""
    next_obs: Array
    """For each row in which something is acted, lane by lane."""


def transitions(rollout: Rollout, network: DynamicsNetwork) -> Transitions:
    columns, (length, envs) = rollout.columns, rollout.columns["valid"].shape
    flat = {k: part.reshape(length * envs, *part.shape[2:]) for k, part in rollout.obs.items()}
    obs = network.embedding.forward(_raw(flat)).reshape(length, envs, -1)
    tails, tail = network.embedding.forward(_raw(rollout.tail_obs)), columns["tail"]
    next_obs = np.roll(obs, -1, 0)
    next_obs[tail >= 0] = tails[tail[tail >= 0]]
    actions = network.actions.coded(columns["env_actions"]).reshape(length, envs, -1)
    ended = columns["terminateds"] | columns["truncateds"]

    lanes = []
    for env in range(envs):
        times = np.flatnonzero(columns["valid"][:, env])
        times = times.repeat(1 + ended[times, env])  # an episode's last step, and its closing row
        closes = np.diff(times, prepend=-1) == 0
        steps = picked(
            {"obs": obs, "actions": actions, "rewards": columns["rewards"]}, (times, env)
        )
        steps["obs"][closes] = next_obs[times[closes], env]
        first = np.append(~columns[UNDER_WAY][0, env], closes)[:-1]
        lanes.append(steps | {"first": first, "acted": ~closes, "observed": np.ones_like(closes)})
    return Transitions(lanes, next_obs.swapaxes(0, 1)[columns["valid"].T])


def _raw(features: Features) -> Features:
    """A policy's normaliser moves, and steps in the buffer must stay comparable."""
    return features | {VECTOR: features[RAW_VECTOR]}
