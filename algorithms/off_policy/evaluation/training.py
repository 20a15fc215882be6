"""Trains `FeatureObjective` on the off-policy loop, from logs that are already in memory."""

import dataclasses

import numpy as np
import torch
from gymnasium import spaces

from rollcast import seeding
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.algorithms.off_policy.evaluation.objective import (
    ACTION,
    HAS_OUTCOME,
    IS_HELD_OUT,
    STATE,
    FeatureObjective,
    FeatureSettings,
)
from rollcast.algorithms.off_policy.networks import network_spec
from rollcast.algorithms.off_policy.trainer import OffPolicyTrainer
from rollcast.collect.sampling import Normalizers
from rollcast.engine.trainer import TrainerContext, UpdateRequest
from rollcast.nn.actor_critic import ActorCritic
from rollcast.optim.collectives import Collectives
from rollcast.preprocessing.features import VECTOR
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec
from rollcast.replay.buffer import ReplayBuffer
from rollcast.replay.layout import INFO, Layout

_BATCH, _EPOCHS, _LEARNING_RATE = 256, 40, 5e-3
_LEAST_UPDATES, _MOST_UPDATES = 100, 1500


def train(logs: Logs, pairs: Array, bins: Array, sizes: Array, seed: int) -> FeatureObjective:
    """`pairs` are the scaled observations and actions, and `bins` the actions among `sizes`."""
    drawn = _BATCH * min(max(_EPOCHS * len(logs) // _BATCH, _LEAST_UPDATES), _MOST_UPDATES)
    settings = FeatureSettings.parse(
        {
            "seed": seed,
            "gamma": 1,
            "compile": False,
            "model": {"fcnet_hiddens": [64, 64]},
            "lr": [[0, _LEARNING_RATE], [drawn // 2, _LEARNING_RATE], [drawn, 0]],
            "train_batch_size_per_learner": _BATCH,
            "min_train_timesteps_per_iteration": drawn,
        }
    )
    size = pairs.shape[1] - logs.coding.size
    widths = {STATE: size, ACTION: pairs.shape[1] - size}
    space = spaces.Dict([(key, spaces.Box(-np.inf, np.inf, (n,))) for key, n in widths.items()])
    spec = dataclasses.replace(
        PolicySpec.of(settings, space, spaces.MultiDiscrete(sizes)),
        observation_groups={"actor": [STATE], "critic": [STATE, ACTION]},
    )
    network = ActorCritic(network_spec(spec, settings, FeatureObjective), seed)
    context = TrainerContext(DEFAULT_POLICY, settings, Collectives())
    trainer = OffPolicyTrainer(FeatureObjective, None, network, context)
    assert isinstance(trainer.objective, FeatureObjective)

    # Without terminations, a constant part of the rewards would only blur the values.
    rewards = logs.rewards - (0 if logs.terminates.any() else logs.rewards.mean())
    rewards = rewards / (np.sqrt(np.square(rewards).mean()) or 1)
    changes = np.diff(pairs[:, :size], axis=0)[logs.goes_on[:-1]]
    statistics = {
        "change_scale": _inverse(changes.std(0)) if len(changes) else 0,
        "ending_scale": _inverse(logs.terminates.std()),
        "reward_mean": rewards.mean(),
        "reward_scale": _inverse(rewards.std()),
    }
    for name, value in statistics.items():
        trainer.objective.state[name].copy_(torch.as_tensor(value))
    trainer.experience.from_data = _buffer(network.spec, logs, pairs, bins, rewards)
    unscaled = {DEFAULT_POLICY: Normalizers(RunningMeanStd.empty(), None)}
    request = UpdateRequest(seed, 0, 0, 0, {}, new_env_steps=drawn, normalizers=unscaled)
    trainer.update(None, request, seeding.generator(seed, seeding.Stream.LEARNER))
    return trainer.objective


def held_out_rows(logs: Logs) -> Array:
    """Every fifth episode shows how far the model of the logs' policy can be trusted."""
    return np.asarray(logs.episode % 5 == 0)


def _buffer(
    spec: PolicySpec, logs: Logs, pairs: Array, bins: Array, rewards: Array
) -> ReplayBuffer:
    """A buffer's row holds the step that led to it, so each episode gets one more row. That repeats
    its last observation, which `HAS_OUTCOME` or a termination keeps out of the loss."""
    steps = {
        "action": bins,
        "reward": rewards,
        "terminated": logs.terminates,
        INFO + HAS_OUTCOME: logs.has_outcome,
        INFO + IS_HELD_OUT: held_out_rows(logs),
        **dict.fromkeys(("is_step", "back"), np.ones(len(logs), bool)),
    }
    columns = {name: np.insert(values, logs.starts, 0, axis=0) for name, values in steps.items()}
    stops = logs.starts + logs.lengths
    buffer = ReplayBuffer(
        Layout.of(spec, None, FeatureObjective.info_columns), len(logs) + len(stops)
    )
    buffer.append(columns | {VECTOR: np.insert(pairs, stops, pairs[stops - 1], axis=0)})
    return buffer


def _inverse(deviation: Array) -> Array:
    return np.where(deviation > 1e-4, 1 / np.maximum(deviation, 1e-4), 0)
