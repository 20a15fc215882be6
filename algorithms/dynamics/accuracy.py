"""A dynamics model's error on whole episodes, beside that of assuming that nothing changes."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from rollcast.algorithms.dynamics.heads import deviation_of
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.steps import Steps, has_successor
from rollcast.preprocessing.features import joined
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array

NAMES = ("one_step_mse", "baseline_one_step_mse", "k_step_mse", "baseline_k_step_mse")
_ROWS_AT_ONCE = 16_384


def errors(network: DynamicsNetwork, episodes: Iterable[Steps], k: int) -> dict[str, float]:
    """Mean squared errors, 1 and `k` steps on from every step. NaN if no episode is that long.

    Each feature counts in units of its deviation in these episodes, so models can be compared.
    """
    moments = RunningMeanStd.empty((network.features,))
    squares = collections.defaultdict[str, RunningMeanStd](RunningMeanStd.empty)
    for steps in _blocks(episodes):
        obs = steps["obs"]
        moments += RunningMeanStd.of(obs[steps["observed"]])
        for ahead, (rows, predicted) in enumerate(_open_loop(network, steps, k), start=1):
            for name in ["one_step_mse"] * (ahead == 1) + ["k_step_mse"] * (ahead == k):
                squares[name] += RunningMeanStd.of((predicted - obs[rows + ahead]) ** 2)
                squares[f"baseline_{name}"] += RunningMeanStd.of(
                    (obs[rows] - obs[rows + ahead]) ** 2
                )
    variance = deviation_of(moments, network.embedding.continuous) ** 2
    return {
        name: float((squares[name].mean / variance).mean()) if squares[name].count else np.nan
        for name in NAMES
    }


@torch.no_grad()
def _open_loop(network: DynamicsNetwork, steps: Steps, k: int) -> Iterator[tuple[Array, Array]]:
    """For each distance up to `k`: the rows from which it can be checked, and the predictions."""
    obs, actions = network.tensor(steps["obs"]), network.tensor(steps["actions"])
    starts, goes_on = np.flatnonzero(steps["first"]), has_successor(steps)
    hidden, _ = network.hidden_states(obs, actions, starts, network.blank(len(starts)))
    rows = np.arange(len(obs))
    for ahead in range(k):
        kept = goes_on[rows + ahead]
        if not kept.any():
            return
        rows = rows[kept]
        prediction = network.step(obs[kept], actions[rows + ahead], hidden[kept])
        obs, hidden = prediction.observation.mean, prediction.hidden
        yield rows, obs.numpy()


def _blocks(episodes: Iterable[Steps]) -> Iterator[Steps]:
    block, rows = [], 0
    for episode in episodes:
        block.append(episode)
        if (rows := rows + len(episode["obs"])) >= _ROWS_AT_ONCE:
            yield joined(block)
            block, rows = [], 0
    if block:
        yield joined(block)
