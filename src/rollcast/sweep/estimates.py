"""Estimates from a few seeds on several envs, with 95% intervals (Agarwal et al. 2021).

`Scores` has one sequence for each env, with a score for each seed. Every env weighs the same,
however many seeds it has. `benchmarks/intervals.py` measures how often an interval is right.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.preprocessing.spaces import Array

Scores = Sequence[Sequence[float]]
_RESAMPLES = 4000
RESAMPLES_OF_ONE_ENV = 1000  # its few seeds can be drawn in only so many ways
_SHARES = np.linspace(0, 1, 2001)  # the values that the ends of a probability's interval can take


@dataclasses.dataclass(frozen=True)
class Iqm:
    iqm: float
    interval: list[float] | None = None
    """None if an env has one seed, which says nothing of the spread."""
    percentile_interval: list[float] | None = None
    """The paper's interval, which few seeds make too narrow."""


def iqm(scores: Scores, resamples: int = _RESAMPLES) -> Iqm:
    """Return the interquartile mean of all scores, with a stratified bootstrap interval.

    Resampling n seeds understates their variance by (n - 1) / n, and takes it for certain. So the
    percentile interval is stretched to make up for that, and from the normal quantile to Student's.
    """
    from scipy import stats  # which takes half a second

    envs = [np.sort(np.array(each, float)) for each in scores]  # the same in any order
    value = float(interquartile_mean(*envs))
    if (fewest := min(map(len, envs))) < 2:
        return Iqm(value)
    ends = stats.bootstrap(
        envs, interquartile_mean, n_resamples=resamples, method="percentile", rng=0
    ).confidence_interval
    stretch = np.sqrt(fewest / (fewest - 1)) * stats.t.ppf(0.975, _degrees_of_freedom(envs))
    below, above = np.array([max(value - ends.low, 0), max(ends.high - value, 0)])
    stretch /= stats.norm.ppf(0.975)
    interval = [float(value - stretch * below), float(value + stretch * above)]
    return Iqm(value, interval, [float(ends.low), float(ends.high)])


def interquartile_mean(*scores: Any, axis: int = 0) -> Any:
    """Return the mean of the middle half of the scores of one env or more, with seeds on `axis`.

    With equal numbers of seeds this is `trim_mean(scores, 0.25)`, which cuts whole scores. So for
    under four it is the plain mean.
    """
    envs = [np.asarray(each, float) for each in scores]
    pooled = np.concatenate(envs, axis)
    weights = np.concatenate(
        [np.full(e.shape[axis], 1 / (e.shape[axis] * len(envs))) for e in envs]
    )
    cut, order = len(weights) // 4 / len(weights), np.argsort(pooled, axis)
    ordered = np.take_along_axis(pooled, order, axis)
    kept = np.diff(np.cumsum(weights[order], axis).clip(cut, 1 - cut), axis=axis, prepend=cut)
    middle = np.take(ordered, [len(weights) // 2], axis)  # so that equal scores give just that
    return middle.squeeze(axis) + np.average(ordered - middle, axis, weights=kept)


def _degrees_of_freedom(envs: Sequence[Array]) -> float:
    """Welch and Satterthwaite's, of the winsorised scores, which set a trimmed mean's error."""
    pooled, counts = np.sort(np.concatenate(envs)), np.array([len(each) for each in envs])
    low, high = pooled[len(pooled) // 4], pooled[-1 - len(pooled) // 4]
    variances = np.array([each.clip(low, high).var(ddof=1) for each in envs]) / counts
    if not variances.any():
        return float(counts.min() - 1)
    return float(1 / np.sum((variances / variances.sum()) ** 2 / (counts - 1)))


def probability_of_improvement(first: Scores, second: Scores) -> float:
    """Return the chance that a seed of `first` beats one of `second`. A tie counts half."""
    signs = (np.sign(np.subtract.outer(a, b)).mean() for a, b in zip(first, second, strict=True))
    return float(np.mean(list(signs)) + 1) / 2


def improvement_interval(
    probability: float, seeds: Sequence[tuple[int, int]], error: float = 0.05
) -> list[float]:
    """Return Newcombe's score interval, given both methods' numbers of seeds on each env.

    It leaves out 0.5 about where a Mann-Whitney test tells the two apart. A bootstrap would be
    certain of a method whose two seeds both happen to win.
    """
    pairs, p = np.prod(seeds, axis=1)[:, None], _SHARES
    others = np.mean(seeds, axis=1)[:, None] - 1
    variances = p * (1 - p) * (1 + others * ((1 - p) / (2 - p) + p / (1 + p))) / pairs
    step = np.mean(1 / pairs) / len(seeds)
    return _score_interval(probability, variances.mean(0) / len(seeds), step, error)


def profile(scores: Scores, thresholds: Sequence[float]) -> tuple[list[float], list[list[float]]]:
    """Return the share of the scores above each threshold, and Wilson's interval for each."""
    shares = np.mean([np.greater.outer(each, thresholds).mean(0) for each in scores], axis=0)
    step = np.mean([1 / len(each) for each in scores]) / len(scores)
    variance = _SHARES * (1 - _SHARES) * step
    intervals = {share: _score_interval(share, variance, step, 0.05) for share in set(shares)}
    return shares.tolist(), [intervals[share] for share in shares]


def _score_interval(estimate: float, variance: Array, step: Any, error: float) -> list[float]:
    """The range of the `_SHARES` that, each with its variance, could have given the estimate.

    An estimate moves in steps, so half of one is allowed for: the continuity correction.
    """
    from scipy import special

    reach = step / 2 + special.ndtri(1 - error / 2) * np.sqrt(variance)
    plausible = _SHARES[abs(_SHARES - estimate) <= reach].round(4)
    return [float(plausible.min(initial=estimate)), float(plausible.max(initial=estimate))]
