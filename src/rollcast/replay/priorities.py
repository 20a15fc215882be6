"""A sum tree, from which prioritised replay draws (Schaul et al. 2016, arXiv:1511.05952)."""

import math
from typing import Any

from rollcast.replay.backend import HOST, Backend

_CHILDREN = 32  # a wide tree has few levels, each of which costs several calls


class SumTree:
    """Each sum is recomputed from its children, so the leaves alone decide every draw."""

    def __init__(self, size: int, backend: Backend = HOST) -> None:
        self._backend = backend
        self._levels: list[Any] = []  # the leaves first, each level as [parent, child]
        while not self._levels or size > 1:
            size = math.ceil(size / _CHILDREN)
            level = backend.column(size * _CHILDREN, "float64")
            if not self._levels:
                self.leaves = level
            self._levels.append(level[: size * _CHILDREN].reshape(size, _CHILDREN))
        self.height = len(self._levels)

    def clear(self) -> None:
        for level in self._levels:
            level[:] = 0

    def set(self, *changes: tuple[Any, Any, Any]) -> None:
        """Each change is the leaves' indices, which of them to set, and their values."""
        backend = self._backend
        for indices, where, values in changes:
            backend.scatter(indices, where, (self.leaves, values))
        levels = zip(self._levels, self._levels[1:], strict=False)
        if backend.device:  # summing all is cheaper there than finding those that have changed
            for below, above in levels:
                above.reshape(-1)[: len(below)] = below.sum(1)
            return
        parents = backend.xp.concatenate([indices[where] for indices, where, _ in changes])
        for below, above in levels:
            parents = backend.xp.unique(parents // _CHILDREN)
            above.reshape(-1)[parents] = below[parents].sum(1)

    def draw(self, shares: Any) -> Any:
        """Turn `height` uniform numbers, on the last axis, into a leaf drawn by its value."""
        nodes = self._backend.zeros(shares.shape[:-1], "int64")
        for depth, level in enumerate(self._levels[::-1]):
            sums = self._running_sums(level[nodes])
            nodes = nodes * _CHILDREN + (sums < shares[..., depth, None] * sums[..., -1:]).sum(-1)
        return nodes

    def _running_sums(self, children: Any) -> Any:
        if not self._backend.device:
            return children.cumsum(-1)
        # torch does not promise a deterministic `cumsum` of floats on a GPU.
        order = self._backend.arange(_CHILDREN)
        return (children[..., None, :] * (order <= order[:, None])).sum(-1)
