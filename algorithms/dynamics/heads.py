"""How a dynamics model takes actions, and the distributions that its outputs stand for."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rollcast.nn.distributions import Bernoulli, Distribution, Gaussian, MultiCategorical
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array, Space

# Without a least scale, whatever never varies would have a likelihood without bound.
LEAST_LOG_SCALE = -3.0


def bounded(log_scale: Tensor, least: float = LEAST_LOG_SCALE) -> Tensor:
    return least + functional.softplus(log_scale - least)


class Scale(nn.Module):
    """The mean and deviation of a quantity. Categories, and what never varies, keep their size."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, continuous: Array) -> None:
        super().__init__()
        self._continuous = continuous
        self.register_buffer("mean", torch.zeros(len(continuous)))
        self.register_buffer("deviation", torch.ones(len(continuous)))

    def follow(self, moments: RunningMeanStd) -> None:
        self.mean.copy_(torch.from_numpy(np.where(self._continuous, moments.mean, 0)))
        self.deviation.copy_(torch.from_numpy(deviation_of(moments, self._continuous)))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.deviation

    def gaussian(self, outputs: Tensor) -> Gaussian:
        """From a standardised mean and log-scale, in the quantity's own units."""
        mean, log_scale = outputs.chunk(2, -1)
        return Gaussian(
            self.mean + self.deviation * mean, self.deviation.log() + bounded(log_scale)
        )


def deviation_of(moments: RunningMeanStd, continuous: Array) -> Array:
    spread = np.sqrt(moments.variance)
    return np.where(continuous & (spread > 1e-6 * np.abs(moments.mean) + 1e-12), spread, 1)


class ActionKind(nn.Module):
    """The model's actions are rows of floats: a Box's values, bits, or the indices of choices."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._is_box, self._start = isinstance(space, spaces.Box), getattr(space, "start", 0)
        self._sizes: list[int] = []
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self._sizes = np.ravel(sizes).tolist()
        self.columns = math.prod(space.shape or ())
        self.inputs = sum(self._sizes) or self.columns
        self.outputs = self.inputs * (1 + self._is_box)
        self.scale = Scale(np.full(self.columns, self._is_box))

    def coded(self, env_actions: Array) -> Array:
        return np.asarray(env_actions - self._start, np.float32).reshape(-1, self.columns)

    def forward(self, actions: Tensor) -> Tensor:
        if not self._sizes:
            return self.scale.forward(actions)
        choices = zip(actions.long().unbind(-1), self._sizes, strict=True)
        return torch.cat([functional.one_hot(*choice) for choice in choices], -1).float()

    def distribution(self, outputs: Tensor) -> Distribution:
        if self._sizes:
            return MultiCategorical(outputs, self._sizes)
        return self.scale.gaussian(outputs) if self._is_box else Bernoulli(outputs)

    def target(self, actions: Tensor) -> Tensor:
        """As `distribution` takes them."""
        return actions.long() if self._sizes else actions


class GaussianMixture:
    """Of one number in each row: p(x) = Σ softmax(logits)ₖ N(x; meanₖ, scaleₖ²)."""

    def __init__(self, logits: Tensor, means: Tensor, log_scales: Tensor) -> None:
        self._log_weights, self._means = logits.log_softmax(-1), means
        self._components = Gaussian(means.unsqueeze(-1), log_scales.unsqueeze(-1))

    def log_prob(self, values: Tensor) -> Tensor:
        return (self._log_weights + self._components.log_prob(values[:, None, None])).logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        return (self._log_weights.exp() * self._means).sum(-1)
