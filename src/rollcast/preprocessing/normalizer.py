"""Standardises the Box features of observations."""

from typing import NamedTuple

import numpy as np

from rollcast.arrays import namespace_of
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec


class Normalizer(NamedTuple):
    """Has a value for each feature of a stacked vector. One-hot features stay as they are."""

    mean: Array
    deviation: Array
    limit: Array

    @classmethod
    def of(cls, spec: PolicySpec, reader: ObservationReader, stats: RunningMeanStd) -> "Normalizer":
        continuous = np.tile(reader.flatten.continuous, spec.frame_stack)
        mean = np.where(continuous, stats.mean, 0)
        deviation = np.where(continuous, stats.deviation, 1)
        limit = np.where(continuous, spec.observation_clip or np.inf, 1)
        return cls._make(array.astype(np.float32) for array in (mean, deviation, limit))

    def apply(self, inputs: Features) -> Features:
        standardized = (inputs[VECTOR] - self.mean) / self.deviation
        xp = namespace_of(standardized)
        return {**inputs, VECTOR: xp.minimum(xp.maximum(standardized, -self.limit), self.limit)}
