"""Rollouts of envs that are pure tensor functions."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import rollcast
from fake_gpu import FakeGpu
from helpers import LSTM, same_weights, settings, weights_of
from rollcast.algorithms.on_policy.state import OnPolicyState
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.collect.tensor_collector import TensorCollector
from rollcast.envs.factory import make_vector_env
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError, NonFiniteError
from rollcast.preprocessing.features import index_features
from tensor_envs import Broken, Count, Mixed

MEMORY = {"model": LSTM, "frame_stack": 2, "normalize_observations": True}


def collector_of(columns=(), **changes):
    given = settings(**{"num_envs_per_env_runner": 8} | changes)
    state = OnPolicyState(given, EnvRecipe, PPOObjective)
    recipe = state.sampling.recipe.with_info_columns(columns)
    envs = make_vector_env(recipe, given, state.spec, 0)
    collector = TensorCollector(envs, state.actor, given, recipe, 0)
    collector.start(0, 0)
    return collector


def test_rows_endings_and_last_observations():
    rollout, stats = collector_of(env=Count, columns=["cost"]).collect(13)
    rollout = rollout.on_host()
    (count, goal), columns = np.moveaxis(rollout.obs["vector"], -1, 0), rollout.columns
    np.testing.assert_array_equal(columns["rewards"], count + 1)
    np.testing.assert_array_equal(columns["cost"], 9 - count)
    np.testing.assert_array_equal(columns["terminateds"], count + 1 == goal)
    np.testing.assert_array_equal(columns["truncateds"], count == 3)
    ended = columns["terminateds"] | columns["truncateds"]
    np.testing.assert_array_equal(count[1:], (count[:-1] + 1) * ~ended[:-1])
    has_tail = columns["tail"] >= 0
    np.testing.assert_array_equal(has_tail, ended | (np.arange(13) == 12)[:, None])
    following = np.stack([count + 1, goal], -1)[has_tail]
    np.testing.assert_array_equal(rollout.tail_obs["vector"][columns["tail"][has_tail]], following)
    assert (stats.env_steps, len(stats.episodes), set(goal.flat)) == (
        104,
        ended.sum(),
        {2, 3, 4, 5},
    )


@pytest.mark.parametrize(
    ("how", "expected"),
    [("sum", [17, 24, 30]), ("mean", [8.5, 8, 7.5]), ("min", [8, 7, 6]), ("max", [9, 9, 9])],
)
def test_episodes_span_rollouts(how, expected):
    collector = collector_of(env=Count, info_metrics={"cost": how})
    episodes = [each for _ in range(5) for _, each in collector.collect(3)[1].episodes]
    found = {(each.length, each.episode_return, each.info[f"cost/{how}"]) for each in episodes}
    assert found == set(zip([2, 3, 4], [3, 6, 10], expected, strict=True))


def test_only_the_reported_episodes_reach_the_host():
    whole = collector_of(env=Count).collect(12)[1]
    latest = collector_of(env=Count, metrics_num_episodes_for_smoothing=5).collect(12)[1]
    assert latest.episodes == whole.episodes[-5:]
    assert latest.earlier_episodes == len(whole.episodes) - 5


def test_the_statistics_of_the_normalisers():
    normalized = {"normalize_observations": True, "normalize_rewards": True, "gamma": 0.5}
    rollout, stats = collector_of(env=Count, reward_scale=2, **normalized).collect(
        9, keeps_raw=True
    )
    rows, own = rollout.obs["raw_vector"].flatten(0, 1).numpy(), stats.policies["default_policy"]
    np.testing.assert_allclose(own.observations.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(own.observations.variance, rows.var(0), rtol=1e-5)
    returns = 2 * np.array([1, 2.5, 4.25, 6.125])[rows[:, 0].astype(int)]
    assert (own.returns.mean, own.returns.variance) == pytest.approx(
        (returns.mean(), returns.var())
    )


def test_it_acts_as_the_numpy_actor_does():
    collector = collector_of(env=Mixed, columns=["illegal"], **MEMORY)
    assert not collector.collect(7)[0].columns["illegal"].any()
    carried, actor = collector.carried, collector.actor.actor
    given = (carried["observations"], carried["memory"], carried["reward"])
    noise = actor.head.noise(np.random.default_rng(0), (8,))
    with torch.no_grad():
        found = collector.actor.step(*given, torch.tensor(noise).float())
    arrays = [{k: v.numpy() for k, v in each.items()} for each in given[:2]]
    expected = actor.step(*arrays, given[2].numpy(), noise)
    found = found._replace(env_actions=collector.actor.joined(found.env_actions))
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


def test_an_env_does_not_depend_on_how_many_there_are():
    few, many = (collector_of(env=Mixed, num_envs_per_env_runner=n).collect(9)[0] for n in (3, 8))
    for name, part in index_features(many.obs, np.s_[:, :3]).items():
        torch.testing.assert_close(part, few.obs[name])


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("reward", NonFiniteError, r"NaN or infinite reward \(env 0\)"),
        ("observation", NonFiniteError, "NaN or infinite observation"),
        ("state", InputError, r"state of torch.float32 \[8, 2\] into one of torch.float64"),
        ("scalar", InputError, r"rewards of .* tensor of shape \[8\], not float"),
        ("gymnasium", InputError, "should return the state, the rewards, `terminated`"),
    ],
)
def test_an_envs_fault_is_named(fault, error, message):
    with pytest.raises(error, match=message):
        collector_of(env=Broken, env_config={"fault": fault}).collect(6)


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"num_envs_per_env_runner": 127}, "batched"),
        ({"num_envs_per_env_runner": 128}, "tensor"),
        ({"gym_env_vectorize_mode": "tensor"}, "tensor"),
        ({"env": Count}, "tensor"),
        ({"env": Count, "frame_skip": 2}, "separate"),
        ({"env": Count, "gym_env_vectorize_mode": "sync"}, "separate"),
    ],
)
def test_which_envs_step_as_tensors(build, changes, kind):
    algorithm = build(train_batch_size_per_learner=256, **changes)
    assert algorithm._driver.runners.group[0].collector.envs.kind == kind
    assert algorithm.train()["learners"]["default_policy"]["num_updates"] == 8


@pytest.mark.parametrize("changes", [{"env": "Taxi-v3"}, {"frame_skip": 2}])
def test_a_tensor_form_that_cannot_be_had_is_refused(build, changes):
    with pytest.raises(InputError, match="`gym_env_vectorize_mode` cannot be tensor"):
        build(gym_env_vectorize_mode="tensor", **changes)


def test_a_resume_is_exact_and_the_policy_plays_one_copy(build, tmp_path, caplog):
    unbroken = build(env=Mixed, normalize_rewards=True, **MEMORY)
    unbroken.train()
    checkpoint = unbroken.save_to_path(tmp_path / "checkpoint")
    resumed = build(checkpoint)
    results = [each.train()["env_runners"] for each in (unbroken, resumed)]
    assert same_weights(weights_of(resumed), weights_of(unbroken))
    assert results[0] == results[1]
    assert "restart" not in caplog.text
    assert max(rollcast.evaluate(checkpoint, episodes=3)["lengths"]) == 5


def test_episodes_go_on_in_the_kind_of_envs_that_saved_them(build, tmp_path, caplog):
    unbroken = build(gym_env_vectorize_mode="tensor")
    unbroken.train()
    resumed = build(unbroken.save_to_path(tmp_path), gym_env_vectorize_mode="auto")
    unbroken.train(), resumed.train()
    assert same_weights(weights_of(resumed), weights_of(unbroken))


def test_on_a_gpu_nothing_grows_with_the_number_of_envs(build):
    def counted(count):
        sizes = {"train_batch_size_per_learner": 4 * count, "minibatch_size": 2 * count}
        gpus = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1}
        algorithm = build(env=Count, num_envs_per_env_runner=count, **sizes, **gpus)
        for _ in range(4):
            algorithm.train()
        with gpu.counting() as counts:
            algorithm.train()
        return counts

    with FakeGpu() as gpu:
        few, many = counted(128), counted(1024)
    names = ("uploaded_bytes", "downloaded_bytes", "waits", "launches", "replays", "python_calls")
    assert {name: getattr(many, name) for name in names} == {n: getattr(few, n) for n in names}
    assert few.waits <= 8, few.where


@pytest.mark.slow
def test_a_compiled_rollout_equals_the_plain_one():
    plain, compiled = (collector_of(env=Mixed, compile=c, **MEMORY) for c in (False, True))
    for _ in range(2):
        pairs = [tree_leaves(vars(each.collect(6)[0])) for each in (plain, compiled)]
        for one, other in zip(*pairs, strict=True):
            torch.testing.assert_close(one, other, atol=1e-4, rtol=1e-4)


def test_compile_refuses_an_env_that_reads_a_value():
    with pytest.raises(InputError, match=r"with the policy cannot be compiled"):
        collector_of(env=Broken, env_config={"fault": "reads"}, compile=True).collect(2)
