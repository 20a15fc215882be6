"""Counter-based random numbers (Salmon et al. 2011), in NumPy or torch.

A number is a function of a key and a counter alone. So there is no state to save, it is the same on
every device, and it does not depend on which other keys are in the array. Keys are int64 of 62
bits, and no step overflows, which compiled code would not forgive.
"""

import functools
import math
from typing import Any

import numpy as np

from rollcast.arrays import namespace_of

_LOW, _POSITIONS = 2**32 - 1, 2**30 - 1


def draw_key(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def _mix(x: Any) -> Any:
    """Permute the numbers of 32 bits. The constants are from Chris Wellons's hash prospector."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _LOW
    x = (x ^ (x >> 15)) * 0x735A2D97 & _LOW
    return x ^ (x >> 15)


def bits(keys: Any, counters: Any) -> Any:
    """Return 32 random bits for each pair. Under one key, no two counters give the same."""
    return _mix(_mix((keys + counters) & _LOW) ^ (keys >> 32))


def fold_in(keys: Any, numbers: Any) -> Any:
    """Derive a new key from each key and a number below 2³⁰. `bits` below 2³¹ are independent."""
    counters = 2 * numbers | 2**31  # Inductor would do a sum with an `arange` in 32 bits on a GPU
    return bits(keys, counters) | (bits(keys, counters + 1) >> 2 << 32)


def key_of(seed: Any, *position: Any) -> Any:
    """Return the key for one use of a run's seed. Each argument may be an array, for many runs."""
    return functools.reduce(fold_in, position, seed)


def permutation(key: Any, count: int) -> Any:
    """Return the numbers below `count` in a random order. `key` is an array with no axes."""
    return bits(key, namespace_of(key).arange(count, device=key.device)).argsort()


class Random:
    """Draws float32 numbers for several envs at once. Each result has a row for each env."""

    def __init__(self, keys: Any, position: Any = 0) -> None:
        """Each `position`, such as the number of a step, gives a key other numbers."""
        self._keys, self._xp = keys ^ ((position & _POSITIONS) << 32), namespace_of(keys)
        self._used = 0
        self.count, self.device = keys.shape[0], keys.device

    def uniform(self, *shape: int) -> Any:
        """Return numbers between 0 and 1, never either, as [env, *shape]."""
        return (self._xp.asarray(self._bits(shape) >> 9, dtype=self._xp.float32) + 0.5) / 2**23

    def normal(self, *shape: int) -> Any:
        """Return standard normal numbers as [env, *shape], by Box and Muller's method."""
        xp, count = self._xp, math.prod(shape)
        pairs = self.uniform(2, (count + 1) // 2)
        radius, angle = xp.sqrt(-2 * xp.log(pairs[..., 0, :])), 2 * math.pi * pairs[..., 1, :]
        numbers = xp.concatenate([radius * xp.cos(angle), radius * xp.sin(angle)], axis=-1)
        return numbers[..., :count].reshape((*self._keys.shape, *shape))

    def integers(self, high: int, *shape: int) -> Any:
        """Return whole numbers from 0 up to but without `high`, as [env, *shape]."""
        return self._bits(shape) * high >> 32

    def _bits(self, shape: tuple[int, ...]) -> Any:
        keys, first = self._keys, self._used
        self._used += math.prod(shape)
        counters = self._xp.arange(first, self._used, device=self.device)
        return bits(keys[..., None], counters).reshape((*keys.shape, *shape))
