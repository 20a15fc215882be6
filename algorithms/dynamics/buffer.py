"""The latest steps of each env in time order, and random windows of them."""

import numpy as np

from rollcast.algorithms.dynamics.steps import Steps
from rollcast.preprocessing.spaces import Array


class WindowBuffer:
    """First in, first out. Each env has a lane, which is a ring of `capacity` rows."""

    def __init__(self, lanes: int, capacity: int) -> None:
        self.capacity, self._added = capacity, np.zeros(lanes, np.int64)
        self._columns: Steps = {}

    def __len__(self) -> int:
        return int(self.sizes.sum())

    @property
    def sizes(self) -> Array:
        return np.minimum(self._added, self.capacity)

    def add(self, lane: int, steps: Steps) -> None:
        count = len(steps["first"])
        kept = np.arange(count)[-self.capacity :]
        for name, rows in steps.items():
            if name not in self._columns:
                shape = (len(self._added), self.capacity, *rows.shape[1:])
                self._columns[name] = np.zeros(shape, rows.dtype)
            self._columns[name][lane, (self._added[lane] + kept) % self.capacity] = rows[kept]
        self._added[lane] += count

    def window_starts(self, length: int) -> Array:
        """[window, (lane, place from its oldest row)] of every window within one episode."""
        found = [np.zeros((0, 2), np.int64)]
        for lane in np.flatnonzero(self.sizes >= length).tolist():
            episodes = self._columns["first"][lane, self._slots(lane)].cumsum()
            places = np.flatnonzero(episodes[length - 1 :] == episodes[: 1 - length])
            found.append(np.stack([np.full_like(places, lane), places], 1))
        return np.concatenate(found)

    def windows(self, starts: Array, length: int) -> Steps:
        """[window, time, ...], but for `hidden`, which is that before each window."""
        lanes, places = starts.T
        first = (self._added - self.sizes)[lanes] + places
        slots = (first[:, None] + np.arange(length)) % self.capacity
        return {
            name: column[lanes, slots[:, 0]] if name == "hidden" else column[lanes[:, None], slots]
            for name, column in sorted(self._columns.items())
        }

    def contents(self) -> list[Steps]:
        """Each lane's rows, oldest first. Added to an empty buffer, they rebuild this one."""
        return [
            {name: column[lane, self._slots(lane)] for name, column in self._columns.items()}
            for lane in range(len(self._added))
        ]

    def _slots(self, lane: int) -> Array:
        return np.arange(self._added[lane] - self.sizes[lane], self._added[lane]) % self.capacity
