"""Converts between an env's actions and a network's: an index from 0, or numbers in [-1, 1]."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from gymnasium import spaces

from rollcast.arrays import namespace_of
from rollcast.preprocessing.action_spaces import ActionPart, action_parts, is_nested
from rollcast.preprocessing.spaces import Array, Space, is_real_bound

_ArrayT = TypeVar("_ArrayT")  # an array or a tensor


def center_and_radius(low: Array, high: Array) -> tuple[Array, Array]:
    """Return what scales [-1, 1] to these bounds. An entry that lacks one is not scaled."""
    low, high = (bound.ravel().astype(np.float64) for bound in (low, high))
    is_scaled = _is_scaled(low, high)
    low, high = np.where(is_scaled, low, -1), np.where(is_scaled, high, 1)
    return (high + low) / 2, (high - low) / 2


def _is_scaled(low: Array, high: Array) -> Array:
    return np.asarray(is_real_bound(low) & is_real_bound(high) & (low < high))


class ActionCoding:
    """Encodes and decodes actions, which are flat, with any batch shape in front.

    A Discrete action is one index with no axis of its own. A network has `size` inputs or outputs
    for an action: one for each choice of a categorical entry, and one for each other entry.
    """

    def __init__(self, space: Space, normalize: bool) -> None:
        self.space, self.parts = space, action_parts(space)
        self.is_discrete = isinstance(space, spaces.Discrete)
        widths = [part.width for part in self.parts]
        self.shape = (sum(widths),) if is_nested(space) else space.shape or ()
        self.dtype = np.float64 if is_nested(space) else space.dtype
        """The shape and the type of an env's action, which is flat for a Dict or Tuple."""
        self.is_real = np.repeat([part.is_continuous for part in self.parts], widths)
        self.is_continuous = bool(self.is_real.all())
        self.low, self.high = np.concatenate([_bounds(part) for part in self.parts], 1, dtype=float)

        center, radius = center_and_radius(self.low, self.high)
        self._center = np.where(self.is_real, center, self.low)
        self._radius = np.where(self.is_real, radius, 1)
        self.scaling = (self._center, self._radius)
        """(offset, scale), where the env's action is offset + scale * the encoded one."""
        if not normalize:
            self.scaling = (np.where(self.is_real, 0, self.low), np.ones_like(radius))

        sizes = np.concatenate([part.sizes or [0] * part.width for part in self.parts])
        counts = np.maximum(sizes, 1)
        self.size = int(counts.sum())
        self.first_outputs = np.cumsum(counts) - counts
        self.choices = {
            column: slice(first, first + size)
            for column, (first, size) in enumerate(np.c_[self.first_outputs, sizes].tolist())
            if size
        }
        """For each categorical column, where its logits are among the network's outputs."""
        self.is_bit = (sizes == 0) & ~self.is_real
        self.owners = np.repeat(np.arange(len(sizes)), counts)
        """The column that each of the network's inputs or outputs is for."""
        self.indices = np.concatenate([np.arange(size) if size else [-1] for size in sizes])
        """The choice that each of them stands for, or -1 in a column that is not categorical."""
        self.squashed = (_is_scaled(self.low, self.high) & self.is_real & normalize)[self.owners]
        """Which of the network's outputs go through tanh."""

    def to_unit(self, actions: Array) -> Array:
        return np.asarray((actions - self._center) / self._radius)

    def from_unit(self, actions: Array) -> Array:
        return np.asarray(self._center + self._radius * actions)

    def on(self, move: Callable[[Array], Any]) -> "ActionCoding":
        """Return a copy whose `encode` is for the kind of arrays that `move` returns."""
        moved = copy.copy(self)
        moved.low, moved.high, offset, scale = map(move, (self.low, self.high, *self.scaling))
        moved.scaling = (offset, scale)
        return moved

    def encode(self, actions: _ArrayT) -> _ArrayT:
        xp, (offset, scale) = namespace_of(actions), self.scaling
        encoded = (xp.minimum(xp.maximum(actions, self.low), self.high) - offset) / scale
        return cast(
            _ArrayT, xp.asarray(encoded, dtype=xp.int64 if self.is_discrete else xp.float32)
        )

    def decode(self, actions: Array) -> Array:
        offset, scale = self.scaling
        clipped = np.minimum(np.maximum(offset + scale * actions, self.low), self.high)
        return np.asarray(clipped, np.int64 if self.is_discrete else self.dtype)

    def one_hot(self, encoded: Array) -> Array:
        """Turn encoded actions into a network's inputs. Only categorical entries change."""
        values = encoded[..., self.owners]
        return np.where(self.indices < 0, values, values == self.indices)

    def choose(self, outputs: Array, rng: np.random.Generator | None = None) -> Array:
        """Return an encoded action for each row. With `rng`, the discrete entries are sampled."""
        if self.is_continuous:
            return outputs
        chosen: Array = outputs[:, self.first_outputs]
        for column, logits in self.choices.items():
            own = outputs[:, logits]
            chosen[:, column] = (own + rng.gumbel(size=own.shape) if rng else own).argmax(1)
        if self.is_bit.any():
            own = chosen[:, self.is_bit]
            chosen[:, self.is_bit] = (own + rng.logistic(size=own.shape) if rng else own) > 0
        return chosen


def _bounds(part: ActionPart) -> tuple[Array, Array]:
    if part.is_continuous:
        return part.space.low.ravel(), part.space.high.ravel()
    return part.starts, part.starts + (part.sizes or 2) - 1
