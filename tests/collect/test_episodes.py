"""The totals of episodes, against a loop over the steps."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollcast.collect.episodes import running_returns


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(steps=st.integers(1, 20), share=st.floats(0, 1), seed=st.integers(0, 99))
def test_running_returns_equal_a_loops(convert, steps, share, seed):
    rng = np.random.default_rng(seed)
    rewards, ended = rng.normal(size=(steps, 3)), rng.random((steps, 3)) < share
    carried = rng.normal(size=3)
    found, last = running_returns(*map(convert, (rewards, ended, carried)), 0.9)
    for row, reward, is_over in zip(found, rewards, ended, strict=True):
        np.testing.assert_allclose(row, carried := 0.9 * carried + reward)
        carried = carried * ~is_over
    np.testing.assert_allclose(last, carried)
