"""`RecentEpisodes` for all of a pack's members at once, with no Python for each."""

import copy
from typing import Any

import numpy as np

from rollcast.preprocessing.spaces import Array


class EpisodeWindows:
    """A row has a member's latest episodes, oldest first, with NaN in front until it is full."""

    def __init__(self, slots: int, width: int) -> None:
        self._returns, self._lengths = np.full((2, slots, width), np.nan)
        self._counts, self._reported = np.zeros((2, slots), np.int64)

    def load(self, slot: int, state: dict[str, Any]) -> None:
        """`state` is that of `RecentEpisodes`."""
        episodes, width = state["episodes"], self._returns.shape[1]
        for index, rows in enumerate((self._returns, self._lengths)):
            rows[slot] = [np.nan] * (width - len(episodes)) + [each[index] for each in episodes]
        self._counts[slot] = self._reported[slot] = state["lifetime_count"]

    def state(self, slot: int) -> dict[str, Any]:
        is_filled = ~np.isnan(self._lengths[slot])
        returns, lengths = self._returns[slot, is_filled], self._lengths[slot, is_filled]
        pairs = zip(returns.tolist(), lengths.astype(int).tolist(), strict=True)
        episodes: list[list[Any]] = [[total, length, None, {}, ()] for total, length in pairs]
        count = int(self._counts[slot])
        return {"episodes": episodes, "by_task": {}, "lifetime_count": count, "level": 0}

    def only(self, slot: int) -> "EpisodeWindows":
        """Return a copy of one member's, in slot 0."""
        own = copy.copy(self)
        vars(own).update({name: rows[slot : slot + 1].copy() for name, rows in vars(self).items()})
        return own

    def add(self, counts: Array, returns: Array, lengths: Array) -> None:
        """Each row of the new episodes ends with its `counts` latest, or with as many as fit."""
        counts, width = counts.astype(np.int64), returns.shape[1]
        shifted = np.arange(width) + counts[:, None]
        is_old, places = shifted < width, shifted + width * np.arange(len(counts))[:, None]
        for rows, new in ((self._returns, returns), (self._lengths, lengths)):
            rows[:] = np.where(is_old, rows.take(places, mode="clip"), new)
        self._counts += counts

    def metrics(self) -> dict[str, Array]:
        """Call this once for each iteration. All but the counts are NaN until an episode ends."""
        filled, ordered = (~np.isnan(self._lengths)).sum(1), np.sort(self._returns, 1)
        new, self._reported = self._counts - self._reported, self._counts.copy()

        def ranked(places: Array) -> Array:
            return ordered[np.arange(len(ordered)), places]

        with np.errstate(invalid="ignore"):
            return {
                "episode_return_mean": np.nansum(self._returns, 1) / filled,
                "episode_len_mean": np.nansum(self._lengths, 1) / filled,
                "episode_return_median": (ranked((filled - 1) // 2) + ranked(filled // 2)) / 2,
                "episode_return_min": ordered[:, 0],
                "episode_return_max": ranked(filled - 1),
                "num_episodes": new,
                "num_episodes_lifetime": self._counts.copy(),
            }
