"""Counter-based random numbers."""

import numpy as np
import pytest
import torch
from scipy import stats

from rollcast.random_streams import Random, fold_in, permutation

KEYS = fold_in(7, np.arange(2000))


def test_numpy_and_torch_give_the_same_numbers():
    one, other = Random(KEYS, 3), Random(torch.tensor(KEYS), 3)
    np.testing.assert_array_equal(one.uniform(2, 3), other.uniform(2, 3))
    np.testing.assert_array_equal(one.integers(9), other.integers(9))
    np.testing.assert_allclose(one.normal(5), other.normal(5), atol=1e-5)
    np.testing.assert_array_equal(
        *(permutation(key, 99) for key in (KEYS[0], torch.tensor(KEYS[0])))
    )


@pytest.mark.parametrize(("method", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_the_numbers_follow_their_distribution(method, law):
    assert stats.kstest(getattr(Random(KEYS), method)(25).ravel(), law).pvalue > 1e-3


def test_keys_positions_and_draws_are_uncorrelated():
    streams = [Random(keys, at) for keys in (KEYS, fold_in(KEYS, 0)) for at in range(4)]
    columns = np.concatenate([each.normal(3) for each in streams for _ in range(2)], 1)
    correlations = np.corrcoef(np.c_[columns[1:], columns[:-1]].T) - np.eye(96)
    assert abs(correlations).max() < 5 / np.sqrt(len(KEYS))


def test_one_env_gets_uniform_numbers_from_step_to_step():
    numbers = Random(KEYS[:1].repeat(50_000), np.arange(50_000)).uniform()
    pairs = np.histogram2d(numbers[::2], numbers[1::2], 16, [[0, 1]] * 2)[0]
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-3
