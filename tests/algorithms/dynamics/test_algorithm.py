"""ForwardDynamics: from datasets and from envs, saved, loaded and measured."""

import json

import gymnasium as gym
import numpy as np
import pytest

import recordings
from helpers import ENVS, LSTM, PIXELS, python, same_weights, weights_of
from rollcast import DynamicsModel, InputError, Policy
from rollcast.algorithms import ForwardDynamics, ForwardDynamicsConfig
from rollcast.experiment import resolve
from rollcast.settings import yaml_io
from sweep_helpers import direct
from tiny_envs import Camera

TINY = {
    "seed": 0,
    "train_batch_size_per_learner": 70,
    "buffer_size": 100,
    "minimum_dataset_size": 20,
    "window_length": 4,
    "prediction_steps": 2,
    "max_epochs": 2,
    "model": {"fcnet_hiddens": [8], "cell_size": 4},
}
IN_AN_ENV = {"num_envs_per_env_runner": 3, "evaluation_duration": 2}


@pytest.fixture
def learn(request):
    def learn(checkpoint=None, **values):
        if values.get("num_learners"):
            request.getfixturevalue("cluster")
        if checkpoint:
            algorithm = ForwardDynamics.from_checkpoint(checkpoint, **values)
        else:
            algorithm = ForwardDynamicsConfig().update_from_dict(values).build_algo()
        request.addfinalizer(algorithm.stop)
        return algorithm

    return learn


@pytest.fixture
def data(tmp_path):
    return str(recordings.save_npz(tmp_path / "data.npz", recordings.table([9, 30, 2, 17, 25])))


@pytest.mark.slow
def test_the_public_pendulum_data(public, learn, cli, tmp_path):
    expert, medium = sorted((public / "rllib/pendulum").glob("*.zip"))
    algorithm = learn(
        input_=str(expert), env="Pendulum-v1", actions_in_input_normalized=True, seed=0
    )
    for _ in range(30):
        held_out = algorithm.train()
    path = algorithm.save_to_path(tmp_path / "saved")
    other = json.loads(cli("evaluate", path, "--data", medium, "--json").out)
    assert (other["episodes"], other["steps"], other["k"]) == (50, 10_000, 10)
    for errors in (held_out, other):
        assert errors["one_step_mse"] <= errors["baseline_one_step_mse"] / 20
        assert errors["k_step_mse"] <= errors["baseline_k_step_mse"] / 5

    env, actions = gym.make("Pendulum-v1"), [[2.0], [-1.0], [0.5], [2.0], [2.0]]
    start, _ = env.reset(seed=1)
    observations, rewards, *_ = zip(*(env.step(action) for action in actions), strict=True)
    code = (
        "import json, sys; sys.modules['ray'] = None; from rollcast import DynamicsModel\n"
        f"found = DynamicsModel.load(sys.argv[1]).predict({start.tolist()}, {actions})\n"
        "print(json.dumps([part.tolist() for part in found]))"
    )
    predicted = json.loads(python(code, path))
    np.testing.assert_allclose(predicted[0], observations, atol=0.4)
    np.testing.assert_allclose(predicted[1], rewards, atol=3)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"env": "CartPole-v1", **IN_AN_ENV, "minimum_new_data_count": 100},
        {"env": f"{ENVS}:Camera", **IN_AN_ENV, "encoder": {"conv_filters": [[4, 3, 2]]}},
        {"env": f"{ENVS}:Locks", **IN_AN_ENV},
        {"env": "rollcast/ExpressionEditing-v0", **IN_AN_ENV, "window_length": 2},
        pytest.param({"num_learners": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"env": "Pendulum-v1", **IN_AN_ENV, "num_learners": 2, "num_env_runners": 1},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(learn, data, tmp_path, caplog, case):
    unbroken = learn(**TINY | (case if "env" in case else case | {"input_": data}))
    for _ in range(3):
        unbroken.train()
    unbroken.save_to_path(tmp_path / "saved")
    before = weights_of(unbroken)
    expected, weights = [unbroken.train() for _ in range(2)], weights_of(unbroken)
    unbroken.stop()
    resumed = learn(tmp_path / "saved")
    found = [resumed.train() for _ in range(2)]
    assert same_weights(weights_of(resumed), weights)
    assert not same_weights(before, weights)
    for key in (
        "learners",
        "one_step_mse",
        "num_updates_lifetime",
        "num_env_steps_sampled_lifetime",
    ):
        assert [each[key] for each in found] == [each[key] for each in expected]
    assert not caplog.text


def test_other_envs_empty_the_buffer_and_other_data_is_refused(learn, data, tmp_path, caplog):
    for name, source in (("env", {"env": "Pendulum-v1", **IN_AN_ENV}), ("data", {"input_": data})):
        (algorithm := learn(**TINY, **source)).train()
        algorithm.save_to_path(tmp_path / name)
    resumed = learn(tmp_path / "env", num_envs_per_env_runner=2)
    assert "buffer starts empty" in caplog.text
    assert resumed.train()["learners"]["default_policy"]["buffer_steps"] == 70
    recordings.save_npz(data, recordings.table([20, 20]))
    with pytest.raises(InputError, match="not what the checkpoint was trained on"):
        learn(tmp_path / "data")


def test_a_saved_policy_acts(learn, build, tmp_path):
    policy = build(env=f"{ENVS}:Dial", normalize_observations=True)
    weights = policy.get_weights()
    weights["default_policy"]["network.head.linear.bias"][:] = [0, 50]
    policy.set_weights(weights)
    means = []
    for acting in (None, policy.save_to_path(tmp_path)):
        algorithm = learn(**TINY, **IN_AN_ENV, env=f"{ENVS}:Dial", acting_policy=acting)
        algorithm.train()
        means.append(
            algorithm.get_state()["state"]["trainers"]["default_policy"]["moments"]["rewards"][
                "mean"
            ].item()
        )
    assert means == [pytest.approx(1.5, abs=0.2), 2]
    saved = algorithm.save_to_path()
    policy.train()
    policy.save_to_path(tmp_path)
    with pytest.raises(InputError, match="another `acting_policy`"):
        learn(saved)
    with pytest.raises(InputError, match="The env for `acting_policy` has the `observation_space`"):
        learn(env="CartPole-v1", acting_policy=str(tmp_path))


def test_a_saved_trunk_embeds_as_it_did_in_its_policy_and_stays_frozen(learn, build, cli, tmp_path):
    own = PIXELS | {"model": PIXELS["model"] | LSTM, "normalize_observations": True}
    (policy := build(env=f"{ENVS}:Camera", **own)).train()
    path, seen = policy.save_to_path(tmp_path / "policy"), []
    memory = policy.get_module().network.trunk.memory
    step, observation = memory.step, Camera().reset(seed=0)[0]
    memory.step = lambda x, state: seen.append(x) or step(x, state)
    policy.compute_single_action(observation)

    assert cli("collect", path, "--episodes", 3, "--out", "pixels.parquet").status == 0
    for source in (IN_AN_ENV, {"input_": "pixels.parquet"}):
        algorithm = learn(**TINY, **source, env=f"{ENVS}:Camera", encoder=path)
        assert algorithm.train()["num_updates_lifetime"] > 0
        model = DynamicsModel.load(saved := algorithm.save_to_path(tmp_path / "model"))
        np.testing.assert_allclose(model.embed(observation), seen[0][0, :80], atol=1e-5)
        assert model.predict(observation, [[10, 20]] * 3).observations.shape == (3, 80)
        assert cli("evaluate", saved, "--data", "pixels.parquet").status == 0
    with pytest.raises(InputError, match="`encoder` does not fit .* `observation_space`"):
        learn(env="CartPole-v1", encoder=path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_length": 101}, r"`window_length` \(101\) is longer than the buffer"),
        ({"window_length": 40}, "longer than every episode: the longest .* has 30 steps"),
        (
            {"minimum_dataset_size": 1},
            "`minimum_dataset_size` should be greater than or equal to 2",
        ),
        ({"minimum_dataset_size": 101}, "would never be reached"),
        ({"num_env_runners": 2}, "`num_env_runners` has no effect with a dataset"),
        ({"evaluation_interval": 2}, "`evaluation_interval` has no effect"),
        ({"policy_id": "other"}, "`policy_id` should be one of the data's: default_policy"),
        ({"grayscale": True}, "no colour image"),
        ({"encoder": "missing"}, "`encoder`: .*missing does not exist"),
        ({"encoder": {"conv_filters": []}}, "the observation has no image"),
        ({"input_": None}, "needs a dataset in `data`, or an `env`"),
        ({"input_": None, "env": f"{ENVS}:Camera"}, "too small for `encoder.conv_filters`"),
        (
            {"input_": None, "env": "CartPole-v1", "max_episode_steps": 2},
            "longer than every episode: `CartPole-v1` ends them after 2 steps",
        ),
    ],
)
def test_bad_settings_are_refused_with_their_cause(learn, data, changes, message):
    values = {k: v for k, v in (TINY | {"input_": data} | changes).items() if v is not None}
    with pytest.raises(InputError, match=message):
        learn(**values)


def test_a_model_is_no_policy_and_checks_what_it_is_given(learn, build, data, cli, tmp_path):
    path = learn(**TINY, input_=data).save_to_path(tmp_path / "model")
    policy = build().save_to_path(tmp_path / "policy")
    with pytest.raises(InputError, match="DynamicsModel.load"):
        Policy.load(path)
    for arguments, message in (
        (["evaluate", path], "evaluate --data"),
        (["serve", path], "chooses no actions"),
        (["evaluate", policy, "--data", data], "does not fit the observation space"),
        (["evaluate", path, "--data", data, "--episodes", 3], "plays no episodes"),
        (["evaluate", path, "--data", data, "config.lr=1"], "does not change how"),
    ):
        done = cli(*arguments)
        assert (done.status, message in done.err) == (2, True), done.err
    assert "GRU of 4" in cli("inspect", path).out
    for start, actions, message in (
        ([0, 0, 0], [0], r"has shape \(3,\)"),
        ([0, np.nan], [0], "NaN"),
        ([0, 0], [], "at least one action"),
        ([0, 0], [0, 2], "action at index 1 should be whole numbers from 0 to 1"),
    ):
        with pytest.raises(InputError, match=message):
            DynamicsModel.load(path).predict(start, actions)


def test_a_sweep_ranks_by_the_error_and_the_report_plots_a_prediction(cli, tmp_path):
    config = TINY | IN_AN_ENV | {"lr": {"grid_search": [0, 0.01]}, "max_epochs": 10}
    values = {"env": "Pendulum-v1", "run": "ForwardDynamics", "stop": {"iterations": 4}}
    (file := tmp_path / "sweep.yaml").write_text(yaml_io.dumps(values | {"config": config}))
    direct(resolve.load(file, {})[0], tmp_path / "run")
    best, worst = json.loads(cli("inspect", "run", "--json").out)["trials"]
    assert best["config"]["lr"] == 0.01
    assert best["score"] == best["one_step_mse"] < worst["one_step_mse"]
    assert cli("report", "run").status == 0
    assert "Predicted against real" in (tmp_path / "run/report.html").read_text()
