"""The random choices in a block of batches. Each result has a row for each update."""

from typing import Any, Protocol

import numpy as np

from rollcast.errors import InputError
from rollcast.random_streams import Random, fold_in
from rollcast.replay.buffer import ReplayBuffer

NO_ROW = -1
_MOST_REDRAWS = 1000


class Draws(Protocol):
    def rows(self, buffer: ReplayBuffer, size: int) -> Any:
        """Return rows from which a step was taken, or `NO_ROW` if there is none."""

    def integers(self, low: int, high: int, size: int) -> Any:
        """Both ends are included."""

    def noise(self, *shape: int) -> tuple[Any, Any]:
        """Return two sets of standard normal numbers."""


def require_steps(is_lacking: Any) -> None:
    if is_lacking:
        raise InputError("The replay buffer holds no whole step. Raise its `capacity`.")


class KeyedDraws:
    """An update's choices are a function of its key and the buffer, wherever they are made."""

    def __init__(self, keys: Any) -> None:
        self._keys, self._random, self._uses = keys, Random(keys), 0

    def rows(self, buffer: ReplayBuffer, size: int) -> Any:
        if buffer.tree:
            return buffer.by_priority(self._random.uniform(size, buffer.tree.height), NO_ROW)
        # Rejection sampling with fixed shapes: the first rows that qualify, of a fixed number.
        backend, xp, self._uses = buffer.backend, buffer.backend.xp, self._uses + 1
        rows, is_start = self._candidates(buffer, self._random, size + size // 8 + 32)
        found = is_start.cumsum(1)
        if backend.device or found[:, -1].min() < size:  # otherwise none of these would be taken
            random = Random(fold_in(self._keys, self._uses))
            more, are_starts = self._candidates(buffer, random, 3 * size + 1024)
            rows = xp.concatenate([rows, more], 1)
            found = xp.concatenate([is_start, are_starts], 1).cumsum(1)
        totals, width = found[:, -1:], rows.shape[1]
        offsets = backend.arange(len(rows))[:, None] * width  # so that one search serves all
        wanted = backend.arange(size) % totals.clip(1) + (totals > 0)  # if too few, they repeat
        places = xp.searchsorted((found + offsets).reshape(-1), wanted + offsets)
        return xp.where(totals > 0, rows.reshape(-1)[places], NO_ROW)

    @staticmethod
    def _candidates(buffer: ReplayBuffer, random: Random, count: int) -> tuple[Any, Any]:
        oldest, stop = buffer.span
        rows = oldest + random.integers(stop - oldest, count)
        return rows, buffer.can_start(rows)

    def integers(self, low: int, high: int, size: int) -> Any:
        return low + self._random.integers(high - low + 1, size)

    def noise(self, *shape: int) -> tuple[Any, Any]:
        both = self._random.normal(2, *shape)
        return both[:, 0], both[:, 1]


class GeneratorDraws:
    """The choices of a run that was stored before there were keys, so that it resumes as it did.

    How many numbers they take depends on the buffer's content, so it has to be on the host.
    """

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self._count, self._rng = count, rng

    def rows(self, buffer: ReplayBuffer, size: int) -> Any:
        rows, missing = np.empty(self._count * size, np.int64), np.arange(self._count * size)
        for _ in range(_MOST_REDRAWS):
            if buffer.tree:
                shares = self._rng.random((buffer.tree.height, len(missing)))
                rows[missing] = buffer.by_priority(shares.T, NO_ROW)
            else:
                rows[missing] = self._rng.integers(buffer.oldest, buffer.count, len(missing))
            if not len(missing := missing[~buffer.can_start(rows[missing])]):
                break
            buffer.never_draw(rows[missing])
        rows[missing] = NO_ROW
        return rows.reshape(self._count, size)

    def integers(self, low: int, high: int, size: int) -> Any:
        return self._rng.integers(low, high, (self._count, size), endpoint=True)

    def noise(self, *shape: int) -> tuple[Any, Any]:
        first, second = self._rng.standard_normal((2, self._count, *shape), np.float32)
        return first, second
