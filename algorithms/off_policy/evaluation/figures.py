"""An estimated number, with all that its interval and its difference from another one need."""

import dataclasses
import math

import numpy as np
from scipy import special

from rollcast.preprocessing.spaces import Array

# Fits share much of their error, so their spread is widened, and not divided by their number.
_SHARED_ERROR = 1.5


@dataclasses.dataclass(frozen=True, eq=False)
class Figure:
    mean: float
    influence: Array
    """How much each episode moves the mean. Their squares add up to its sampling variance."""
    fits: Array = dataclasses.field(default_factory=lambda: np.zeros(1))
    """What each of several fits gave, if it came from those."""
    bias: float = 0.0
    """An error that neither more episodes nor more fits would remove."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """The lowest and the highest that it can be."""

    @classmethod
    def mean_of(cls, by_episode: Array) -> "Figure":
        return cls(float(by_episode.mean()), (by_episode - by_episode.mean()) / len(by_episode))

    def corrected(self, error: "Figure") -> "Figure":
        """Add an error that is more than chance. The interval then reaches back to the old mean."""
        if abs(error.mean) <= error.margin:
            return self
        bias = math.hypot(self.bias, error.mean)
        return dataclasses.replace(
            self, mean=self._within_limits(self.mean + error.mean), bias=bias
        )

    def __sub__(self, other: "Figure") -> "Figure":
        """Both are from the same episodes and fits, so much of their luck cancels."""
        return Figure(
            self.mean - other.mean,
            self.influence - other.influence,
            self.fits - other.fits,
            math.hypot(self.bias, other.bias),
        )

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        count = len(self.influence)
        of_episodes = _t(count) * math.sqrt(np.square(self.influence).sum() * count / (count - 1))
        of_fits = _t(len(self.fits)) * self.fits.std(ddof=1) if len(self.fits) > 1 else 0
        return math.hypot(of_episodes, _SHARED_ERROR * of_fits, _SHARED_ERROR * self.bias)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = (self._within_limits(self.mean + side * self.margin) for side in (-1, 1))
        return low, high

    def _within_limits(self, value: float) -> float:
        return float(np.clip(value, *self.limits))


def _t(count: int) -> float:
    return float(special.stdtrit(count - 1, 0.975))
