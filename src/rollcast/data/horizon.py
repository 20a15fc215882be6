"""Cuts logs that go on into episodes of `data.horizon` steps."""

import dataclasses

import numpy as np

from rollcast.preprocessing.spaces import Array


@dataclasses.dataclass(frozen=True)
class Cuts:
    """The new episodes. Each is some consecutive rows of one stream."""

    streams: Array
    starts: Array
    """The first row of each, among the rows of all streams."""
    lengths: Array
    is_last: Array
    """Whether it ends where its stream does."""

    @classmethod
    def of(cls, lengths: Array, is_ended: Array, horizon: int) -> "Cuts":
        """Steps that are left over make an episode only if a flag ends them.

        Otherwise their return would be over fewer steps than the others', for no reason.
        """
        counts = lengths // horizon + (is_ended & (lengths % horizon > 0))
        streams = np.arange(len(lengths)).repeat(counts)
        before = horizon * ranges(np.zeros_like(counts), counts)
        left = lengths[streams] - before
        starts = (np.cumsum(lengths) - lengths)[streams] + before
        return cls(streams, starts, np.minimum(left, horizon), left <= horizon)


def ranges(starts: Array, lengths: Array) -> Array:
    """Return the numbers of several ranges, one range after the other."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.arange(lengths.sum()) + shifts.repeat(lengths))
