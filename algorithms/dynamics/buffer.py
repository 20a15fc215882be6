"""The steps that a dynamics model learns from, and the replay buffer that holds them.

`Steps` are arrays with one row a step: the embedded `obs`, the encoded `actions`, the `rewards`
that followed, and three flags. `first` marks an episode's first step. A finished episode has an
extra row for its final observation, in which `acted` is false. `observed` is false only in such a
row, if the final observation is not known.
"""

from typing import NamedTuple

import numpy as np

from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.preprocessing.features import RAW_VECTOR, VECTOR, Features, picked
from rollcast.preprocessing.spaces import Array
from rollcast.training.rollout import UNDER_WAY, Rollout

Steps = dict[str, Array]


def of_episode(obs: Array, actions: Array, rewards: Array) -> Steps:
    """Of a whole episode whose last observation is not known."""
    rows = np.arange(len(obs) + 1)
    columns = {"obs": obs, "actions": actions, "rewards": rewards}
    closed = {k: np.concatenate([v, v[-1:]], dtype=np.float32) for k, v in columns.items()}
    return closed | {"first": rows == 0, "acted": rows < len(obs), "observed": rows < len(obs)}


def has_successor(steps: Steps) -> Array:
    """Which rows are followed by the observation that came next."""
    return np.append(steps["observed"][1:] & ~steps["first"][1:], False)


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


class WindowBuffer:
    """First in, first out. Each env has a lane, which is a ring of `capacity` rows."""

    def __init__(self, lanes: int, capacity: int) -> None:
        self.capacity, self._added = capacity, np.zeros(lanes, np.int64)
        self._columns: Steps = {}

    def __len__(self) -> int:
        return int(self.sizes.sum())

    @property
    def sizes(self) -> Array:
        return np.minimum(self._added, self.capacity)

    def add(self, lane: int, steps: Steps) -> None:
        count = len(steps["first"])
        kept = np.arange(count)[-self.capacity :]
        for name, rows in steps.items():
            if name not in self._columns:
                shape = (len(self._added), self.capacity, *rows.shape[1:])
                self._columns[name] = np.zeros(shape, rows.dtype)
            self._columns[name][lane, (self._added[lane] + kept) % self.capacity] = rows[kept]
        self._added[lane] += count

    def window_starts(self, length: int) -> Array:
        """[window, (lane, place from its oldest row)] of every window within one episode."""
        found = [np.zeros((0, 2), np.int64)]
        for lane in np.flatnonzero(self.sizes >= length).tolist():
            episodes = self._columns["first"][lane, self._slots(lane)].cumsum()
            places = np.flatnonzero(episodes[length - 1 :] == episodes[: 1 - length])
            found.append(np.stack([np.full_like(places, lane), places], 1))
        return np.concatenate(found)

    def windows(self, starts: Array, length: int) -> Steps:
        """[window, time, ...], but for `hidden`, which is that before each window."""
        lanes, places = starts.T
        first = (self._added - self.sizes)[lanes] + places
        slots = (first[:, None] + np.arange(length)) % self.capacity
        return {
            name: column[lanes, slots[:, 0]] if name == "hidden" else column[lanes[:, None], slots]
            for name, column in sorted(self._columns.items())
        }

    def contents(self) -> list[Steps]:
        """Each lane's rows, oldest first. Added to an empty buffer, they rebuild this one."""
        return [
            {name: column[lane, self._slots(lane)] for name, column in self._columns.items()}
            for lane in range(len(self._added))
        ]

    def _slots(self, lane: int) -> Array:
        return np.arange(self._added[lane] - self.sizes[lane], self._added[lane]) % self.capacity
