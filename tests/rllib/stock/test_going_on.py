"""RLlib's own algorithms lose nothing at a resume or a change, and a setting acts or is refused."""

import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import rllib_parts
from rollcast import InputError, Policy
from rollcast.experiment import preflight, resolve
from rollcast.rllib.stock import rendezvous, replay
from rollcast.rllib.stock.algorithm import prepare_ray
from rollcast.storage.checkpoints import Checkpoint

PARTS = Path(rllib_parts.__file__)
DQN, SAC, PPO = (f"ray.rllib.algorithms.{name.lower()}:{name}" for name in ("DQN", "SAC", "PPO"))
SMALL = {"seed": 0, "model": {"fcnet_hiddens": [8]}}
REPLAYING = SMALL | {
    "min_sample_timesteps_per_iteration": 60,
    "min_time_s_per_iteration": 0,
    "num_steps_sampled_before_learning_starts": 0,
    "rollout_fragment_length": 20,
    "train_batch_size_per_learner": 8,
    "replay_buffer_config": {"capacity": 500},
}
SAMPLING = SMALL | {"train_batch_size_per_learner": 64, "minibatch_size": 64, "num_epochs": 1}
SAMPLING |= {"num_env_runners": 0}
SHOP = """
import gymnasium as gym

class Shop(gym.Wrapper):
    logs = []

    def __init__(self, log, password, token, size):
        assert (password, token, size) == ("hunter2-hunter2", "from the shell", (2, 3))
        super().__init__(gym.make("CartPole-v1"))
        self.logs.append(open(log, "a"))

    def step(self, action):
        self.logs[-1].write(".")
        return self.env.step(action)
"""


def experiment(run, config=(), **others):
    config = (SAMPLING if run == PPO else REPLAYING) | dict(config)
    return {"run": run, "env": "CartPole-v1", "stop": {"iterations": 1}, "config": config} | others


def trial_of(*arguments, **others):
    return resolve.load(experiment(*arguments, **others), {})[1][0]


@pytest.fixture
def started(cluster, request, tmp_path):
    """Build an algorithm, which goes on from the files that `earlier` saves."""

    def started(run, config=(), earlier=None, **others):
        trial = trial_of(run, config, **others)
        if earlier:
            earlier.to_checkpoint().write(tmp_path / "saved")
            preflight.check(trial, tmp_path / "saved")
        algorithm = trial.build_algorithm(trial.settings)
        request.addfinalizer(algorithm.stop)
        if earlier:
            algorithm.resume_from(Checkpoint.read(tmp_path / "saved"))
        return algorithm

    return started


def on_learner(algorithm, call):
    return next(iter(algorithm.algorithm.learner_group.foreach_learner(call))).get()


def priorities(algorithm):
    buffer = replay.buffer_of(algorithm.algorithm)
    return [buffer._sum_segment[node] ** (1 / buffer._alpha) for *_, node in buffer._indices]


def test_the_buffer_survives_and_follows_its_settings(started, caplog):
    first = started(DQN)
    first.train()
    before = priorities(first)
    assert (len(before), len(set(before)) > 2) == (60, True)
    assert priorities(started(DQN, earlier=first)) == before

    larger = started(DQN, {"replay_buffer_config": {"capacity": 2000, "alpha": 0.1}}, first)
    buffer = replay.buffer_of(larger.algorithm)
    assert (buffer.capacity, buffer._alpha, priorities(larger)) == (
        2000,
        0.1,
        pytest.approx(before),
    )

    change = {"env_steps": 60, "config": {"replay_buffer_config": {"capacity": 59}}}
    trial = trial_of(DQN, {"replay_buffer_config": {"alpha": 0.1}}, changes=[change])
    larger.reconfigure(trial.settings_at(60))
    smaller, dropped = replay.buffer_of(larger.algorithm), len(buffer.episodes[0])
    assert (smaller.capacity, smaller._alpha) == (59, 0.1)
    assert priorities(larger) == pytest.approx(before[dropped:])
    assert larger.train()["num_env_steps_sampled_lifetime"] == 120

    assert "starts empty" not in caplog.text
    unsaved = started(DQN, {"store_buffer_in_checkpoints": False})
    started(DQN, earlier=unsaved)
    assert "starts empty" in caplog.text


@pytest.mark.slow
def test_what_a_learner_has_adapted_survives_unless_its_start_changes(started):
    def temperature(algorithm):
        return on_learner(algorithm, lambda own: own.curr_log_alpha["default_policy"].exp().item())

    config = {"alpha_lr": 0.1, "actor_lr": [[0, 0.01], [60, 0.0]]}
    first = started(SAC, config)
    first.train()
    resumed = started(SAC, config | {"actor_lr": [[0, 0.01], [120, 0.0]]}, first)
    assert temperature(resumed) == temperature(first) != 1
    optimizer = on_learner(resumed, lambda own: own.get_optimizer("default_policy", "policy"))
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.005)  # the new schedule, at step 60
    resumed.reconfigure(trial_of(SAC, config | {"initial_alpha": 3.0}).settings)
    assert temperature(resumed) == pytest.approx(3)


def test_a_resume_names_what_it_cannot_change(started, tmp_path):
    started(DQN).to_checkpoint().write(saved := tmp_path / "saved")
    model = SMALL["model"]
    for key, config in {
        "model.fcnet_activation": {"model": model | {"fcnet_activation": "relu"}},
        "dueling": {"dueling": False},
        "v_max": {"v_max": 5.0},
        "normalize_actions": {"normalize_actions": False},
        "module_to_env_connector": {"module_to_env_connector": f"{PARTS}:stacked"},
        "hiddens": {"hiddens": [4]},
    }.items():
        with pytest.raises(InputError, match=f"`config.{key}`"):
            preflight.check(trial_of(DQN, config), saved)
        with pytest.raises(InputError, match=f"config.{key.partition('.')[0]}`"):
            preflight.check(trial_of(DQN, changes=[{"env_steps": 9, "config": config}]))
    restated = {"model": model | {"fcnet_activation": "tanh"}, "dueling": True, "gamma": 0.5}
    preflight.check(trial_of(DQN, restated), saved)
    with pytest.raises(InputError, match=r"another `config\.model\.fcnet_activation`"):
        started(DQN, {"model": model | {"fcnet_activation": "relu"}}).init_from(saved)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"changes": [{"env_steps": 9, "config": {"td_error_loss_fn": "l1"}}]}, "RLlib refuses"),
        ({"data": "logs.parquet"}, "would step the env and ignore `data`"),
    ],
)
def test_what_could_not_act_later_is_refused_at_the_start(others, message):
    with pytest.raises(InputError, match=message):
        preflight.check(trial_of(DQN, **others))


def test_a_change_takes_old_names():
    trial = trial_of(PPO, changes=[{"env_steps": 9, "config": {"num_sgd_iter": 3, "lambda_": 0.5}}])
    assert trial.experiment.changes[0].config == {"num_epochs": 3, "lambda": 0.5}


def test_sys_modules_may_hold_other_things(cluster, monkeypatch):
    """As Cython's `Shadow.py` puts an instance there under `cython.parallel`."""
    monkeypatch.setitem(sys.modules, "cython.parallel", type("CythonDotParallel", (), {})())
    prepare_ray(trial_of(DQN).settings)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_a_filter_survives_a_move_between_local_and_remote_runners(started, before, after):
    def count(algorithm):
        states = algorithm.to_checkpoint().policy["connectors"]["env_to_module_connector"]
        return states["MeanStdFilter"][None]["running_stats"][0]["num_pushes"]

    config = {"env_to_module_connector": f"{PARTS}:with_history"}
    first = started(PPO, config | {"num_env_runners": before})
    first.train()
    resumed = started(PPO, config | {"num_env_runners": after}, first)
    assert count(resumed) == count(first) >= 64
    assert resumed.train()["num_env_steps_sampled_lifetime"] == 128


@pytest.mark.slow
@pytest.mark.parametrize("one_node", [True, False])
@pytest.mark.parametrize("run", [PPO, "PPO"])
def test_remote_learners_listen_only_on_rays_address(started, monkeypatch, run, one_node):
    monkeypatch.setattr(rendezvous, "_on_one_node", lambda _: one_node)
    trial = {"run": run, "env": "CartPole-v1", "stop": {"iterations": 1}}
    trial["config"] = SAMPLING | {"num_learners": 2, "grad_clip_by": "norm"}
    trial = resolve.load(trial, {})[1][0]
    algorithm = trial.build_algorithm(trial.settings)
    try:
        algorithm.train()
        learners = algorithm.algorithm.learner_group
        pids = [each.get() for each in learners.foreach_learner(lambda _: os.getpid())]
        sockets = [own for pid in pids for own in psutil.Process(pid).net_connections()]
        addresses = {own.laddr.ip for own in sockets if own.status == psutil.CONN_LISTEN}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
        weights = learners.foreach_learner(
            lambda own: next(own.module["default_policy"].parameters()).detach()
        )
        assert torch.equal(*(each.get() for each in weights))
    finally:
        algorithm.stop()


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_the_env_gets_its_config_and_the_policy_does_not(started, tmp_path, monkeypatch, runners):
    (tmp_path / "shop.py").write_text(SHOP)
    given = {
        "log": str(tmp_path / "log"),
        "password": "hunter2-hunter2",
        "size": {"$tuple": [2, 3]},
    }
    given["token"] = "from the shell" if runners else {"from_env": "SHOP_TOKEN"}
    monkeypatch.setenv("SHOP_TOKEN", "from the shell")
    config = {"env_config": given, "num_env_runners": runners, "evaluation_interval": 9}
    algorithm = started(PPO, config, env=f"{tmp_path}/shop.py:Shop")
    algorithm.train()
    algorithm.to_checkpoint().write(tmp_path / "saved")
    shared = b"".join(file.read_bytes() for file in (tmp_path / "saved/policy").iterdir())
    assert (b"hunter2" in shared, b"from the shell" in shared) == (False, False)
    policy = Policy.load(tmp_path / "saved/policy", allow_code=True)
    assert policy.compute_single_action(np.zeros(4)) in (0, 1)
    if runners:
        algorithm.stop()
        assert len((tmp_path / "log").read_text()) == 64


@pytest.mark.slow
def test_another_task_starts_the_mean_return_anew(started):
    first = started(PPO, {"max_episode_steps": 5})
    assert first.train()["env_runners"]["episode_return_mean"] == 5
    resumed = started(PPO, {"max_episode_steps": 2}, first)
    assert resumed.scored_on != first.scored_on
    assert resumed.train()["env_runners"]["episode_return_mean"] == 2


@pytest.mark.slow
def test_dreamer_keeps_its_buffer(started):
    config = {"batch_size_B": 2, "batch_length_T": 8, "horizon_H": 2, "training_ratio": 8}
    trial = {"run": "DreamerV3", "env": "CartPole-v1", "stop": {"iterations": 1}}
    trial = resolve.load(trial | {"config": config | {"model_size": "nano"}}, {})[1][0]
    first, second = (trial.build_algorithm(trial.settings) for _ in range(2))
    try:
        first.train()
        second.resume_from(first.to_checkpoint())
        steps = [own.algorithm.replay_buffer.get_num_timesteps() for own in (first, second)]
        assert steps[0] == steps[1] >= 16
        second.train()
    finally:
        first.stop(), second.stop()
