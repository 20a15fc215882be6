"""Observations on which to compare a graph with its policy."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast.policy.onnx.graphs import PolicyGraph
from rollcast.policy.policy import Policy
from rollcast.preprocessing import spaces
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.observations import Place
from rollcast.preprocessing.spaces import Array, Space


class Probes:
    """Half lie where training's did. Far from there, a saturated network would hide a fault."""

    def __init__(self, policy: Policy, graph: PolicyGraph) -> None:
        self._space, self._rng = copy.deepcopy(policy.observation_space), np.random.default_rng(0)
        self._actions, self._graph = policy.action_space, graph
        self._space.seed(0)

    def draw(self) -> Any:
        mean, deviation = self._graph.statistics
        typical = iter(self._rng.normal(mean, 2 * deviation))
        return self._part(self._space, (), typical, is_typical=self._rng.random() < 0.5)

    def masks(self) -> list[Array]:
        """One for each part of the action."""
        actions: Any = self._actions
        sizes = np.ravel(actions.n if isinstance(actions, gym_spaces.Discrete) else actions.nvec)
        return [self._rng.permutation(size) <= self._rng.integers(size) for size in sizes]

    def _part(self, space: Space, place: Place, features: Iterator[float], is_typical: bool) -> Any:
        if place == (MASK_KEY,) and any(p[:1] == place for p in self._graph.unflattened if p):
            if isinstance(space, gym_spaces.Tuple):
                return tuple(self.masks())
            return np.concatenate(self.masks()).reshape(space.shape or ())
        if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
            is_dict = isinstance(space, gym_spaces.Dict)
            keys: Any = space.spaces if is_dict else range(len(space))
            parts = {k: self._part(space[k], (*place, k), features, is_typical) for k in keys}
            return parts if is_dict else tuple(parts.values())
        if place in self._graph.unflattened:
            return space.sample()
        typical = np.fromiter(features, float, gym_spaces.flatdim(space))
        if not (isinstance(space, gym_spaces.Box) and np.issubdtype(space.dtype, np.floating)):
            return space.sample()
        bounded = spaces.is_real_bound(space.low) & spaces.is_real_bound(space.high)
        anywhere = self._rng.uniform(*np.where(bounded, [space.low, space.high], 0))
        chosen = np.where(bounded & (not is_typical), anywhere, typical.reshape(space.shape))
        return chosen.astype(np.float32)
