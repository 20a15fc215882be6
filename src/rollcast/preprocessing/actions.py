"""Converts between an env's actions and a network's: an index from 0, or numbers in [-1, 1]."""

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array, Space, is_real_bound


def center_and_radius(low: Array, high: Array) -> tuple[Array, Array]:
    """Return what scales [-1, 1] to these bounds. An entry that lacks one is not scaled."""
    low, high = (bound.ravel().astype(np.float64) for bound in (low, high))
    is_scaled = _is_scaled(low, high)
    low, high = np.where(is_scaled, low, -1), np.where(is_scaled, high, 1)
    return (high + low) / 2, (high - low) / 2


def _is_scaled(low: Array, high: Array) -> Array:
    return np.asarray(is_real_bound(low) & is_real_bound(high) & (low < high))


class ActionCoding:
    """Encodes and decodes actions. A Box action is flat, with any batch shape in front."""

    def __init__(self, space: Space, normalize: bool) -> None:
        self.space = space
        self.is_discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.size = int(space.n)
            self.low, self.high = np.array([space.start]), np.array([space.start]) + self.size - 1
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.size = int(np.prod(space.shape))
            self.low, self.high = space.low.ravel(), space.high.ravel()
        else:
            raise InputError(
                f"The action space {space} is unsupported. Actions can be Discrete or a Box of "
                "floats."
            )
        bounded = _is_scaled(self.low, self.high)
        self._center, self._radius = center_and_radius(self.low, self.high)
        low = self._center
        self._normalize = normalize
        self.scaling = (self._center, self._radius) if normalize else (low * 0, np.ones_like(low))
        """(offset, scale), where the env's Box action is offset + scale * the network's."""
        self.squashed = bounded & (normalize and not self.is_discrete)
        """Which of the network's outputs go through tanh."""

    def to_unit(self, actions: Array) -> Array:
        return np.asarray((actions - self._center) / self._radius)

    def from_unit(self, actions: Array) -> Array:
        return np.asarray(self._center + self._radius * actions)

    def encode(self, actions: Array) -> Array:
        if self.is_discrete:
            return np.asarray(actions.astype(np.int64) - self.low[0])
        clipped = np.minimum(np.maximum(actions, self.low), self.high)
        return (self.to_unit(clipped) if self._normalize else clipped).astype(np.float32)

    def decode(self, actions: Array) -> Array:
        if self.is_discrete:
            return np.asarray(actions + self.low[0])
        scaled = self.from_unit(actions) if self._normalize else actions
        return np.asarray(np.minimum(np.maximum(scaled, self.low), self.high), self.space.dtype)
