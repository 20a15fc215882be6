"""Rollcast's batched envs, against Gymnasium's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

import tiny_envs
from helpers import same_weights, settings, weights_of
from rollcast import seeding
from rollcast.envs.factory import make_vector_env, probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.random_streams import Random, fold_in

STATE_BOUNDS = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Pendulum-v1": ([-9, -8], [9, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12, -28], [np.pi, np.pi, 12, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
CLASSIC = list(STATE_BOUNDS)
NEVER_FALL = ["HalfCheetah-v5", "Swimmer-v5"]
LOCOMOTION = [*NEVER_FALL, "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"]


@pytest.fixture
def vector(request):
    def vector(env, seed=0, count=3, **changes):
        given = settings(
            env=env, num_envs_per_env_runner=count, train_batch_size_per_learner=256, **changes
        )
        recipe = EnvRecipe(given.training_env())
        envs = make_vector_env(recipe, given, probe(recipe, given), 0)
        request.addfinalizer(envs.close)
        envs.first = envs.start(lambda index: seeding.generator(seed, seeding.Stream.ENV, index))
        return envs

    return vector


def random_actions(env, steps):
    space = gym.vector.utils.batch_space(gym.make(env).action_space, 3)
    space.seed(0)
    return [space.sample() for _ in range(steps)]


def columns(step):
    last = step.endings.observations["vector"] if step.endings else []
    return [step.observations["vector"], step.rewards, step.terminated, step.truncated, *last]


@pytest.mark.parametrize("env", LOCOMOTION)
def test_locomotion_equals_gymnasiums_bit_for_bit(vector, env):
    batched = vector(env, max_episode_steps=90, num_cpus_per_learner=2)
    separate = vector(env, max_episode_steps=90, gym_env_vectorize_mode="sync")
    assert (batched.kind, separate.kind) == ("batched", "separate")
    np.testing.assert_array_equal(batched.first["vector"], separate.first["vector"])
    falls = 0
    for actions in random_actions(env, 200):
        found, expected = batched.step(actions), separate.step(actions)
        for one, other in zip(columns(found), columns(expected), strict=True):
            np.testing.assert_array_equal(one, other, strict=True)
        falls += expected.terminated.sum()
    assert bool(falls) == (env not in NEVER_FALL)


@pytest.mark.parametrize("env", CLASSIC)
def test_classic_control_equals_gymnasiums_in_any_state(vector, env):
    """One step at a time, since Acrobot is chaotic and would magnify a difference in rounding."""
    simulations, real = vector(env).simulations, gym.make(env).unwrapped
    low, high = STATE_BOUNDS[env]
    rng, endings = np.random.default_rng(0), 0
    for actions in random_actions(env, 300):
        states = simulations.state["rows"][:] = rng.uniform(low, high, (3, len(low)))
        for state, action, *found in zip(states, actions, *simulations.step(actions), strict=True):
            real.state, real.steps_beyond_terminated = state, None
            expected = real.step(action)[:3]
            for one, other in zip(found, expected, strict=True):
                np.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-6)
            endings += expected[2]
    assert bool(endings) == (env != "Pendulum-v1")


@pytest.mark.parametrize("env", CLASSIC)
def test_classic_control_has_gymnasiums_starts_and_time_limit(vector, env):
    modes = ("auto", "sync")
    batched, separate = (vector(env, max_episode_steps=7, gym_env_vectorize_mode=m) for m in modes)
    for actions in random_actions(env, 30):
        pairs = zip(columns(batched.step(actions)), columns(separate.step(actions)), strict=True)
        for one, other in pairs:
            np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize("env", CLASSIC + LOCOMOTION)
def test_a_snapshot_continues_the_episodes(vector, env):
    first, second = (vector(env, seed, max_episode_steps=25) for seed in (0, 1))
    actions = random_actions(env, 40)
    for each in actions:
        last = first.step(each)
    observations, continued = second.restore(first.snapshot())
    assert continued.all()
    np.testing.assert_array_equal(observations["vector"], last.observations["vector"])
    for each in actions:
        np.testing.assert_equal(columns(second.step(each)), columns(first.step(each)))


@pytest.mark.parametrize("env", CLASSIC)
def test_the_tensor_form_equals_numpys_and_starts_as_gymnasium_does(vector, env):
    equations, (low, high) = vector(env).simulations._equations, STATE_BOUNDS[env]
    states = np.random.default_rng(0).uniform(low, high, (300, len(low)))
    actions = np.concatenate(random_actions(env, 100))
    found = equations.step(torch.tensor(states), torch.tensor(actions), None)
    for one, other in zip(found, equations.step(states, actions, None), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)
    starts = equations.observe(equations.reset(Random(fold_in(0, torch.arange(500)))))
    assert_same_starts(starts.numpy(), env)


def assert_same_starts(found, env):
    real = gym.make(env)
    expected = np.float32([real.reset(seed=seed)[0] for seed in range(len(found))])
    assert stats.ks_2samp(found, expected).pvalue.min() > 1e-3 / found.shape[1]


@pytest.mark.parametrize("env", LOCOMOTION)
def test_many_envs_are_reset_in_one_call_and_resume(vector, env):
    first, second = (vector(env, seed, count=128, max_episode_steps=2) for seed in (0, 1))
    actions = np.zeros((128, *gym.make(env).action_space.shape), np.float32)
    first.step(actions)
    second.restore(first.snapshot())
    step = first.step(actions)
    np.testing.assert_equal(columns(second.step(actions)), columns(step))
    assert_same_starts(step.observations["vector"], env)
    assert (step.observations["vector"] != first.first["vector"]).any(1).all()

    real, simulations = gym.make(env).unwrapped, first.simulations
    real.reset()
    real.set_state(simulations._qpos[5], simulations._qvel[5])
    found = (column[5] for column in simulations.step(actions))
    for one, other in zip(found, real.step(actions[5])[:3], strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


def test_another_envs_snapshot_restarts_the_episodes(vector):
    assert not vector("Walker2d-v5").restore(vector("HalfCheetah-v5").snapshot())[1].any()


@pytest.mark.parametrize(
    "changes",
    [
        {"env_config": {"g": 1.0}},
        {"wrappers": [tiny_envs.Negate]},
        {"frame_skip": 2},
        {"noop_max": 2},
        {"info_metrics": ["cost"]},
        {"tasks": [{"name": "short", "max_episode_steps": 5}]},
        {"batch_mode": "complete_episodes"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_an_env_that_a_setting_changes_is_gymnasiums_own(vector, changes):
    assert vector("Pendulum-v1", **changes).kind == "separate"


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_a_checkpoint_of_gymnasiums_envs_resumes_on_them(build, tmp_path, caplog, mode):
    unbroken = build(env="CartPole-v1", gym_env_vectorize_mode=mode)
    unbroken.train()
    resumed = build(unbroken.save_to_path(tmp_path / "first"), gym_env_vectorize_mode="auto")
    resumed.train()
    again = build(resumed.save_to_path(tmp_path / "second"))
    for algorithm in (unbroken, unbroken, again):
        algorithm.train()
    assert same_weights(weights_of(again), weights_of(unbroken))
    assert "restart" not in caplog.text
