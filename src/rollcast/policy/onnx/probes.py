"""Observations on which to compare a graph with its policy."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast.policy import spaces
from rollcast.policy.spaces import Array, Space


class Probes:
    """Half lie where training's did. Far from there, a saturated network would hide a fault."""

    def __init__(self, space: Space, mean: Array, deviation: Array) -> None:
        """The statistics are those of the flat features."""
        self._space, self._rng = copy.deepcopy(space), np.random.default_rng(0)
        self._mean, self._deviation = mean, deviation
        self._space.seed(0)

    def draw(self) -> Any:
        typical = self._rng.normal(self._mean, 2 * self._deviation)
        return self._part(self._space, iter(typical), is_typical=self._rng.random() < 0.5)

    def _part(self, space: Space, features: Iterator[float], is_typical: bool) -> Any:
        if isinstance(space, gym_spaces.Dict):
            return {key: self._part(part, features, is_typical) for key, part in space.items()}
        if isinstance(space, gym_spaces.Tuple):
            return tuple(self._part(part, features, is_typical) for part in space.spaces)
        typical = np.fromiter(features, float, gym_spaces.flatdim(space))
        if not (isinstance(space, gym_spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            return space.sample()
        bounded = spaces.is_real_bound(space.low) & spaces.is_real_bound(space.high)
        anywhere = self._rng.uniform(*np.where(bounded, [space.low, space.high], 0))
        chosen = np.where(bounded & (not is_typical), anywhere, typical.reshape(space.shape))
        return chosen.astype(np.float32)
