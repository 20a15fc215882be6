"""Features of an observation and an action, learned from logs, and which actions the logs show."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollcast import seeding
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.algorithms.off_policy.evaluation.objective import FITS
from rollcast.algorithms.off_policy.evaluation.training import held_out_rows, train
from rollcast.preprocessing.spaces import Array

_BINS = 10  # over the range that the logs give a real entry of the action
_LEAST_RANGE = 0.1  # as a share of the range between its bounds, or else of its size
_RARE = 0.02  # a bin's probability, as a share of what it has under random actions
_CENTERS, _NEIGHBOURS = 127, 7  # 256 features in all, which is fastest
_WIDEST, _COMPONENTS = 512, 64  # a wider observation is reduced to its principal components
_TEMPERATURES = np.geomspace(1, 100, 21)
_CHUNK_ROWS = 2048


class LearnedFeatures:
    """For each fit, a network's last hidden layer, and radial basis functions on its first.

    Those have logged steps as their centres, so they are finest where the logs are densest.
    """

    def __init__(self, logs: Logs, seed: int) -> None:
        self._logs, coding, self._states = logs, logs.coding, _standardized(logs.observations)
        low, high, allowed = logs.actions.min(0), logs.actions.max(0), coding.high - coding.low
        least = _LEAST_RANGE * np.where(np.isfinite(allowed), allowed, np.abs(high)) + 1e-6
        self._middle = np.where(coding.is_real, (low + high) / 2, coding.low)
        self._radius = np.where(coding.is_real, np.maximum(high - low, least) / 2, 1)
        self._sizes = np.where(coding.is_real, _BINS, allowed + 1).astype(int)

        logged, bins = self.pairs(logs.actions), self._bins(logs.actions).clip(0, self._sizes - 1)
        objective = train(logs, logged.numpy(), bins, self._sizes, seed)
        self._networks = objective.networks.requires_grad_(False)
        with torch.no_grad():
            logits = objective.network.distribution(logged).inputs().split(self._sizes.tolist(), 1)
        # A bin to either side holds what is outside the logs' range.
        self._likely = [
            np.pad(_calibrated(own, taken, held_out_rows(logs)), ((0, 0), (1, 1)))
            for own, taken in zip(logits, bins.T, strict=True)
        ]
        rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, 1)
        samples = (logged[rng.permutation(len(logs))[:_CHUNK_ROWS]] for _ in range(FITS))
        self._bases = [self._basis(fit, sample) for fit, sample in enumerate(samples)]
        # Even under a fixed rule, about half of the actions also fit another step, by chance.
        self.rigidity = min(2 * self.unseen_share(rng.permutation(logs.actions)), 1.0)
        """From 0 if the logs show each of their actions everywhere, to 1 for a fixed rule."""

    def pairs(self, actions: Array) -> Tensor:
        """Return the networks' inputs for the logged observations with these actions."""
        parts = [self._states, self._one_hot(actions)]
        return torch.from_numpy(np.concatenate(parts, 1, dtype=np.float32))

    def of(self, fit: int, pairs: Tensor) -> Tensor:
        centers, widths, scale = self._bases[fit]
        # The last column is a constant, which is so large that the ridge spares it.
        features = torch.full((len(pairs), centers.shape[1] + len(centers) + 1), 10.0)
        for own, rows in zip(pairs.split(_CHUNK_ROWS), features.split(_CHUNK_ROWS), strict=True):
            embedded, hidden = self._networks.layers_of(fit, own)
            squares = torch.addmm(centers.square().sum(1), embedded, centers.T, alpha=-2)
            squares += embedded.square().sum(1, keepdim=True)
            bumps = squares.div_(-widths.square()).clamp_(-20, 0).exp_()  # none is subnormal
            torch.div(hidden, scale, out=rows[:, : hidden.shape[1]])
            torch.mul(bumps, 3, out=rows[:, hidden.shape[1] : -1])
        return features

    def distances(self, actions: Array) -> Array:
        """Return how far each action is from the logged one, where the logs span -1 to 1."""
        differences = self._one_hot(actions) - self._one_hot(self._logs.actions)
        return np.asarray(np.linalg.norm(differences, axis=1))

    def unseen_share(self, actions: Array) -> float:
        """Return the share of logged observations in which the logs all but never act like this.

        A real entry counts as shown if either of the two nearest bins is.
        """
        rows, is_unseen = np.arange(len(actions)), np.zeros(len(actions), bool)
        nearest = np.stack([self._bins(actions, shift) for shift in (-0.5, 0.5)])
        for column, (likely, size) in enumerate(zip(self._likely, self._sizes, strict=True)):
            is_unseen |= likely[rows, nearest[..., column].clip(-1, size) + 1].max(0) < _RARE / size
        return float(is_unseen.mean())

    def _basis(self, fit: int, sample: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centres, their widths, and the size of the hidden layer's values."""
        embedded, hidden = self._networks.layers_of(fit, sample)
        centers = embedded[: min(_CENTERS, len(self._logs) // _NEIGHBOURS)]
        distances = torch.linalg.vector_norm(centers[:, None] - centers, dim=-1)
        # Where steps repeat, several centres are the same, and do not count as neighbours.
        apart = distances.where(distances > 1e-4, distances.amax().clamp(min=1))
        widths = apart.kthvalue(min(_NEIGHBOURS, len(centers)), 1).values
        return centers, widths, hidden.var(0).mean().sqrt().clamp(min=1e-3)

    def _scaled(self, actions: Array) -> Array:
        return np.asarray((actions - self._middle) / self._radius)

    def _one_hot(self, actions: Array) -> Array:
        return self._logs.coding.one_hot(self._scaled(actions))

    def _bins(self, actions: Array, shift: float = 0) -> Array:
        scaled = self._scaled(actions)
        of_real = np.floor((scaled + 1) / 2 * _BINS + shift).clip(-1, _BINS)
        return np.where(self._logs.coding.is_real, of_real, scaled).astype(np.int64)


def _standardized(observations: Array) -> Array:
    if observations.shape[1] > _WIDEST:
        count = min(_COMPONENTS, len(observations))
        left, singular, _ = torch.pca_lowrank(torch.from_numpy(observations), count)
        components = (left * singular).numpy()
        return np.asarray(components / (components.std() or 1))
    is_binary = ((observations == 0) | (observations == 1)).all(0)
    mean, deviation = observations.mean(0, float), observations.std(0, float)
    standardized = (observations - mean) / np.where(deviation > 0, deviation, 1)
    return np.where(is_binary, observations, standardized).astype(np.float32)


def _calibrated(logits: Tensor, taken: Array, is_held_out: Array) -> Array:
    """Return probabilities at the temperature that fits the held-out rows best.

    A model that has learned few rows by heart would otherwise take random logs for a fixed rule.
    """
    own, choices = logits[is_held_out], torch.from_numpy(taken[is_held_out])
    best = min(_TEMPERATURES, key=lambda heat: float(functional.cross_entropy(own / heat, choices)))
    return (logits / float(best)).softmax(1).numpy()
