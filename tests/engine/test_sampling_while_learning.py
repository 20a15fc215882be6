"""`sample_while_learning` in one process: the runner samples while the GPU works on the update."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch

from fake_gpu import FakeGpu
from helpers import LSTM, same_weights, weights_of
from rollcast.engine.learner import Learner
from rollcast.engine.runner import Runner
from rollcast.optim.waiting import Interlude

OVERLAP = {"sample_while_learning": True, "train_batch_size_per_learner": 32, "minibatch_size": 32}
ON_GPU = {**OVERLAP, "num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1}


class Noisy(gym.Wrapper):
    def __init__(self, breaks_at=None):
        super().__init__(gym.make("CartPole-v1"))
        self._steps, self._breaks_at = 0, breaks_at

    def step(self, action):
        self._steps += 1
        if self._steps == self._breaks_at:
            raise OSError("the simulator is gone")
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.random(), *rest


@pytest.fixture
def events(monkeypatch):
    """The requests that a runner gets, and the start and end of each update."""
    found, collect, update = [], Runner.collect, Learner.update

    def updating(*arguments):
        found.append("start")
        result = update(*arguments)
        found.append("end")
        return result

    def collecting(runner, request, *rest):
        found.append(request)
        return collect(runner, request, *rest)

    monkeypatch.setattr(Runner, "collect", collecting)
    monkeypatch.setattr(Learner, "update", updating)
    return found


@pytest.mark.parametrize(
    ("changes", "order"),
    [
        (ON_GPU, [0, "start", 1, "end", "start", 2, "end", "start", 3, "end"]),
        (OVERLAP, [0, "start", "end", 1, "start", "end", 2, "start", "end"]),
    ],
)
def test_each_batch_is_sampled_once_with_the_weights_from_before_the_last_update(
    build, events, changes, order
):
    with FakeGpu():
        algorithm, weights = build(**{"num_gpus_per_learner": 0} | changes), []
        for _ in range(3):
            weights.append(algorithm._driver.state.weights()["default_policy"])
            algorithm.train()
            algorithm.get_state()  # which must not disturb the batch
    assert [getattr(event, "iteration", event) for event in events] == order
    requests = [event for event in events if not isinstance(event, str)]
    for request, expected in zip(requests, [weights[0], *weights], strict=False):
        assert same_weights(request.weights["default_policy"].network, expected)
    assert not same_weights(weights[1], weights[2])


def test_results_do_not_depend_on_when_a_batch_is_sampled(build, tmp_path):
    with FakeGpu():
        unbroken = build(**ON_GPU, env=Noisy, model=LSTM, normalize_observations=True)
        unbroken.train()
        resumed = build(unbroken.save_to_path(tmp_path))
        for _ in range(2):
            unbroken.train()
            resumed.train()
            resumed.env_runner_group.foreach_env_runner(lambda _: None)  # takes the batch back
        assert same_weights(weights_of(resumed), weights_of(unbroken))


@pytest.mark.parametrize("name", ["PPO", pytest.param("SAC", marks=pytest.mark.slow)])
def test_sampling_neither_waits_for_the_update_nor_has_its_precision(
    build, small, monkeypatch, name
):
    collect, unfinished = Runner.collect, []

    def collecting(*arguments):
        assert torch.backends.cuda.matmul.fp32_precision != "tf32"
        result, stream = collect(*arguments), gpu.default_stream
        unfinished.append(stream.clock[stream] - gpu.host_clock[stream])
        return result

    with FakeGpu() as gpu:
        own = {key: value for key, value in ON_GPU.items() if "batch" not in key}
        algorithm = build(**ON_GPU) if name == "PPO" else small(name, **own)
        algorithm.train()
        monkeypatch.setattr(Runner, "collect", collecting)
        algorithm.train()
    assert min(unfinished) > 2  # of the learner's launches


def test_an_envs_error_is_raised_for_its_own_batch_and_the_update_stands(build):
    with FakeGpu():
        algorithm = build(**ON_GPU, env=lambda: Noisy(breaks_at=10))
        assert algorithm.train()["training_iteration"] == 1
        with pytest.raises(Exception, match="the simulator is gone"):
            algorithm.train()


def test_the_runner_takes_no_random_numbers_from_the_update():
    state = torch.get_rng_state()
    with Interlude(torch.device("cpu")).running():
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_a_local_runner_samples_while_a_remote_learner_updates(build):
    here, apart = build(**OVERLAP), build(**OVERLAP, num_learners=1)
    for _ in range(3):
        here.train()
        apart.train()
        assert apart._driver.runners._ahead
    assert same_weights(weights_of(here), weights_of(apart))
