import numpy as np
import pytest
import torch

import tiny_envs
from helpers import python, same_weights, weights_of
from rollcast import InputError, NonFiniteError

FAST = {"lr": 3e-3, "train_batch_size_per_learner": 256, "num_epochs": 4}


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("discrete", {}),
        ("discrete", {"vf_share_layers": True, "fcnet_activation": "relu"}),
        ("multi_discrete", {}),
        ("multi_binary", {}),
        ("box", {}),
        pytest.param("box", {"free_log_std": False}, marks=pytest.mark.slow),
        pytest.param("box", {"squash_actions": True}, marks=pytest.mark.slow),
        ("box", {"squash_actions": True, "free_log_std": False}),
    ],
)
def test_each_kind_of_action_is_learned(build, kind, model):
    # A scale that depends on the state shrinks within a few updates, and then needs small steps.
    rate = {} if model.get("free_log_std", True) else {"lr": [[0, 1e-3], [4096, 1e-5]]}
    algorithm = build(env=tiny_envs.Match, env_config={"kind": kind}, model=model, **FAST | rate)
    for _ in range(40 if kind == "box" else 8):
        algorithm.train()
    space, answers = tiny_envs.Match.SPACES[kind]
    actions = [algorithm.compute_single_action(cue) for cue in (0, 1)]
    assert all(space.contains(action) for action in actions)
    np.testing.assert_allclose(actions, answers, atol=0.5 if kind == "box" else 0)


def test_a_nested_observation_is_learned(build):
    algorithm = build(env=tiny_envs.Nested, normalize_observations=True, **FAST)
    for _ in range(10):
        algorithm.train()
    assert algorithm.evaluate()["env_runners"]["episode_return_min"] == 1


@pytest.mark.parametrize(
    ("ending", "value"),
    [({"env_config": {"visible": False, "length": 1}}, 1), ({"max_episode_steps": 1}, 2)],
)
def test_the_critic_tells_a_termination_from_a_time_limit(build, ending, value):
    changes = {"env_config": {"visible": False}, **ending, **FAST}
    algorithm = build(env=tiny_envs.Counter, gamma=0.5, **changes)
    for _ in range(15):
        algorithm.train()
    _, _, extra = algorithm.compute_single_action([0], full_fetch=True)
    assert extra["vf_preds"] == pytest.approx(value, abs=0.05)


def test_results_use_rllibs_keys_and_the_envs_own_rewards(build):
    algorithm = build(
        env=tiny_envs.Counter,
        env_config={"length": 4, "reward": 3.0},
        reward_scale=0.1,
        normalize_rewards=True,
        lr=[[0, 1e-3], [256, 0]],
        evaluation_interval=2,
        evaluation_config={"env_config": {"length": 6}},
    )
    first, second = algorithm.train(), algorithm.train()
    assert "evaluation" not in first
    assert second["evaluation"]["env_runners"]["episode_return_mean"] == 18
    assert second["env_runners"] == {
        **{f"episode_return_{name}": 12 for name in ("mean", "median", "min", "max")},
        "episode_len_mean": 4,
        "num_episodes": 32,
        "num_episodes_lifetime": 64,
        "num_env_steps_sampled": 128,
        "num_env_steps_sampled_lifetime": 256,
    }
    learner = second["learners"]["default_policy"]
    assert learner["default_optimizer_learning_rate"] == 5e-4
    assert learner["total_loss"] == pytest.approx(learner["policy_loss"] + learner["vf_loss"] / 2)
    assert {"entropy", "mean_kl_loss", "clip_fraction", "vf_explained_var"} <= learner.keys()
    assert all(seconds > 0 for seconds in second["timers"].values())


def test_a_seed_repeats_a_run_whatever_else_happens(build):
    plain, disturbed, other = build(), build(evaluation_interval=1), build(seed=1)
    for _ in range(3):
        torch.rand(3)
        disturbed.compute_single_action(np.zeros(4), explore=True)
        for algorithm in (plain, disturbed, other):
            algorithm.train()
    assert same_weights(weights_of(plain), weights_of(disturbed))
    assert not same_weights(weights_of(plain), weights_of(other))


def test_warm_up_seeds_the_statistics_and_evaluation_leaves_them(build):
    changes = {"normalize_observations": True, "normalizer_warmup_steps": 400}
    algorithm = build(env=tiny_envs.Noise, max_episode_steps=10, **changes)
    steps = [algorithm.train()["env_runners"]["num_env_steps_sampled"] for _ in range(2)]
    algorithm.evaluate()
    moments = algorithm.get_state()["policy"]["normalizers"]["observations"]
    assert (steps, moments["count"]) == ([528, 128], 656)
    assert [moments["mean"].item(), moments["variance"].item()] == pytest.approx([100, 25], abs=3)


@pytest.mark.parametrize(
    ("fault", "after", "message"),
    [
        ("nan", 40, "Faulty` gave a NaN or infinite observation .env 0"),
        ("nan", 64, "Faulty` gave a NaN or infinite observation"),  # the rollout's very last
        ("inf", 40, "Faulty` gave a NaN or infinite reward"),
        ("huge", 40, "The loss `.*` became"),
    ],
)
def test_what_is_not_finite_stops_training_with_the_weights_intact(build, fault, after, message):
    algorithm = build(env=tiny_envs.Faulty, env_config={"fault": fault, "after": after})
    algorithm.train()
    before = weights_of(algorithm)
    with pytest.raises(NonFiniteError, match=message):
        algorithm.train()
    assert same_weights(weights_of(algorithm), before)


def test_an_evaluation_env_that_does_not_fit_is_refused_at_the_start(build):
    with pytest.raises(InputError, match="evaluation env has the `action_space`"):
        build(
            env=tiny_envs.Match,
            evaluation_interval=50,
            evaluation_config={"env_config": {"kind": "box"}},
        )


def test_set_weights_reaches_the_learner(build):
    source, target = build(seed=1), build(lr=0)
    target.set_weights(source.get_weights())
    target.train()
    assert same_weights(weights_of(target), weights_of(source))


def test_one_process_starts_nothing_and_leaves_nothing(tmp_path):
    code = """
import psutil, ray, torch
from rollcast.algorithms import PPO, PPOConfig
before = torch.get_num_threads(), torch.get_rng_state().tolist()
algorithm = PPOConfig().environment("CartPole-v1").debugging(seed=0).build_algo()
algorithm.train(), algorithm.evaluate()
PPO.from_state(algorithm.get_state()).train()
assert not ray.is_initialized() and not psutil.Process().children()
assert before == (torch.get_num_threads(), torch.get_rng_state().tolist())
assert not torch.are_deterministic_algorithms_enabled()
"""
    python(code, cwd=tmp_path, env={"HOME": str(tmp_path)})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("desired_kl", "change"), [(10, 1.5), (1e-12, 1 / 1.5)])
def test_the_learning_rate_adapts_to_the_kl_and_resumes(build, tmp_path, desired_kl, change):
    def rate(algorithm):
        return algorithm.train()["learners"]["default_policy"]["default_optimizer_learning_rate"]

    algorithm = build(lr=1e-3, desired_kl=desired_kl)
    assert [rate(algorithm), rate(algorithm)] == pytest.approx([1e-3, 1e-3 * change])
    resumed, plain = build(algorithm.save_to_path(tmp_path)), build(tmp_path, desired_kl=None)
    assert rate(resumed) == rate(algorithm) == pytest.approx(1e-3 * change**2)
    assert rate(plain) == 1e-3
    assert same_weights(weights_of(resumed), weights_of(algorithm))
    assert not same_weights(weights_of(plain), weights_of(algorithm))
