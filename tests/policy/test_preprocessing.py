import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st

from rollcast import InputError
from rollcast.preprocessing import spaces as stored_spaces
from rollcast.preprocessing.observations import flattener
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.storage import trees

shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
simple_spaces = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2, 2], [3, 1]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, [2, 2]])),
    st.builds(spaces.Box, st.sampled_from([-np.inf, -1]), st.just(2), shapes),
    st.just(spaces.Box(np.array([0, 5]), np.array([9, 255]), dtype=np.uint8)),
)
any_space = st.recursive(
    simple_spaces,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from(
            [spaces.Tuple(parts), spaces.Dict(list(zip("zay", parts, strict=False)))]
        )
    ),
    max_leaves=5,
)


@given(any_space, st.integers(0, 99))
def test_flattening_equals_gymnasiums_for_one_and_for_a_batch(space, seed):
    space.seed(seed)
    samples = [space.sample() for _ in range(3)]
    expected = np.array([spaces.flatten(space, sample) for sample in samples], np.float32)
    flatten = flattener(space)
    assert np.array_equal([flatten(sample) for sample in samples], expected)
    batch = concatenate(space, samples, create_empty_array(space, 3))
    assert np.array_equal(flatten(batch, (3,)), expected)


@given(any_space)
def test_a_space_survives_storage_with_its_order(space):
    text = json.dumps(trees.split(stored_spaces.describe(space))[0], allow_nan=False)
    rebuilt = stored_spaces.build(trees.join(json.loads(text), {}))
    assert rebuilt == space
    assert repr(rebuilt) == repr(space)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (4,)), [0, 0, 0], r"shape \(3,\), but should have \(4,\)"),
        (spaces.Box(0, 1, (4,)), np.zeros((1, 4)), r"shape \(1, 4\)"),
        (spaces.Box(0, 1, (2,)), (np.zeros(2), {}), "should be numbers"),
        (spaces.Box(0, 1, (2,)), ["1", "2"], "should be numbers"),
        (spaces.Discrete(3), 3, "from 0 to 2"),
        (spaces.Discrete(3), -1, "from 0 to 2"),
        (spaces.Discrete(3), 0.5, "whole numbers"),
        (spaces.MultiBinary(2), [0, 2], "only 0 and 1"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "keys"),
        (spaces.Dict(a=spaces.Box(0, 1, (2,))), {"a": 0}, r"observation\['a'\] has shape"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0,), "tuple of 2"),
    ],
)
def test_a_wrong_observation_is_named(space, observation, message):
    with pytest.raises(InputError, match=message):
        flattener(space)(observation)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=5).filter(any), st.integers(0, 99))
def test_merged_moments_equal_those_of_all_rows(sizes, seed):
    rng = np.random.default_rng(seed)
    parts = [rng.normal(1000 * index, 3, (size, 2)) for index, size in enumerate(sizes)]
    merged, rows = (
        sum(map(RunningMeanStd.of, parts), RunningMeanStd.empty((2,))),
        np.concatenate(parts),
    )
    assert merged.count == len(rows)
    np.testing.assert_allclose([merged.mean, merged.variance], [rows.mean(0), rows.var(0)])
