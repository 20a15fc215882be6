"""Consecutive steps, as a dynamics model learns from them and is measured on them.

They are arrays with one row a step: the embedded `obs`, the coded `actions`, the `rewards` that
followed, and three flags. `first` marks an episode's first step. An episode that has ended has one
more row, in which nothing is `acted`, so that its last step has a successor too. That row is
`observed` if the last observation is known.
"""

import numpy as np

from rollcast.preprocessing.spaces import Array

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
