"""A batch of experience, as columns."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollcast.arrays import namespace_of, to_numpy
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.features import (
    RAW_VECTOR,
    VECTOR,
    Features,
    concat_features,
    index_features,
)
from rollcast.preprocessing.spaces import Array

UNDER_WAY = "under_way"  # whether the env was in the middle of an episode when the rollout began
RAW_REWARDS = "raw_rewards"  # scaled and clipped, but never normalised
ENV_REWARDS = "env_rewards"  # as the env gave them
_RAW = (RAW_VECTOR, RAW_REWARDS, ENV_REWARDS, UNDER_WAY, "env_actions")
COLUMN_NAMES = frozenset(
    (
        *("obs", "next_obs", "actions", "rewards", "terminateds", "truncateds", "valid", "tail"),
        *("action_logp", "proximal_logp", "action_dist_inputs", "vf_preds", "next_vf_preds"),
        *("advantages", "value_targets", "discounts", "weights", "noise", "next_noise"),
        *("is_constant", *_RAW),
    )
)
"""The keys that Rollcast gives to rollouts and batches. Any other is one of the `info_columns`."""


@dataclasses.dataclass(frozen=True)
class Rollout:
    """It holds NumPy arrays or tensors, on the device where they were made. If the `columns` are
    tensors, so is everything else."""

    obs: Features
    """The observations as the network saw them, each part [time, env, ...]."""
    columns: dict[str, Any]
    """Each is [time, env, ...]: `actions` (before `to_env`), `rewards`, `terminateds`,
    `truncateds`, `valid` (false where an env only reset or waited) and `tail`. `action_logp` is
    set where weights before the last update chose the action. With several agents, a column is an
    (env, agent) pair. Each of the objective's `info_columns` is here under its own name."""
    tail_obs: Features
    """The observations after an episode's or the rollout's last step, which no next row holds. The
    `tail` column has each row's index into these, or -1. There may be some that no row names."""
    is_full: bool = dataclasses.field(default=False, kw_only=True)
    """Whether every row is known to be valid, which spares a learner asking the GPU."""

    @property
    def num_envs(self) -> int:
        return int(self.columns["valid"].shape[1])

    def flat_obs(self) -> Features:
        """Return `obs` with its time and env axes merged into one."""
        size = len(self.columns["valid"]) * self.num_envs
        return {key: part.reshape(size, *part.shape[2:]) for key, part in self.obs.items()}

    def on_host(self) -> "Rollout":
        """Return it in NumPy arrays, to send it to another process or to save it."""
        parts = (self.obs, self.columns, self.tail_obs)
        return Rollout(*({key: to_numpy(array) for key, array in part.items()} for part in parts))

    def without_raw(self) -> "Rollout":
        """Leave out the columns that `Sampling.keeps_raw` adds. A policy's loss uses none."""
        parts = (self.obs, self.columns, self.tail_obs)
        return Rollout(*({k: v for k, v in p.items() if k not in _RAW} for p in parts))

    def envs(self, start: int, stop: int) -> "Rollout":
        if (start, stop) == (0, self.num_envs):
            return self
        obs, columns = (
            index_features(each, np.s_[:, start:stop]) for each in (self.obs, self.columns)
        )
        tail = columns["tail"] = columns["tail"].copy()
        has_tail = tail >= 0
        tail_obs = index_features(self.tail_obs, tail[has_tail])
        tail[has_tail] = np.arange(has_tail.sum())
        return Rollout(obs, columns, tail_obs)

    def _padded(self, length: int) -> "Rollout":
        """Add rows that are no transitions, as if the envs had waited."""
        own = len(self.columns["valid"])
        if own == length:
            return self
        rows = np.arange(length).clip(max=own - 1)
        columns = index_features(self.columns, rows)
        mark_as_padding(columns, np.s_[own:])
        return Rollout(index_features(self.obs, rows), columns, self.tail_obs)

    @classmethod
    def side_by_side(cls, parts: Sequence["Rollout"]) -> "Rollout":
        """Join rollouts into one. Its arrays can be written to, as Ray's cannot."""
        valid = parts[0].columns["valid"]
        if len(parts) == 1 and (namespace_of(valid) is not np or _is_own(parts[0])):
            return dataclasses.replace(parts[0], columns=dict(parts[0].columns))
        length = max(len(part.columns["valid"]) for part in parts)
        parts = [part._padded(length) for part in parts]
        offset, tables = 0, []
        for part in parts:
            tail = part.columns["tail"]
            tables.append({**part.columns, "tail": tail + offset * (tail >= 0)})
            offset += len(part.tail_obs[VECTOR])
        obs = concat_features([part.obs for part in parts], axis=1)
        return cls(
            obs, concat_features(tables, axis=1), concat_features([part.tail_obs for part in parts])
        )


def _is_own(rollout: Rollout) -> bool:
    arrays = [*rollout.obs.values(), *rollout.columns.values(), *rollout.tail_obs.values()]
    return all(a.flags.writeable and a.flags.c_contiguous for a in arrays if namespace_of(a) is np)


def mark_as_padding(columns: dict[str, Array], where: Array | slice) -> None:
    for name in ("valid", "terminateds", "truncateds", "rewards", *columns.keys() - COLUMN_NAMES):
        columns[name][where] = 0
    columns["tail"][where] = -1


FetchRollouts = Callable[[], dict[str, Rollout]]  # a runner's by policy id, from wherever they are
Shard = dict[str, list[tuple[FetchRollouts, int, int]]]  # a learner's ranges of their columns


def envs_of_learner(total: int, collectives: Collectives) -> int:
    ((_, start, stop),) = shards([total], collectives.size)[collectives.rank]
    return stop - start


def shards(widths: Sequence[int], num_learners: int) -> list[list[tuple[int, int, int]]]:
    """Split the columns of rollouts evenly. Each learner gets a list of (rollout, start, stop).

    With fewer columns than learners, each gets them all, since all must take the same steps.
    """
    starts, total = [0, *itertools.accumulate(widths)], sum(widths)
    result = []
    for learner in range(num_learners):
        low, high = total * learner // num_learners, total * (learner + 1) // num_learners
        low, high = (low, high) if total >= num_learners else (0, total)
        spans = (
            (index, max(low - starts[index], 0), min(high - starts[index], width))
            for index, width in enumerate(widths)
        )
        result.append([(index, start, stop) for index, start, stop in spans if start < stop])
    return result
