"""Scaling, clipping and normalising of rewards for training. Reported returns are unaffected."""

from typing import Any

from rollcast.arrays import namespace_of
from rollcast.preprocessing.running_mean_std import RunningMeanStd

NORMALIZED_LIMIT = 10.0  # while returns barely vary, dividing by their deviation would explode


def scale_and_clip(rewards: Any, scale: Any, clip: bool | float) -> Any:
    scaled = rewards * scale
    if clip is True:
        return namespace_of(scaled).sign(scaled)
    return scaled.clip(-clip, clip) if clip else scaled


def normalize(rewards: Any, returns: RunningMeanStd) -> Any:
    return divide(rewards, float(returns.deviation))


def divide(rewards: Any, deviation: Any) -> Any:
    """Normalise by the returns' deviation, which may be an array beside the rewards."""
    xp = namespace_of(rewards)
    scaled = xp.asarray(rewards, dtype=xp.float64) / deviation
    return xp.asarray(scaled.clip(-NORMALIZED_LIMIT, NORMALIZED_LIMIT), dtype=xp.float32)
