"""Estimates policies' returns from logs, and says where the logs cannot support a figure."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from rollcast.algorithms.off_policy.evaluation.acting import Candidate, Choices
from rollcast.algorithms.off_policy.evaluation.backups import Fit, LinearQ
from rollcast.algorithms.off_policy.evaluation.features import LearnedFeatures
from rollcast.algorithms.off_policy.evaluation.figures import Figure
from rollcast.algorithms.off_policy.evaluation.importance import Importance, ImportanceWeights
from rollcast.algorithms.off_policy.evaluation.logs import Logs
from rollcast.algorithms.off_policy.evaluation.objective import FITS
from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet
from rollcast.formatting import number
from rollcast.nn import runtime
from rollcast.policy.policy import Policy
from rollcast.preprocessing.spaces import Array

_LEAST_EPISODES = 10
_MOST_ROWS_AT_ONCE = 200_000  # over all threads. Each takes 4 kB
_NEAR, _NEARER = 0.25, (0.08, 0.025)  # the widths of Gaussians around the policy's action
_MOST_UNSEEN = 0.1
# These are multiples of how much the logged episodes' returns vary.
_LARGEST_MISS, _WIDEST_MARGIN_OF_GAIN, _WIDEST_MARGIN = 0.25, 2, 5


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A policy's undiscounted return over the logs' horizon, or else `why_not`."""

    figure: Figure | None = None
    why_not: str | None = None
    data_return_mean: float | None = None
    unseen_share: float | None = None
    """The share of logged steps at which the policy does what the logs all but never do there."""
    importance: Importance | None = None

    @property
    def mean(self) -> float | None:
        return self.figure.mean if self.figure else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.figure.interval if self.figure else None


class Check(NamedTuple):
    """The estimate for the logs' own policy, whose return is known."""

    mean: float
    miss: float
    passed: bool


class OffPolicyEvaluator:
    """What depends only on the logs is fitted at the first estimate, and kept."""

    def __init__(self, logs: Logs, seed: int = 0) -> None:
        self.logs, self._seed = logs, seed
        self.check: Check | None = None

    @staticmethod
    @functools.lru_cache(maxsize=2)  # a sweep's trials share a process
    def shared(logs: Logs, seed: int) -> "OffPolicyEvaluator":
        return OffPolicyEvaluator(logs, seed)

    @classmethod
    def of_run(
        cls, settings: Any, dataset: Dataset, policy_id: str, spaces: Spaces
    ) -> "OffPolicyEvaluator":
        data = TrainingSet(dataset.policies[policy_id], settings, spaces, lambda _: None, False)
        return cls.shared(Logs.of(data), 0)

    @functools.cached_property
    def data_return(self) -> Figure | None:
        logs = self.logs
        if logs.is_loose:
            return None
        return ImportanceWeights(logs, np.ones(len(logs))).total(logs.rewards)

    def estimate(self, policy: Policy, target_return: float | None = None) -> Estimate:
        return self.estimate_all([Candidate(policy, target_return)])[0]

    def estimate_all(self, candidates: Sequence[Candidate], threads: int = 1) -> list[Estimate]:
        """Several policies take less time together than one by one. `threads` changes no result."""
        known = self.data_return.mean if self.data_return else None
        reasons = [_why_no_fit(self.logs) or own.why_not for own in candidates]
        found = [Estimate(why_not=reason, data_return_mean=known) for reason in reasons]
        if all(reasons):
            return found
        with runtime.using_threads(1):
            choices = {
                n: own.choices(self.logs) for n, own in enumerate(candidates) if not reasons[n]
            }
            unseen = {n: self._features.unseen_share(own.actions) for n, own in choices.items()}
            fits = self._fits(
                {n: c.actions for n, c in choices.items() if unseen[n] <= _MOST_UNSEEN}, threads
            )
        for n, own in choices.items():
            judged = self._judged(own, unseen[n], fits.get(n, ()))
            found[n] = dataclasses.replace(judged, data_return_mean=known, unseen_share=unseen[n])
        return found

    @functools.cached_property
    def _features(self) -> LearnedFeatures:
        with runtime.reproducible(self._seed):
            return LearnedFeatures(self.logs, self._seed)

    def _fits(self, actions: dict[int, Array], threads: int) -> dict[int, Sequence[Fit]]:
        """Return the fits for each of these policies. The first call also makes the check."""
        if self.check and not (actions and self.check.passed):
            return {}
        logs, features = self.logs, self._features
        logged, chosen = features.pairs(logs.actions), [*map(features.pairs, actions.values())]

        def fit_each(fit: int) -> list[Fit]:
            q = LinearQ(logs, own := features.of(fit, logged))
            checked = [] if self.check else [q.fit(own)]
            return checked + [q.fit(features.of(fit, pairs)) for pairs in chosen]

        threads = max(min(threads, _MOST_ROWS_AT_ONCE // len(logs)), 1)
        with runtime.onednn_on_amd(True), ThreadPoolExecutor(threads) as pool:
            fits: list[Sequence[Fit]] = [*zip(*pool.map(fit_each, range(FITS)), strict=True)]
        if not self.check:
            assert self.data_return
            mean = _combined(fits.pop(0)).mean
            miss = abs(mean - self.data_return.mean)
            allowed = max(_LARGEST_MISS * self._spread, self.data_return.margin)
            self.check = Check(mean, miss, miss <= allowed)
        return dict(zip(actions, fits, strict=True))

    def _judged(self, choices: Choices, unseen: float, fits: Sequence[Fit]) -> Estimate:
        logs, check, known = self.logs, self.check, self.data_return
        assert check
        assert known
        if not check.passed:
            return Estimate(
                why_not=f"The estimate fails its check: it gives the logs' own policy "
                f"{number(check.mean)}, which earned {number(known.mean)}. The observations may "
                "lack something that the returns depend on, such as the time."
            )
        if unseen > _MOST_UNSEEN:
            return Estimate(
                why_not=f"In {unseen:.0%} of the logged steps, this policy does what the logs all "
                "but never do there. Record logs that vary more, as with `--random-actions`."
            )
        fit = Fit._make(np.mean(parts, 0) for parts in zip(*fits, strict=True))
        low, high = (logs.horizon * end for end in logs.reward_range)
        figure = _combined(fits)
        # The less the logs vary, the more a difference from them is the networks' guess.
        guessed = self._features.rigidity * (figure.mean - check.mean)
        figure = dataclasses.replace(
            figure, bias=math.hypot(check.miss, guessed), limits=(low, high)
        )
        figure = figure.corrected(self._error_of_q(choices.actions, fit))
        importance = None
        if logs.action_probs is not None:
            importance = Importance.of(logs, choices.probabilities, fit.first_values, fit.td_errors)
            if robust := importance.doubly_robust:  # which holds even if Q is wrong
                figure = figure.corrected(robust - dataclasses.replace(figure, bias=0))
        # A vague figure does the most harm where it promises a gain, since people act on that.
        gain = figure.mean - known.mean
        widest = (_WIDEST_MARGIN_OF_GAIN if gain > 0 else _WIDEST_MARGIN) * self._spread
        if not figure.margin <= max(widest, abs(gain)):
            return Estimate(
                why_not="This policy leads to situations that the logs hardly show, so its "
                f"interval would be {number(2 * figure.margin)} wide."
            )
        return Estimate(figure, importance=importance)

    def _error_of_q(self, actions: Array, fit: Fit) -> Figure:
        """Return how far Q is off in an episode, at the steps where the logs act as the policy.

        TD errors show small effects of an action, and what only a policy's memory knows. Those of
        the reward are quiet enough to show a sharp peak too. The clearest of them counts.
        """
        squares = np.square(self._features.distances(actions))

        def within(width: float, errors: Array) -> Figure:
            likeness = np.exp((squares.min() - squares) / (2 * width**2))
            terms = (likeness / likeness.mean() - 1) * (errors - errors.mean())
            return Figure.mean_of(self.logs.by_episode(terms))

        found = [within(_NEAR, fit.td_errors), *(within(w, fit.reward_errors) for w in _NEARER)]
        return max(found, key=lambda error: abs(error.mean) - error.margin)

    @functools.cached_property
    def _spread(self) -> float:
        """The standard deviation of the logs' returns, but at least a tenth of their size."""
        known = self.data_return
        assert known
        deviation = math.sqrt(np.square(known.influence).sum() * len(known.influence))
        return max(deviation, 0.1 * abs(known.mean), 1e-3 * float(np.abs(self.logs.rewards).max()))


def _combined(fits: Sequence[Fit]) -> Figure:
    """The highest and the lowest fit count only for the interval."""
    means = np.array([fit.first_values.mean() for fit in fits])
    influence = np.mean([fit.influence for fit in fits], 0)
    return Figure(float(np.sort(means)[1:-1].mean()), influence, means)


def _why_no_fit(logs: Logs) -> str | None:
    if logs.is_loose:
        return "The logs are loose transitions, and a return needs whole episodes."
    if len(logs.lengths) < _LEAST_EPISODES:
        return (
            f"An estimate needs {_LEAST_EPISODES} episodes, and has {len(logs.lengths)}. "
            "`data.horizon` cuts long ones into shorter ones."
        )
    return None
