import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ENVS, same_weights, settings, weights_of
from rollcast.api import policies as api
from rollcast.envs.generators import EnvGenerators, restoring_globals
from rollcast.envs.recipe import EnvRecipe

DICE = {"env": f"{ENVS}:Dice", "num_envs_per_env_runner": 2, "train_batch_size_per_learner": 64}


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 0, 1, 312, 624]), st.booleans())))
def test_envs_that_take_turns_each_get_the_stream_of_their_seed(turns):
    envs, expected = [EnvGenerators(0), EnvGenerators(0)], [random.Random(5), random.Random(6)]
    before = random.getstate()
    with restoring_globals():
        for seed, env in enumerate(envs, 5):
            with env:
                env.seed(seed)
        for index, words, draws_a_normal in turns:
            with envs[index]:
                assert random.randbytes(4 * words) == expected[index].randbytes(4 * words)
                assert not draws_a_normal or random.gauss() == expected[index].gauss()
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("changes", "may"),
    [({}, False), ({"wrappers": ["FlattenObservation"]}, True), ({"env": DICE["env"]}, True)],
)
def test_only_known_envs_go_without_generators_of_their_own(changes, may):
    assert EnvRecipe(settings(**changes).training_env()).may_use_global_generators() == may


def trained(algorithm, iterations):
    for _ in range(iterations):
        algorithm.train()
    return weights_of(algorithm)


@pytest.mark.parametrize(
    "way", [{}, {"gym_env_vectorize_mode": "async"}, {"num_env_runners": 1}], ids=str
)
def test_evaluating_and_resuming_change_nothing(build, way, caplog):
    # Subprocesses must draw what envs in one process do.
    unbroken = trained(build(**DICE | way | {"gym_env_vectorize_mode": "sync"}), 2)
    first = build(**DICE, **way)
    first.train()
    assert first.evaluate() == first.evaluate()
    state = first.get_state()
    assert same_weights(trained(first, 1), unbroken)
    first.set_state(state)
    assert same_weights(trained(first, 1), unbroken)
    assert "restarted" not in caplog.text


@pytest.mark.parametrize("seeds_itself", [False, True])
def test_the_commands_repeat_and_leave_the_callers_streams(build, cli, tmp_path, seeds_itself):
    np.random.seed(1), np.random.randn(), random.seed(1)  # NumPy now holds a spare normal
    algorithm = build(**DICE, env_config={"seeds_itself": seeds_itself})
    algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "saved")

    def returns(seed):
        done = cli("evaluate", saved, "--episodes", 3, "--seed", seed, "--json")
        return json.loads(done.out)["returns"]

    first = returns(1)
    assert len(set(first)) == 3
    assert first == returns(1) != returns(2)
    collected = api.collect(saved, tmp_path / "a.parquet", 3, 1, False, 0)
    assert collected["returns"] == first
    assert np.random.randn() == np.random.RandomState(1).randn(2)[1]
    assert random.random() == random.Random(1).random()
