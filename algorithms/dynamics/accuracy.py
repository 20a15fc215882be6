"""Measures a dynamics model's errors on episodes, beside a baseline that predicts no change."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from rollcast.algorithms.dynamics import sources
from rollcast.algorithms.dynamics.buffer import Steps, has_successor
from rollcast.algorithms.dynamics.network import DynamicsNetwork, deviation_of
from rollcast.algorithms.dynamics.prediction import network_from
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.errors import InputError
from rollcast.preprocessing.features import joined
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings import overrides as overriding
from rollcast.settings.overrides import Overrides

NAMES = ("one_step_mse", "baseline_one_step_mse", "k_step_mse", "baseline_k_step_mse")
_ROWS_AT_ONCE = 16_384
_OVERRIDABLE = ("actions_in_input_normalized", "clip_actions", "prediction_steps")


def errors(network: DynamicsNetwork, episodes: Iterable[Steps], k: int) -> dict[str, float]:
    """Return the mean squared errors of predicting 1 and `k` steps ahead from every step.

    Each feature is scaled by its standard deviation in these episodes, so that models can be
    compared. An error is NaN if no episode is long enough.
    """
    obs_stats = RunningMeanStd.empty((network.features,))
    squares = collections.defaultdict[str, RunningMeanStd](RunningMeanStd.empty)
    for steps in _chunks(episodes):
        obs = steps["obs"]
        obs_stats += RunningMeanStd.of(obs[steps["observed"]])
        for ahead, (rows, predicted) in enumerate(_open_loop(network, steps, k), start=1):
            for name, distance in (("one_step_mse", 1), ("k_step_mse", k)):
                if ahead == distance:
                    actual = obs[rows + ahead]
                    squares[name] += RunningMeanStd.of((predicted - actual) ** 2)
                    squares[f"baseline_{name}"] += RunningMeanStd.of((obs[rows] - actual) ** 2)
    variance = deviation_of(obs_stats, network.embedding.continuous) ** 2
    return {
        name: float((squares[name].mean / variance).mean()) if squares[name].count else np.nan
        for name in NAMES
    }


@torch.no_grad()
def _open_loop(network: DynamicsNetwork, steps: Steps, k: int) -> Iterator[tuple[Array, Array]]:
    """For 1 to `k` steps ahead, yield the rows that have such a step, and its prediction."""
    obs, actions = network.tensor(steps["obs"]), network.tensor(steps["actions"])
    starts, continues = np.flatnonzero(steps["first"]), has_successor(steps)
    hidden, _ = network.hidden_states(obs, actions, starts, network.initial_hidden(len(starts)))
    rows = np.arange(len(obs))
    for ahead in range(k):
        kept = continues[rows + ahead]
        if not kept.any():
            return
        rows = rows[kept]
        prediction = network.step(obs[kept], actions[rows + ahead], hidden[kept])
        obs, hidden = prediction.observation.mean, prediction.hidden
        yield rows, obs.numpy()


def _chunks(episodes: Iterable[Steps]) -> Iterator[Steps]:
    block, rows = [], 0
    for episode in episodes:
        block.append(episode)
        if (rows := rows + len(episode["obs"])) >= _ROWS_AT_ONCE:
            yield joined(block)
            block, rows = [], 0
    if block:
        yield joined(block)


def errors_on_dataset(
    document: dict[str, Any], data: str, overrides: Overrides, policy_id: str | None
) -> dict[str, Any]:
    """Measure a saved model on a whole dataset, read like its training data unless overridden."""
    network, saved = network_from(document), document["trained_with"]["settings"]
    if ObservationReader(network.spec.reading).graphs:
        raise InputError("A dataset cannot hold the Graph observations of this model's env.")
    for keys in overrides:
        if keys[0] != "data" and keys not in [("config", name) for name in _OVERRIDABLE]:
            raise InputError(
                f"`{'.'.join(keys)}` does not change how a dataset is measured. Override `data.` "
                f"keys, or under `config.`: {', '.join(_OVERRIDABLE)}."
            )
    reading = {"data": saved["input_config"] | {"paths": [data], "format": None}}
    values = overriding.apply(reading | {"config": {k: saved[k] for k in _OVERRIDABLE}}, overrides)
    settings = ForwardDynamicsSettings.parse(
        values["config"] | {"input_config": values["data"], "policy_id": policy_id}
    )
    spaces = (network.spec.reading.observation_space, network.spec.action_space)
    dataset, _ = sources.open_data(settings, spaces)
    episodes = (sources.read_episode(dataset, e, network) for e in range(len(dataset.lengths)))
    measured = errors(network, episodes, settings.prediction_steps)
    return {
        "data": data,
        "episodes": len(dataset.lengths),
        "steps": int(dataset.lengths.sum()),
        "k": settings.prediction_steps,
        **{name: None if math.isnan(error) else error for name, error in measured.items()},
    }
