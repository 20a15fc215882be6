import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from ray import tune

import tiny_envs
from helpers import ENVS, SMALL, assert_acts_like, same_weights, settings, weights_of
from rollcast import InputError, Policy
from rollcast.algorithms import PPO, PPOConfig
from rollcast.distributed import ray_private, rendezvous, resources
from rollcast.distributed.actors import ActorGroup
from rollcast.distributed.placement import Placement
from rollcast.distributed.workers import places_of
from rollcast.nn import runtime
from rollcast.rllib.learner import RollcastLearner


def learner_weights(algorithm):
    results = algorithm.learner_group.foreach_learner(lambda learner: learner.module.get_state())
    return [result.get()["default_policy"] for result in results]


@pytest.mark.parametrize("over_tcp", [False, True])
def test_two_learners_take_the_step_of_one_on_the_joined_batch(build, monkeypatch, over_tcp):
    opened = []
    if over_tcp:  # as if they were on two nodes
        gather = ActorGroup.gather

        def with_two_nodes(self, calls):
            results = gather(self, calls)
            if isinstance(results[0], str):  # the nodes' ids
                return ["one", "another"]
            opened.extend(each for each in results[:1] if len(results) == 1 and not opened)
            return results

        monkeypatch.setattr(ActorGroup, "gather", with_two_nodes)
    # Three envs give the learners unequal shards. A large epsilon keeps Adam from hiding a
    # gradient of the wrong size.
    shared = {"num_envs_per_env_runner": 3, "adam_epsilon": 1.0, "lr": 0.1, "grad_clip": None}
    one = build(train_batch_size_per_learner=300, minibatch_size=300, **shared)
    two = build(train_batch_size_per_learner=150, minibatch_size=150, num_learners=2, **shared)
    start = weights_of(one)
    metrics = [algorithm.train()["learners"]["default_policy"] for algorithm in (one, two)]

    assert [host for host, _ in opened] == (["127.0.0.1"] if over_tcp else [])
    assert same_weights(*learner_weights(two))
    assert not same_weights(weights_of(one), start)
    torch.testing.assert_close(weights_of(two), weights_of(one), atol=1e-6, rtol=1e-5)
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-4, abs=1e-6)


def test_learners_agree_on_stopping_early_and_on_uneven_minibatches(build):
    algorithm = build(num_env_runners=1, num_learners=2, minibatch_size=50, target_kl=1e-12)
    for _ in range(3):
        assert algorithm.train()["learners"]["default_policy"]["num_updates"] == 3
    assert same_weights(*learner_weights(algorithm))


def test_statistics_are_merged_and_no_two_envs_share_a_stream(build):
    def log_observations(runner):
        return [env._observation["vector"].item() for env in runner.collector.envs.group.envs]

    seen = []
    for seed in (0, 1):
        algorithm = build(
            env=f"{ENVS}:Noise", seed=seed, num_env_runners=2, normalize_observations=True
        )
        seen += np.ravel(algorithm.env_runner_group.foreach_env_runner(log_observations)).tolist()
    assert len(set(seen)) == 16

    algorithm.train()
    merged = algorithm.get_state()["policy"]["normalizers"]["observations"]
    in_use = algorithm.env_runner_group.foreach_env_runner(
        lambda r: r.collector.actor.observation_stats
    )
    assert [(m.count, m.mean) for m in in_use] == [(128, merged["mean"])] * 2


@pytest.mark.parametrize("kind", ["dotted", "class", "gymnasium", "tune"])
def test_a_users_env_on_a_remote_runner(cluster, build, kind):
    class Local(tiny_envs.Counter):
        pass

    tune.register_env("by-tune", lambda config: Local(config["length"] * config.worker_index))
    gym.registry.pop("OnlyHere-v0", None)
    gym.register("OnlyHere-v0", Local)
    names = {"dotted": "tiny_envs.Counter", "gymnasium": "OnlyHere-v0", "tune": "by-tune"}
    algorithm = build(env=names.get(kind, Local), env_config={"length": 4}, num_env_runners=1)
    assert algorithm.train()["env_runners"]["episode_return_mean"] == 4


def test_a_remote_envs_exception_arrives_with_its_traceback(build):
    algorithm = build(env=f"{ENVS}:Faulty", env_config={"fault": "raise"}, num_env_runners=1)
    with pytest.raises(KeyError, match=r"(?s)tiny_envs.py.*in step.*the simulator broke"):
        algorithm.train()


def test_a_plain_tuner(cluster, tmp_path):
    config = PPOConfig().update_from_dict(SMALL).env_runners(num_env_runners=1)
    results = tune.Tuner(
        PPO,
        param_space=config.training(lr=tune.grid_search([0.0, 1e-3])),
        run_config=tune.RunConfig(storage_path=tmp_path, stop={"training_iteration": 2}, verbose=0),
    ).fit()
    assert results.num_errors == 0
    for result in results:
        learner = result.metrics["learners"]["default_policy"]
        assert learner["default_optimizer_learning_rate"] == result.config["lr"]
        assert_acts_like(Policy.load(result.checkpoint.path), result.checkpoint, np.ones(4))
    restored = PPO.from_checkpoint(results[0].checkpoint, num_env_runners=0)
    assert restored.train()["training_iteration"] == 3
    restored.stop()


@pytest.mark.parametrize(
    ("changes", "bundles"),
    [
        ({}, [(1, 0)]),
        ({"num_env_runners": 2}, [(0, 0), (1, 0), (1, 0)]),
        ({"num_env_runners": 1, "num_cpus_per_learner": 4}, [(3, 0), (1, 0)]),
        ({"num_gpus_per_learner": 0.25, "num_gpus_per_env_runner": 0.5}, [(1, 0.75)]),
        ({"num_env_runners": 1, "num_gpus_per_learner": 1}, [(0, 1), (1, 0)]),
        ({"num_learners": 2, "num_gpus_per_learner": 1}, [(0, 0), (1, 1), (1, 1)]),
        ({"num_learners": 1, "num_cpus_for_main_process": 2}, [(2, 0), (1, 0)]),
    ],
)
def test_what_a_trial_reserves(changes, bundles):
    assert [(b["CPU"], b["GPU"]) for b in Placement.of(settings(**changes)).bundles] == bundles


@pytest.mark.parametrize(
    ("changes", "nodes", "message"),
    [
        ({"num_env_runners": 3}, [{"CPU": 2}], "needs 3 CPUs.*has 2.*`num_env_runners`"),
        ({"num_gpus_per_learner": 0.5}, [{"CPU": 2}], "0.5 GPUs.*has 0.*`num_gpus_per_learner`"),
        ({"num_cpus_per_learner": 3}, [{"CPU": 2}, {"CPU": 2}], "more than one node"),
        ({"num_learners": 3, "num_gpus_per_learner": 0.6}, [{"CPU": 4, "GPU": 2}], "than one GPU"),
    ],
)
def test_a_trial_that_cannot_fit(changes, nodes, message):
    with pytest.raises(InputError, match=message):
        Placement.of(settings(**changes)).check_fits(nodes)


def test_a_running_cluster_that_is_too_small_refuses_at_once(cluster, build):
    assert not ray_private.cluster_can_grow()
    with pytest.raises(InputError, match="needs 9 CPUs.*has 8"):
        build(num_env_runners=9)
    with pytest.raises(InputError, match="needs 9 CPUs.*has 8"):
        PPO.default_resource_request({**SMALL, "num_env_runners": 9})


def test_workers_get_their_own_bundles_and_learners_their_own_gpus(cluster):
    class Reporter:
        def where(self):
            return ray.get_gpu_ids(), ray.get_runtime_context().get_assigned_resources()

    changes = {"num_env_runners": 1, "num_gpus_per_env_runner": 0.25, "num_cpus_per_learner": 2}
    placement = Placement.of(settings(num_learners=2, num_gpus_per_learner=0.75, **changes))
    group = resources.for_tune(placement).to_placement_group()

    @ray.remote(
        num_cpus=0,
        scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group),
    )
    def trial():
        kinds = places_of(placement)[:2]
        groups = [ActorGroup(Reporter, kind) for kind in kinds]
        places = [group.foreach(lambda worker: worker.where()) for group in groups]
        return [[index for _, index in kind] for kind in kinds], places

    slots, (runners, learners) = ray.get(trial.remote(), timeout=120)
    ray.util.remove_placement_group(group)
    assert slots == [[0], [1, 2]]
    assert [(got["CPU"], got["GPU"]) for _, got in runners + learners] == [
        (1, 0.25),
        (2, 0.75),
        (2, 0.75),
    ]
    assert sorted(int(ids[0]) for ids, _ in learners) == [0, 1]


def test_devices_and_backends(build, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for setting in ("num_gpus_per_learner", "num_gpus_per_env_runner"):
        with pytest.raises(InputError, match=f"`{setting}: 0.5` needs a GPU"):
            build(**{setting: 0.5})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices = [runtime.choose_device(share, "") for share in (0, 0.5)]
    assert [(d.type, rendezvous.backend_for(d)) for d in devices] == [
        ("cpu", "gloo"),
        ("cuda", "nccl"),
    ]


def test_deterministic_kernels_are_on_during_an_update_only(build, monkeypatch):
    torch.use_deterministic_algorithms(False)  # RLlib's own seeding turns them on for the process
    monkeypatch.setattr(runtime, "choose_device", lambda *_: runtime.CPU)
    kernels, gpu = runtime.deterministic_kernels, torch.device("cuda")
    monkeypatch.setattr(runtime, "deterministic_kernels", lambda wanted, _: kernels(wanted, gpu))
    algorithm = build(num_gpus_per_learner=1, deterministic_cuda=True, compile=False)
    (learner,) = algorithm.learner_group.foreach_learner(lambda learner: learner)
    assert isinstance(learner.get(), RollcastLearner)
    during = []
    learner.get().trainers["default_policy"].objective.stop_after_epoch = lambda _: during.append(
        torch.are_deterministic_algorithms_enabled()
    )
    algorithm.train()
    assert during == [True, True]
    assert not torch.are_deterministic_algorithms_enabled()
