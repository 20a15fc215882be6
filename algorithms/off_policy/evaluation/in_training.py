"""The evaluation of a run that has no env: its policy's return, estimated from its dataset."""

import functools
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rollcast.engine.offline import OfflineSetup, TargetsOf, at_each_target
from rollcast.metrics import ESTIMATE_KEYS
from rollcast.policy.policy import Policy

if TYPE_CHECKING:
    from rollcast.algorithms.off_policy.evaluation.evaluator import Estimate, OffPolicyEvaluator


class RunEstimator:
    def __init__(self, settings: Any, setup: OfflineSetup) -> None:
        self._settings, self._setup = settings, setup

    @functools.cached_property
    def _evaluators(self) -> dict[str, "OffPolicyEvaluator"]:
        # Only now, so that no run waits for SciPy at its start.
        from rollcast.algorithms.off_policy.evaluation.evaluator import OffPolicyEvaluator

        return {
            name: OffPolicyEvaluator.of_run(self._settings, self._setup.dataset, name, spaces)
            for name, spaces in self._setup.spaces.items()
        }

    def evaluate(self, policy: Policy, targets_of: TargetsOf = lambda _: ()) -> dict[str, Any]:
        """Estimate each policy id at each target return. The score is the mean at their first."""

        def estimate(name: str, target: float | None) -> tuple["Estimate", dict[str, Any]]:
            found = self._evaluators[name].estimate(policy.only(name), target_return=target)
            return found, _metrics([found], found.why_not)

        scored, sections = at_each_target(policy.policy_ids, targets_of, estimate)
        reasons = (
            f"For the policy `{name}`: {own.why_not}" if len(scored) > 1 else own.why_not
            for name, own in scored.items()
            if own.why_not
        )
        return _metrics([*scored.values()], next(reasons, None)) | sections


def _metrics(estimates: Sequence["Estimate"], why_not: str | None) -> dict[str, Any]:
    """Average each figure that all have. One that is missing is None, so that no older one stands
    as the last in a history."""
    rows = [
        (own.mean, *(own.interval or (None, None)), own.unseen_share, own.data_return_mean)
        for own in estimates
    ]
    means = (None if None in each else statistics.fmean(each) for each in zip(*rows, strict=True))
    return dict(zip(ESTIMATE_KEYS, (*means, why_not), strict=True))
