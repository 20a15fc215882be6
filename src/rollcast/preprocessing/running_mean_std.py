"""A running mean and variance that can be merged across runners."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.preprocessing.spaces import Array

_MIN_VARIANCE = 1e-8


@dataclasses.dataclass(frozen=True)
class RunningMeanStd:
    count: int
    mean: Array
    variance: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> "RunningMeanStd":
        """Return the statistics of no data, with which standardising changes nothing."""
        return cls(0, np.zeros(shape), np.ones(shape))

    @classmethod
    def of(cls, rows: Array) -> "RunningMeanStd":
        if not len(rows):
            return cls.empty(rows.shape[1:])
        rows = rows.astype(np.float64)
        return cls(len(rows), np.asarray(rows.mean(axis=0)), np.asarray(rows.var(axis=0)))

    @classmethod
    def stack(cls, parts: Sequence["RunningMeanStd"]) -> "RunningMeanStd":
        """Give every field, the count too, an axis in front, to work on many at once."""
        means = np.array([each.mean for each in parts])
        counts: Any = np.reshape([each.count for each in parts], (-1, *[1] * (means.ndim - 1)))
        return cls(counts, means, np.array([each.variance for each in parts]))

    def unstack(self) -> list["RunningMeanStd"]:
        return [
            RunningMeanStd(count, self.mean[index, ...], self.variance[index, ...])
            for index, count in enumerate(np.ravel(self.count).tolist())
        ]

    def __add__(self, other: "RunningMeanStd") -> "RunningMeanStd":
        """Merge the statistics of two sets of rows (Chan, Golub and LeVeque 1979)."""
        if not other.count:
            return self
        count = self.count + other.count
        own, added = self.count / count, other.count / count
        shift = other.mean - self.mean
        variance = own * self.variance + added * other.variance + own * added * shift**2
        return RunningMeanStd(count, np.asarray(self.mean + added * shift), np.asarray(variance))

    @property
    def deviation(self) -> Array:
        return np.sqrt(self.variance + _MIN_VARIANCE)

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))
