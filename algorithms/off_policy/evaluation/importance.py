"""Weighted importance sampling (Precup et al. 2000) and its doubly robust form (Thomas and
Brunskill 2016), both with a weight for each decision."""

from typing import NamedTuple

import numpy as np

from rollcast.algorithms.off_policy.evaluation.figures import Figure
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.preprocessing.spaces import Array

_LARGEST_LOG = 300  # of a weight, so that its square is finite
_LEAST_SAMPLE_SIZE = 10


class Importance(NamedTuple):
    """Both estimates of a policy's return, or else `why_not`."""

    effective_sample_size: float | None = None
    """The number of episodes that would tell as much if the policy itself had played them."""
    weighted: Figure | None = None
    doubly_robust: Figure | None = None
    why_not: str | None = None

    @classmethod
    def of(cls, logs: Logs, likely: Array, first_values: Array, td_errors: Array) -> "Importance":
        """`likely` is the policy's probability of each logged action. The others are from a Q."""
        assert logs.action_probs is not None
        if missing := int((~(logs.action_probs > 0)).sum()):
            return cls(why_not=f"{missing:,} of the logged steps have no probability.")
        if logs.coding.is_real.any() and (np.isnan(likely).any() or not likely.any()):
            return cls(0, why_not="A continuous action has a density only with --explore.")
        if np.isnan(likely).any():
            return cls(why_not="This policy's probabilities are not known.")
        weights = ImportanceWeights(logs, likely / logs.action_probs)
        size = weights.effective_sample_size
        if size < _LEAST_SAMPLE_SIZE:
            return cls(size, why_not="Too few episodes are like the policy's from start to end.")
        # With weights that are far too small, the few episodes that matter most are missing.
        if not 0.5 <= weights.mean <= 2:
            return cls(size, why_not=f"The mean weight is {weights.mean:.2g}, and should be 1.")
        return cls(
            size, weights.total(logs.rewards), weights.doubly_robust(first_values, td_errors)
        )


class ImportanceWeights:
    """A step's weight is the product of its episode's `ratios` so far.

    A ratio is the probability of the logged action under the policy, over that under the logs'.
    With all ratios 1, the weights give the logs' own return, also if episodes are unfinished.
    """

    def __init__(self, logs: Logs, ratios: Array) -> None:
        self._logs = logs

        def so_far(values: Array) -> Array:
            total = np.cumsum(values)
            return np.asarray(total - (total - values)[logs.starts][logs.episode])

        is_zero = ratios == 0
        logarithms = so_far(np.log(np.where(is_zero, 1, ratios))).clip(-_LARGEST_LOG, _LARGEST_LOG)
        products = np.exp(logarithms) * (so_far(is_zero.astype(np.int64)) == 0)
        # The episodes that the logs go on with stand in for those that they stop short in.
        kept = self._at_each_step(logs.goes_on) / self._at_each_step(~logs.terminates).clip(1)
        self._weights = products / np.cumprod([1, *kept[:-1]])[logs.t]
        # An episode that has terminated keeps its weight, and earns nothing more.
        ended = np.cumsum([0, *self._at_each_step(self._weights * logs.terminates)[:-1]])
        self._totals = (self._at_each_step(self._weights) + ended).clip(np.finfo(float).tiny)

        final = self._weights[logs.terminates | (logs.t == logs.horizon - 1)]
        self.mean = float(final.sum() / len(logs.lengths))
        """Of the episodes' weights. It is near 1 if the logs show all that the policy does."""
        self.effective_sample_size = float(final.sum() ** 2 / (np.square(final).sum() or 1))

    def total(self, terms: Array) -> Figure:
        """Return the sum over time of each step's weighted mean of the rows' `terms`."""
        logs = self._logs
        shares = self._weights / self._totals[logs.t]
        means = self._at_each_step(shares * terms)
        later = np.append(np.cumsum((means / self._totals)[:0:-1])[::-1], 0)
        influence = shares * (terms - means[logs.t])
        influence[logs.terminates] -= (self._weights * later[logs.t])[logs.terminates]
        return Figure(float(means.sum()), logs.by_episode(influence))

    def doubly_robust(self, first_values: Array, td_errors: Array) -> Figure:
        """Correct the mean of the episodes' `first_values` by the weighted errors of Q."""
        direct, correction = Figure.mean_of(first_values), self.total(td_errors)
        return Figure(direct.mean + correction.mean, direct.influence + correction.influence)

    def _at_each_step(self, values: Array) -> Array:
        return np.bincount(self._logs.t, values, self._logs.horizon)
