"""A comparison's statistics agree with rliable and with hand-worked numbers, and are honest."""

import runpy

import numpy as np
import pytest
from scipy import stats

from helpers import ROOT
from rollcast.sweep import estimates

A = [[0.91, 0.42, 0.77, 0.65, 0.88], [0.12, 0.35, 0.5, 0.28, 0.31], [1.2, 0.95, 0.5, 1.05, 0.99]]
B = [[0.55, 0.42, 0.61, 0.8, 0.3], [0.4, 0.22, 0.5, 0.1, 0.05], [0.7, 0.85, 1.1, 0.6, 0.5]]


def test_rliables_numbers():
    """From rliable 1.2.0, whose intervals are of 10,000 resamples."""
    for scores, iqm, interval in (
        (A, 0.6588889, [0.5256, 0.7789]),
        (B, 0.5088889, [0.4144, 0.6133]),
    ):
        found = estimates.iqm(scores)
        assert found.iqm == pytest.approx(iqm)
        assert found.percentile_interval == pytest.approx(interval, abs=0.007)
    assert estimates.probability_of_improvement(A, B) == pytest.approx(0.7)
    assert estimates.probability_of_improvement(A, [env[:3] for env in B]) == pytest.approx(0.6)
    shares, _ = estimates.profile(A, [0, 0.3, 0.5, 0.9, 1.2])
    assert shares == pytest.approx([1, 0.86666667, 0.53333333, 0.33333333, 0])


def test_an_env_weighs_the_same_however_many_seeds_it_has():
    scores = [[0] * 6, [1] * 2]  # pooled, the middle half would be all zeros
    assert estimates.iqm(scores).iqm == pytest.approx(0.5)
    assert estimates.profile(scores, [0.5])[0] == [0.5]


def test_the_interval_is_the_percentile_one_stretched():
    found = estimates.iqm([[-3, 0, 3]])
    assert found.percentile_interval == pytest.approx([-3, 3])  # each has a chance of 1 in 27
    end = 3 * 1.5**0.5 * 4.302653 / 1.959964
    assert found.interval == pytest.approx([-end, end])


def test_a_profiles_interval_is_wilsons():
    _, (interval,) = estimates.profile([[0, 1, 1, 1, 1]], [0.5])
    assert interval == pytest.approx(
        stats.binomtest(4, 5).proportion_ci(0.95, "wilsoncc"), abs=1e-3
    )


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6])
def test_on_one_env_the_verdict_is_that_of_the_exact_mann_whitney_test(seeds):
    other = np.arange(seeds)
    for lost in range(seeds + 1):
        own = [lost - 0.5 - 1e-3, *range(20, 19 + seeds)]
        found = estimates.probability_of_improvement([own], [other])
        is_distinct = estimates.improvement_interval(found, [(seeds, seeds)])[0] > 0.5
        assert is_distinct == (stats.mannwhitneyu(own, other, method="exact").pvalue < 0.05)


def test_with_three_seeds_the_intervals_hold_the_truth_and_the_plain_one_does_not():
    coverage = runpy.run_path(ROOT / "benchmarks/intervals.py")["coverage"]
    found = coverage("normal", envs=1, seeds=3, studies=200, resamples=300)
    assert found["percentile"] < 0.82  # three seeds lie on one side of the truth 1 time in 4
    assert min(found["iqm"], found["by_range"], found["improvement"]) > 0.9
    assert found["false_verdict"] < 0.08
