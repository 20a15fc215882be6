"""A user's own encoder, and the examples."""

import json
import shutil

import numpy as np
import pytest

from helpers import ENVS, LSTM, ROOT, SMALL, history, rollcast, same_weights, weights_of
from rollcast import InputError, Policy
from rollcast.experiment import resolve
from rollcast.settings import references
from sweep_helpers import direct
from tiny_envs import Camera

ENCODERS = ENVS.with_name("own_encoders.py")
CAMERA = {"env": f"{ENVS}:Camera", "frame_stack": 2}
OBSERVATION = Camera().reset(seed=0)[0]


def test_a_policy_loads_only_when_its_code_is_supplied_or_allowed(build, cli, tmp_path):
    shutil.copy(ENCODERS, file := tmp_path / "mine.py")
    model = {"custom_encoder": "mine.py:Both", "custom_encoder_config": {"width": 5}}
    (algorithm := build(**CAMERA, model=model)).train()
    path, expected = (
        algorithm.save_to_path("saved"),
        algorithm.compute_single_action(OBSERVATION)[0],
    )
    for attempt in (lambda: Policy.load(path), lambda: build(path)):
        with pytest.raises(InputError, match="needs its own encoder, `.*mine.py:Both`"):
            attempt()
    out = {"collect": ["--episodes", 1, "--out", "d.parquet"], "export": ["--out", "p.onnx"]}
    for command in ("serve", "evaluate", "collect", "export"):
        done = cli(command, path, *out.get(command, []))
        assert (done.status, "--allow-code" in done.err) == (2, True)
        assert (
            command == "serve"
            or not cli(command, path, *out.get(command, []), "--allow-code").status
        )
    assert "mine.py:Both" in cli("inspect", path).out

    allowed = Policy.load(path, allow_code=True)
    file.unlink()
    for policy in (allowed, Policy.load(path, encoder=references.load(f"{ENCODERS}:Both"))):
        np.testing.assert_array_equal(policy.compute_single_action(OBSERVATION)[0], expected)


def test_saved_settings_give_no_consent(build, study_of, tmp_path):
    path = build(**CAMERA, model={"custom_encoder": f"{ENCODERS}:Both"}).save_to_path()
    curious = build(
        **CAMERA,
        model={"conv_filters": []},
        curiosity={"weight": 1, "encoder": {"path": path, "allow_code": True}},
    )
    with pytest.raises(InputError, match="needs its own encoder"):
        build(saved := curious.save_to_path())
    assert "curiosity" in build(saved, allow_code=True).train()["learners"]
    with pytest.raises(InputError, match="`init_from.carry` would import the encoder"):
        study_of(init_from={"path": path, "carry": ["model"]})


def test_refusing_imports_nothing(build, tmp_path):
    shutil.copy(ENCODERS, tmp_path / "mine.py")
    path = build(**CAMERA, model={"custom_encoder": f"{tmp_path}/mine.py:Both"}).save_to_path()
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    document = ROOT / path / "policy/policy.json"
    document.write_text(document.read_text().replace("mine.py", "planted.py"))
    with pytest.raises(InputError, match="planted.py"):
        Policy.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "workers", [{}, pytest.param({"num_env_runners": 1, "num_learners": 2}, marks=pytest.mark.slow)]
)
def test_an_algorithms_encoder_learns_and_resumes_exactly(request, tmp_path, workers):
    if workers:
        request.getfixturevalue("cluster")
    own = references.load(f"{ENCODERS}:WithEncoder")
    changes = {"model": LSTM, "ewma_decay": 0.9, **workers}
    algorithm = own.get_default_config().update_from_dict(SMALL | CAMERA | changes).build_algo()
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    before = weights_of(algorithm)
    algorithm.train()
    after = weights_of(algorithm)
    algorithm.stop()
    for name in ("0.weight", "1.running_mean"):
        key = f"network.trunk.custom.module.layers.{name}"
        assert not np.array_equal(before[key], after[key])
    resumed = own.from_checkpoint(tmp_path)
    request.addfinalizer(resumed.stop)
    resumed.train()
    assert same_weights(weights_of(resumed), after)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"custom_encoder": f"{ENCODERS}:Both"}, r"does not fit .*'vector': \(4,\).*'image_0'"),
        ({"custom_encoder": f"{ENCODERS}:Flat"}, r"\[rows, features\]. For 3 rows .* \[3\]"),
        ({"custom_encoder": f"{ENCODERS}:WithEncoder"}, "not a subclass of torch.nn.Module"),
        ({"custom_encoder": f"{ENCODERS}:Flat", "custom_encoder_config": {"x": 1}}, "argument 'x'"),
        ({"custom_encoder": f"{ENCODERS}:Flat", "fcnet_hiddens": [3]}, "no effect beside"),
        ({"custom_encoder_config": {"x": 1}}, "no effect without `custom_encoder`"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(build, model, message):
    with pytest.raises(InputError, match=message):
        build(model=model)


def test_an_experiment_saves_its_algorithms_encoder_by_name(study_of, tmp_path):
    study = study_of(run=f"{ENCODERS}:WithEncoder", env=CAMERA["env"], config={"model": {}})
    direct(study, tmp_path / "run")
    again, _ = resolve.load(tmp_path / "run/experiment.yaml", {})
    assert again.values == study.values
    assert study.values["config"]["model"]["custom_encoder"] == f"{ENCODERS}:Both"
    policy = Policy.load(tmp_path / "run", allow_code=True)
    assert policy.compute_single_action(OBSERVATION) in policy.action_space
    carried = {"path": str(tmp_path / "run"), "carry": ["model"]}
    next_one = study_of(run=study.values["run"], init_from=carried, config={"model": {}})
    assert next_one.values["config"]["model"] == study.values["config"]["model"]


@pytest.mark.slow
def test_the_example_encoder_learns(tmp_path):
    study, _ = resolve.load(ROOT / "examples/fourier.yaml", {("config", "seed"): 0})
    direct(study, tmp_path)
    assert history(tmp_path)[-1]["env_runners/episode_return_mean"] >= 300
    assert Policy.load(tmp_path, allow_code=True).compute_single_action([0, 0, 0.1, 1]) == 1


@pytest.mark.slow
def test_the_example_algorithm_learns_in_a_sweep_with_remote_workers(cluster, tmp_path, cli):
    assert len((ROOT / "examples/a2c.py").read_text().splitlines()) < 60
    changes = ["config.seed=0", "config.lr={grid_search: [1e-3, 2e-3]}"]
    changes += ["config.num_env_runners=2", "config.num_learners=1", "--address", cluster]
    rollcast("train", ROOT / "examples/a2c.yaml", *changes, "--out", tmp_path / "run")
    trials = json.loads(cli("inspect", "run", "--json").out)["trials"]
    assert (len(trials), trials[0]["episode_return"] >= 300) == (2, True)
    assert Policy.load("run").compute_single_action([0, 0, 0.1, 1]) == 1
