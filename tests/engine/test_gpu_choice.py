"""`auto` takes a GPU where that is faster, says so, and a resume keeps to the choice."""

import math

import numpy as np
import pytest
import ray
import torch

from fake_gpu import FakeGpu
from helpers import SMALL, settings
from rollcast import InputError, registry
from rollcast.algorithms import PPO
from rollcast.distributed.gpu_shares import share_out
from rollcast.distributed.placement import Placement
from rollcast.engine import gpu_choice
from rollcast.engine.driver import Driver
from rollcast.engine.gpu_choice import GpuGain
from rollcast.engine.workers import Workers
from rollcast.experiment import resolve
from rollcast.storage.runs import RunFolder
from rollcast.sweep.controller import SweepController
from rollcast.sweep.launchers import on_tune

LARGE = {"model": {"fcnet_hiddens": [512, 512]}, "num_epochs": 1, "compile": False}
PIXELS, SIMULATOR = GpuGain(20, True), GpuGain(20, True, True)
ON_A_GPU_ONLY = GpuGain(math.inf, True, True, True)


@pytest.fixture
def told(monkeypatch):
    lines = []
    monkeypatch.setattr(gpu_choice.notices, "warning", lambda text, *a: lines.append(text % a))
    return lines


def devices(algorithm):
    driver = algorithm._driver
    return driver.learners.group[0]._device.type, driver.runners.group[0]._device.type


@pytest.mark.parametrize(
    ("name", "config", "wanted"),
    [
        ("PPO", {"env": "CartPole-v1"}, (False, False)),
        ("PPO", {"env": "HalfCheetah-v5"}, (False, False)),
        ("PPO", {"env": "CartPole-v1", "num_gpus_per_learner": 1}, (True, False)),
        ("PPO", {"env": "CartPole-v1", "num_envs_per_env_runner": 128}, (True, True)),
        ("PPO", {"env": "ALE/Pong-v5"}, (True, True)),
        ("PPO", {"env": "ALE/Pong-v5", "num_env_runners": 2}, (True, False)),
        ("PPO", {"env": "ALE/Pong-v5", "num_gpus_per_env_runner": 0}, (True, False)),
        ("PPO", {"env": "ALE/Pong-v5", "num_gpus_per_learner": 0}, (False, False)),
        ("SAC", {"env": "Pendulum-v1"}, (True, False)),
    ],
)
def test_the_rule_follows_what_gained_on_an_h100(name, config, wanted):
    description = registry.describe(name)
    driver = Driver(description, description.settings_class.parse(config))
    assert GpuGain.of(driver.state).wanted(driver.settings) == wanted


@pytest.mark.parametrize("name", ["IQL", "DT"])
def test_learning_from_a_dataset_gains_at_the_defaults(name, tmp_path):
    rows = 400
    steps = {"obs": np.zeros((rows, 3)), "actions": np.linspace(-2, 2, rows)[:, None]}
    ends = {"terminateds": np.arange(rows) % 100 == 99, "rewards": np.ones(rows)}
    np.savez(tmp_path / "steps.npz", **steps, **ends)
    config = {"env": "Pendulum-v1", "input_config": {"paths": [str(tmp_path / "steps.npz")]}}
    description = registry.describe(name)
    assert GpuGain.of(
        Driver(description, description.settings_class.parse(config)).state
    ).is_worthwhile


def test_a_run_takes_the_gpu_loses_it_and_returns_to_it(build, told, tmp_path):
    with FakeGpu():
        first = build(**LARGE)
        first.train()
        first.train()
        assert devices(first) == ("cuda", "cpu")
        first.save_to_path(tmp_path / "gpu")
    assert told == ["Learning on the GPU. For the CPU, set `num_gpus_per_learner: 0`."]

    without = build(tmp_path / "gpu")
    without.train()
    assert devices(without) == ("cpu", "cpu")
    assert len(told) == 2
    assert "lost its GPU" in told[1]
    without.save_to_path(tmp_path / "cpu")
    with FakeGpu():
        assert devices(build(tmp_path / "cpu")) == ("cuda", "cpu")


@pytest.mark.parametrize("began_with", ["auto", 0])
def test_a_run_that_began_on_a_cpu_resumes_there_exactly(build, told, tmp_path, began_with):
    whole = build(**LARGE, num_gpus_per_learner=began_with)
    whole.train()
    saved = whole.save_to_path(tmp_path)
    expected = whole.train()["learners"]
    with FakeGpu():
        resumed = build(**LARGE)
        assert devices(resumed) == ("cuda", "cpu")
        resumed.restore_from_path(saved)
        assert devices(resumed) == ("cpu", "cpu")
        assert resumed.train()["learners"] == expected
        assert resumed.env_runner is resumed._driver.runners.group[0]
        assert devices(build(saved, num_gpus_per_learner=1)) == ("cuda", "cpu")
    assert len(told) == 1
    assert "the run began there" in told[0]


def test_the_choice_outlasts_a_change_of_settings():
    with FakeGpu():
        driver = Driver(PPO.description, settings(**LARGE))
        driver.start(Workers())
        driver.reconfigure(settings(**LARGE, lr=0.1))
        assert driver.learners.group[0]._settings.gpus.learner == 1
        assert driver.to_checkpoint().settings["num_gpus_per_learner"] == "auto"


def test_a_gpu_that_torch_cannot_use_is_named(build, told, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_choice, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    build(**LARGE).train()
    assert not told
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    build(**LARGE).train()
    assert told == [f"Training on the CPU, as torch {torch.__version__} cannot use the GPU here."]


NODE = [{"CPU": 16, "GPU": 1}]


@pytest.mark.parametrize(
    ("changes", "gain", "nodes", "trials", "shares"),
    [
        ({}, PIXELS, NODE, 1, (1, 1)),
        ({}, PIXELS, NODE, 3, (0.333, 0.333)),
        ({}, PIXELS, NODE, 100, (0.25, 0.25)),
        ({}, PIXELS, [{"CPU": 16, "GPU": 4}], 8, (0.5, 0.5)),
        ({}, GpuGain(4), NODE, 2, (0.5, 0)),
        ({}, GpuGain(4), NODE, 100, (0, 0)),  # 16 cores are faster
        ({}, GpuGain(1), NODE, 1, (0, 0)),
        ({"num_env_runners": 3}, PIXELS, NODE, 1, (1, 0)),
        ({"num_env_runners": 3}, SIMULATOR, NODE, 1, (0.25, 0.25)),
        ({"num_env_runners": 3}, SIMULATOR, [{"CPU": 8}, {"CPU": 2, "GPU": 1}], 1, (1, 0)),
        ({"num_env_runners": 2, "num_gpus_per_env_runner": 0.5}, PIXELS, NODE, 1, (0, 0.5)),
        ({"num_learners": 2}, PIXELS, NODE, 1, (0, 0)),
        ({"num_learners": 2}, PIXELS, NODE * 2, 9, (1, 0)),
        ({"num_learners": 2, "num_env_runners": 2}, SIMULATOR, NODE * 3, 1, (1, 0.5)),
        ({"num_learners": 2, "num_env_runners": 2}, SIMULATOR, NODE * 2, 1, (0.51, 0.245)),
        ({"num_cpus_per_learner": 8}, PIXELS, [{"CPU": 8}, {"CPU": 4, "GPU": 1}], 1, (0, 0)),
        ({"num_gpus_per_learner": 0}, ON_A_GPU_ONLY, NODE, 100, (0, 0.25)),
    ],
)
def test_trials_and_workers_share_a_clusters_gpus(changes, gain, nodes, trials, shares):
    given = settings(**changes)
    chosen = given.with_gpus(share_out(given, gain, nodes, trials))
    assert chosen.gpus == shares
    Placement.of(chosen).check_fits(nodes)


def test_runners_that_need_a_gpu_and_get_none_are_refused():
    given = settings(num_env_runners=2, num_gpus_per_learner=1)
    chosen = given.with_gpus(share_out(given, ON_A_GPU_ONLY, NODE))
    with pytest.raises(InputError, match="num_gpus_per_learner"):
        Placement.of(chosen).check_fits(NODE)


def test_a_sweep_reserves_shares_only_of_gpus_that_torch_can_use(
    cluster, study_of, tmp_path, monkeypatch
):
    config = LARGE | {"minibatch_size": 128, "train_batch_size_per_learner": 128}
    spec = study_of(env="CartPole-v1", config=config, seeds=[1, 2, 3, 4])
    run = RunFolder.create(tmp_path / "run", spec.as_yaml(), {})

    def reserved():
        on_tune.share_gpus(controller := SweepController(spec, run))
        return controller.next_request().bundles

    wide = SMALL | {"num_envs_per_env_runner": 128, "train_batch_size_per_learner": 256}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert reserved() == [{"CPU": 1, "GPU": 0}]
    assert PPO.default_resource_request(wide).bundles == [{"CPU": 1}]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert reserved() == [{"CPU": 1, "GPU": 0.5}]  # of the cluster's two
    assert PPO.default_resource_request(wide).bundles == [{"CPU": 1, "GPU": 0.25}]
    assert PPO.default_resource_request(SMALL).bundles == [{"CPU": 1}]


@pytest.mark.slow
def test_inside_ray_a_trial_takes_only_the_gpus_reserved_for_it(cluster):
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    @ray.remote
    def choose(given, gain):
        from unittest import mock

        from rollcast.distributed.workers import RayWorkers

        with mock.patch("rollcast.engine.workers.has_working_gpu", return_value=True):
            return RayWorkers().gpus(given, gain)

    assert ray.get(choose.remote(settings(), PIXELS)) == (0, 0)
    assert ray.get(choose.options(num_gpus=0.25).remote(settings(), PIXELS)) == (0.25, 0.25)
    for learner, shares in (({"CPU": 1}, (0, 0)), ({"CPU": 1, "GPU": 0.5}, (0.5, 0))):
        group = ray.util.placement_group([{"CPU": 1}, learner])
        inside = choose.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
        assert ray.get(inside.remote(settings(num_learners=1), PIXELS)) == shares
        ray.util.remove_placement_group(group)
    group = ray.util.placement_group([{"CPU": 1, "GPU": 0.5}])
    strategy = PlacementGroupSchedulingStrategy(group, 0)
    inside = choose.options(num_gpus=0.5, scheduling_strategy=strategy)
    assert ray.get(inside.remote(settings(), PIXELS)) == (0.5, 0.5)
    ray.util.remove_placement_group(group)


@pytest.mark.parametrize(("given", "share"), [({}, "auto"), ({"num_gpus": 0}, 0)])
def test_rllibs_num_gpus_of_0_keeps_a_run_on_the_cpu(given, share):
    config = PPO.get_default_config().environment("CartPole-v1").resources(**given)
    assert config.settings().num_gpus_per_learner == share
    file = {"run": "PPO", "env": "CartPole-v1", "stop": {"training_iteration": 1}, "config": given}
    assert resolve.load({"a": file}, {})[0].values["config"]["num_gpus_per_learner"] == share
