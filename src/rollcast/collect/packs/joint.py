"""Steps the classic-control envs of all a pack's members in one call, as each would step alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollcast.collect.collector import Collector, Steps
from rollcast.envs.batched.classic_control import InNumPy
from rollcast.envs.batched_vector import BatchedEnvs
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.spaces import Array

Choose = Callable[[Array, Array], Array]  # from observations and noise, each [member, env, ...]


def can_step_jointly(collectors: Sequence[Collector]) -> bool:
    """MuJoCo's steps are no faster together. A policy's state would need each member's Python."""
    kinds = set()
    for collector in collectors:
        envs, actor = collector.envs, collector.actor
        if not (isinstance(envs, BatchedEnvs) and isinstance(envs.simulations, InNumPy)):
            return False
        if actor.memory.layout:
            return False
        spec = actor.spec
        kinds.add((envs.simulations.name, spec.normalize_actions, spec.model.squash_actions))
    return len(kinds) == 1


def step_jointly(collectors: Sequence[Collector], noise: Array, choose: Choose) -> Iterator[Steps]:
    """Take a step for each row of `noise`, [time, member, env, ...], and yield each member's."""
    parts = [each.envs for each in collectors if isinstance(each.envs, BatchedEnvs)]
    to_env, (steps, *grid) = collectors[0].actor.head.to_env, noise.shape[:3]
    with BatchedEnvs.side_by_side(parts) as envs, np.errstate(all="ignore"):
        seen, taken, chosen = [envs.observations], [], []
        for row in noise:
            actions = choose(seen[-1].reshape(*grid, -1), row)
            taken.append(envs.step(to_env(actions.reshape(-1, *actions.shape[2:]))))
            seen.append(envs.observations)
            chosen.append(actions)
    _, *columns, endings, _ = zip(*taken, strict=True)
    rewards, terminated, truncated, valid = (np.reshape(each, (steps, *grid)) for each in columns)
    observations, actions = np.reshape(seen, (steps + 1, *grid, -1)), np.array(chosen)
    ended, finals = terminated | truncated, np.empty_like(observations[1:])
    if ended.any():
        finals[ended] = np.concatenate([each.observations[VECTOR] for each in endings if each])
    for own in (np.s_[:, index] for index in range(len(parts))):
        tails = [finals[own][ended[own]], observations[own][-1][~ended[own][-1]]]
        rest: list[Any] = [a[own].copy() for a in (actions, rewards, terminated, truncated, valid)]
        yield Steps({VECTOR: observations[own][:-1].copy()}, {VECTOR: np.concatenate(tails)}, *rest)
