"""Trains `FeatureObjective` on the off-policy loop, and reads features and support from it."""

import dataclasses

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rollcast import seeding
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.algorithms.off_policy.evaluation.objective import (
    ACTION,
    FITS,
    HAS_OUTCOME,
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

_BATCH, _EPOCHS, _MOST_UPDATES, _LEAST_UPDATES = 256, 40, 1500, 50
_BINS = 10  # over the range that the logs give a real entry of the action
_LEAST_RANGE = 0.1  # as a share of the range between its bounds, or else of its size
_RARE = 0.02  # a bin's probability, as a share of what it has under random actions
_CENTERS, _NEIGHBOURS = 128, 8
_CHUNK_ROWS = 2048


class LearnedFeatures:
    """For each fit, a network's last hidden layer, and radial basis functions on its first.

    Those have logged steps as their centres, so they are finest where the logs are densest.
    """

    def __init__(self, logs: Logs, seed: int) -> None:
        self._logs, coding = logs, logs.coding
        observations = logs.observations
        is_binary = ((observations == 0) | (observations == 1)).all(0)
        mean, deviation = observations.mean(0, float), observations.std(0, float)
        standardized = (observations - mean) / np.where(deviation > 0, deviation, 1)
        self._states = np.where(is_binary, observations, standardized).astype(np.float32)
        low, high, allowed = logs.actions.min(0), logs.actions.max(0), coding.high - coding.low
        least = _LEAST_RANGE * np.where(np.isfinite(allowed), allowed, np.abs(high)) + 1e-6
        self._middle = np.where(coding.is_real, (low + high) / 2, coding.low)
        self._radius = np.where(coding.is_real, np.maximum(high - low, least) / 2, 1)
        self._sizes = np.where(coding.is_real, _BINS, allowed + 1).astype(int)

        logged = self.pairs(logs.actions)
        objective = self._train(logged.numpy(), seed)
        self._layers = objective.networks.requires_grad_(False).layers
        with torch.no_grad():
            logits = objective.network.distribution(logged).inputs().split(self._sizes.tolist(), 1)
        self._bin_probabilities = [own.softmax(1).numpy() for own in logits]
        rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, 1)
        count = min(_CENTERS, len(logs) // _NEIGHBOURS)
        self._centers, self._widths, self._scales = [], [], []
        for fit in range(FITS):
            sample = logged[rng.permutation(len(logs))[:_CHUNK_ROWS]]
            embedded, hidden = self._forward(fit, sample)
            centers = embedded[:count]
            distances = torch.cdist(
                centers, embedded[:count], compute_mode="donot_use_mm_for_euclid_dist"
            )
            # Where steps repeat, the nearest centres are the same step.
            apart = distances.where(distances > 0, distances.amax(1, keepdim=True).clamp(min=1))
            self._centers.append(centers)
            self._widths.append(apart.kthvalue(min(_NEIGHBOURS - 1, count), 1).values)
            self._scales.append(hidden.var(0).mean().sqrt().clamp(min=1e-3))

    def pairs(self, actions: Array) -> Tensor:
        """Return the networks' inputs for the logged observations with these actions."""
        parts = [self._states, self._one_hot(actions)]
        return torch.from_numpy(np.concatenate(parts, 1, dtype=np.float32))

    def of(self, fit: int, pairs: Tensor) -> Tensor:
        parts = []
        for own in pairs.split(_CHUNK_ROWS):
            embedded, hidden = self._forward(fit, own)
            distances = torch.cdist(embedded, self._centers[fit]).div_(self._widths[fit])
            bumps = distances.square_().clamp_(max=30).neg_().exp_()  # no subnormal numbers
            constant = torch.full((len(own), 1), 10.0)  # so large that the ridge spares it
            parts.append(torch.cat([hidden / self._scales[fit], 3 * bumps, constant], 1))
        return torch.cat(parts)

    def likeness(self, actions: Array) -> Array:
        """Return how like the logged action each of these is, where the most alike has 1."""
        own, logged = (self._one_hot(each) for each in (actions, self._logs.actions))
        distances = np.square(own - logged).sum(1)
        return np.asarray(np.exp(-8 * (distances - distances.min())))

    def unseen_share(self, actions: Array) -> float:
        """Return the share of logged observations in which the logs all but never act like this."""
        rare = np.zeros(len(actions), bool)
        nearest = [self._bins(actions, shift) for shift in (-0.5, 0.5)]
        for column, probabilities in enumerate(self._bin_probabilities):
            size, padded = self._sizes[column], np.pad(probabilities, ((0, 0), (1, 1)))
            found = (
                np.take_along_axis(padded, own[:, [column]].clip(-1, size) + 1, 1)
                for own in nearest
            )
            rare |= np.maximum(*found)[:, 0] * size < _RARE
        return float(rare.mean())

    def _one_hot(self, actions: Array) -> Array:
        return self._logs.coding.one_hot(self._scaled(actions))

    def _scaled(self, actions: Array) -> Array:
        return np.asarray((actions - self._middle) / self._radius)

    def _bins(self, actions: Array, shift: float = 0) -> Array:
        scaled = self._scaled(actions)
        of_real = np.floor((scaled + 1) / 2 * _BINS + shift)
        return np.where(self._logs.coding.is_real, of_real, scaled).astype(np.int64)

    def _forward(self, fit: int, pairs: Tensor) -> tuple[Tensor, Tensor]:
        def layer(own, x):
            x = torch.addmm(own.bias[fit], x, own.weight[fit])
            if own.scale is not None:
                return torch.addcmul(
                    own.shift[fit], functional.layer_norm(x, x.shape[-1:]), own.scale[fit]
                )
            return x

        first, second = self._layers
        embedded = layer(first, pairs)
        return pairs @ first.weight[fit], functional.silu(layer(second, functional.silu(embedded)))

    def _train(self, pairs: Array, seed: int) -> FeatureObjective:
        logs, size = self._logs, self._states.shape[1]
        updates = min(max(_EPOCHS * len(logs) // _BATCH, _LEAST_UPDATES), _MOST_UPDATES)
        drawn = updates * _BATCH
        settings = FeatureSettings.parse(
            {
                "input_config": {"paths": ["logs"]},
                "seed": seed,
                "gamma": 1,
                "compile": False,
                "model": {"fcnet_hiddens": [64, 64]},
                "lr": [[0, 5e-3], [drawn // 2, 5e-3], [drawn, 0]],
                "train_batch_size_per_learner": _BATCH,
                "min_train_timesteps_per_iteration": drawn,
                "held_out_fraction": 0,
            }
        )
        widths = {STATE: size, ACTION: pairs.shape[1] - size}
        space = spaces.Dict([(k, spaces.Box(-np.inf, np.inf, (n,))) for k, n in widths.items()])
        spec = dataclasses.replace(
            PolicySpec.of(settings, space, spaces.MultiDiscrete(self._sizes)),
            observation_groups={"actor": [STATE], "critic": [STATE, ACTION]},
        )
        spec = network_spec(spec, settings, FeatureObjective)
        context = TrainerContext(DEFAULT_POLICY, settings, Collectives())
        trainer = OffPolicyTrainer(FeatureObjective, None, ActorCritic(spec, seed), context)
        objective = trainer.objective
        assert isinstance(objective, FeatureObjective)

        # Without terminations, a constant part of the rewards would only blur the values.
        rewards = logs.rewards - (0 if logs.terminates.any() else logs.rewards.mean())
        rewards = rewards / (np.sqrt(np.square(rewards).mean()) or 1)
        changes = np.diff(self._states, axis=0)[logs.goes_on[:-1]]
        statistics = {
            "change_scale": _inverse(changes.std(0)) if len(changes) else np.zeros(size),
            "ending_scale": _inverse(logs.terminates.std()),
            "reward_mean": rewards.mean(),
            "reward_scale": _inverse(rewards.std()),
        }
        for name, value in statistics.items():
            objective.state[name].copy_(torch.as_tensor(value))

        def after_first_rows(values: Array) -> Array:
            return np.insert(values, logs.starts, 0, axis=0)

        stops, is_step = logs.starts + logs.lengths, after_first_rows(np.ones(len(logs), bool))
        buffer = ReplayBuffer(Layout.of(spec, None, [HAS_OUTCOME]), len(is_step))
        buffer.append(
            {
                VECTOR: np.insert(pairs, stops, pairs[stops - 1], axis=0),
                "action": after_first_rows(self._bins(logs.actions).clip(0, self._sizes - 1)),
                "reward": after_first_rows(rewards),
                "terminated": after_first_rows(logs.terminates),
                INFO + HAS_OUTCOME: after_first_rows(logs.has_outcome),
                "is_step": is_step,
                "back": is_step,
            }
        )
        trainer.experience.from_data = buffer
        unscaled = {DEFAULT_POLICY: Normalizers(RunningMeanStd.empty(), None)}
        request = UpdateRequest(seed, 0, 0, 0, {}, new_env_steps=drawn, normalizers=unscaled)
        trainer.update(None, request, seeding.generator(seed, seeding.Stream.LEARNER))
        return objective


def _inverse(deviation: Array) -> Array:
    return np.where(deviation > 1e-4, 1 / np.maximum(deviation, 1e-4), 0)
