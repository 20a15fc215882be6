"""Sampling while learning, and runners that are slower than the others."""

import os
import signal

import numpy as np
import pytest
import ray
import torch

import agent_envs
from helpers import ENVS, LSTM, same_weights
from loops import Recording, learning, rng
from rollcast import InputError

OVERLAP = {"num_env_runners": 1, "sample_while_learning": True}
KINDS = {
    "batched": {"env": "Pendulum-v1", "normalize_observations": True, "normalizer_warmup_steps": 8},
    "replayed": {"gym_env_vectorize_mode": "sync", "model": LSTM},
    "self-play": {
        **agent_envs.SMALL,
        "env": agent_envs.named("Nim"),
        "self_play": {"snapshot_interval": 2},
    },
}


def test_each_batch_is_sampled_once_with_the_weights_from_before_the_last_update(build):
    algorithm = build(**OVERLAP)
    runners, requests, weights = algorithm._driver.runners, [], []
    start = runners._start_sampling
    runners._start_sampling = lambda request, **k: requests.append(request) or start(request, **k)
    for _ in range(3):
        weights.append(algorithm._driver.state.weights()["default_policy"])
        algorithm.train()
        algorithm.get_state()  # which must not disturb the batch under way
    assert [request.iteration for request in requests] == [0, 1, 2, 3]
    for request, expected in zip(requests, [weights[0], *weights], strict=True):
        assert same_weights(request.weights["default_policy"].network, expected)
    assert not same_weights(weights[1], weights[2])


@pytest.mark.parametrize(
    "kind", ["batched", *(pytest.param(k, marks=pytest.mark.slow) for k in list(KINDS)[1:])]
)
def test_a_resume_is_exact_whatever_happens_between_iterations(build, tmp_path, kind):
    unbroken = build(**OVERLAP, **KINDS[kind])
    for _ in range(2):
        unbroken.train()
    resumed = build(unbroken.save_to_path(tmp_path))
    for _ in range(3):
        unbroken.train()
        resumed.train()
        resumed.env_runner_group.foreach_env_runner(lambda _: None)  # takes the next batch back
    np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())


def test_a_runner_that_dies_during_the_update_is_replaced_once(build, tmp_path):
    algorithm = build(**OVERLAP, env=f"{ENVS}:Sleepy", env_config={"seconds": 0.002})
    pid = ray.get(algorithm._driver.runners.group.members[0].apply.remote(lambda _: os.getpid()))
    algorithm.train()
    os.kill(pid, signal.SIGKILL)
    algorithm.save_to_path(tmp_path)
    result = [algorithm.train() for _ in range(2)][-1]
    assert result["fault_tolerance"]["num_remote_worker_restarts"] == 1
    assert result["env_runners"]["num_env_steps_sampled_lifetime"] == 3 * 128


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", f"{ENVS}:Locks"])
def test_the_runners_log_probabilities_are_the_learners_for_equal_weights(env):
    trainer, rollout = learning(Recording, env=env, **OVERLAP)
    trainer.learn(rollout, 0, rng())
    first = trainer.objective.batches[0]
    torch.testing.assert_close(first["action_logp"], first["proximal_logp"])


def test_the_loss_clips_around_the_learners_policy_and_weighs_by_the_runners():
    trainer, rollout = learning(Recording, **OVERLAP, lr=0)
    rollout.columns["action_logp"] += np.float32(np.log(4))  # as if each action had been likelier
    metrics = trainer.learn(rollout, 0, rng())
    batch = trainer.objective.batches[0]
    assert metrics["clip_fraction"] == 0
    expected = -batch["advantages"].mean() / 4
    assert trainer.losses(batch)["policy_loss"].item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
def test_a_straggler_is_pointed_out_and_can_be_preempted(build, caplog):
    slow = {"env": f"{ENVS}:Sleepy", "env_config": {"seconds": 0.02, "only_worker": 2}}
    algorithm = build(**slow, num_env_runners=2, num_envs_per_env_runner=2)

    def steps():
        return algorithm.train()["env_runners"]["num_env_steps_sampled"]

    assert [steps() for _ in range(5)] == [128] * 5
    assert "Env runner 2 takes" in caplog.text
    algorithm.reconfigure(algorithm.config.settings().replace(preempt_stragglers_after=3))
    assert steps() == 128  # the median time is not known yet
    assert 2 <= steps() < 128
    assert "its rollout was cut short" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preempt_stragglers_after": 2, "num_env_runners": 1}, "fewer than 2 runners"),
        (
            {
                "preempt_stragglers_after": 2,
                "num_env_runners": 2,
                "batch_mode": "complete_episodes",
            },
            "cuts episodes",
        ),
        (
            {"preempt_stragglers_after": 2, "num_env_runners": 2, "curiosity": {"weight": 1}},
            "needs whole rollouts",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(build, changes, message):
    with pytest.raises(InputError, match=message):
        build(**changes)
