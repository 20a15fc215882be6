import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from ray.rllib.algorithms import Algorithm, ppo
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_parts
from helpers import SMALL, files_of, history, latest_weights, rollcast, same_weights
from rollcast import InputError, Policy, resume, train
from rollcast.algorithms import PPO
from rollcast.experiment import resolve
from rollcast.serving.handlers import ActHandler, read_servable
from rollcast.settings import yaml_io
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.runs import RunFolder

PARTS = Path(rllib_parts.__file__)
DQN = {"run": f"{PARTS}:SmallDQN", "env": "CartPole-v1", "stop": {"iterations": 2}}
LR = "learners/default_policy/default_optimizer_learning_rate"


def write(folder, experiment):
    (file := folder / "experiment.yaml").write_text(yaml_io.dumps(experiment))
    return file


def test_a_sweep_of_a_stock_subclass_resumes_and_plays(cluster, tmp_path, cli):
    config = {"lr": {"grid_search": [0.0, 1e-3]}, "callbacks": f"{PARTS}:Counting"}
    sweep = {"metric": "env_runners/ends", "max_concurrent_trials": 1}
    run, file = tmp_path / "run", write(tmp_path, DQN | {"config": config, "sweep": sweep})
    train(file, out=run, local=True, progress=False)
    resume(run, overrides={"stop.iterations": 3}, local=True, progress=False)
    for trial, rate in (("00000", 0), ("00001", 1e-3)):
        rows = history(run, trial)
        assert [row["num_env_steps_sampled_lifetime"] for row in rows] == [40, 80, 120]
        assert rows[-1][LR] == rate
        assert rows[-1]["env_runners/ends"] == rows[-1]["env_runners/num_episodes_lifetime"]
    assert (cli("report", run).status, cli("inspect", run).status) == (0, 0)
    assert "--allow-code" in cli("evaluate", run).err
    played = json.loads(cli("evaluate", run, "--allow-code", "--episodes", 2, "--json").out)
    assert played["returns"] == played["lengths"]


def test_a_file_gives_ppo_a_module_and_a_learner_by_reference(cluster, tmp_path, cli):
    config = {key: value for key, value in SMALL.items() if key != "env"} | {
        "rl_module_spec": {
            "module_class": f"{PARTS.name}:Recurrent",
            "model_config": {"width": 4, "max_seq_len": 5},
        },
        "learner_class": f"{PARTS.name}:Shrinking",
        "learner_config_dict": {"weight": 1.0},
    }
    (tmp_path / PARTS.name).write_text(PARTS.read_text())
    file = write(tmp_path, {"env": "CartPole-v1", "stop": {"iterations": 1}, "config": config})
    run = tmp_path / "run"
    assert rollcast("train", file, "--out", run, "--address", cluster).stderr.count("slower") == 1
    before, files = latest_weights(run), files_of(run)
    wider = cli("resume", run, "stop.iterations=2", "config.rl_module_spec.model_config.width=8")
    assert (wider.status, "weights do not fit" in wider.err, files_of(run)) == (2, True, files)
    restored = PPO.from_checkpoint(run, allow_code=True)
    restored.stop()
    assert restored.iteration == 1
    rollcast("resume", run, "stop.iterations=2", "config.lr=0", "--address", cluster)
    assert same_weights(latest_weights(run), before)  # RLlib alone would bring back the old rate
    assert history(run)[-1]["learners/default_policy/size"] > 0

    handler, episode = ActHandler(read_servable(run, True)), Policy.load(run, allow_code=True)
    state, own = None, episode.start_episode()
    for observation in np.random.default_rng(0).normal(0, 30, (8, 4)).tolist():
        answer = handler.answer({"observation": observation, "state": state})
        assert answer["action"] == own.act(observation)
        state = answer["state"]


@pytest.mark.slow
def test_a_trial_can_take_over_anothers_weights(cluster, tmp_path, request):
    def started(seed, **others):
        file = write(tmp_path, DQN | {"config": {"seed": seed, **others}})
        (trial,) = resolve.load(file, {})[1]
        algorithm = trial.build_algorithm(trial.settings)
        request.addfinalizer(algorithm.stop)
        return trial, algorithm

    (_, donor), (trial, heir) = started(0), started(1)
    donor.train(), donor.train(), heir.train()
    saved = donor.to_checkpoint()
    heir.inherit(saved)
    heir.reconfigure(trial.settings.replace(lr=0.0))
    result = heir.train()
    assert (result["training_iteration"], result["num_env_steps_sampled_lifetime"]) == (2, 80)
    assert heir.algorithm.local_replay_buffer.get_num_timesteps() == 80
    online = {key: value for key, value in saved.policy["weights"].items() if "target" not in key}
    weights = heir.to_checkpoint().policy["weights"]
    assert same_weights({key: weights[key] for key in online}, online)

    saved.write(tmp_path / "saved")
    restored = Algorithm.from_checkpoint(str(tmp_path / "saved/rllib"))
    request.addfinalizer(restored.stop)
    assert restored.iteration == 2
    fresh = started(2)[1]
    fresh.init_from(tmp_path / "saved")
    assert same_weights(fresh.to_checkpoint().policy["weights"], saved.policy["weights"])
    fresh.resume_from(Checkpoint.read(tmp_path / "saved"))
    assert (fresh.iteration, fresh.algorithm.local_replay_buffer.get_num_timesteps()) == (2, 80)
    (tmp_path / "saved/rllib/algorithm_state.pkl").write_bytes(b"")
    with pytest.raises(InputError, match="checksum"):
        Checkpoint.read(tmp_path / "saved")


def test_a_checkpoint_that_rllib_wrote_opens_only_with_consent(cluster, tmp_path, cli, monkeypatch):
    config = (
        ppo.PPOConfig().environment("CartPole-v1").rl_module(model_config={"fcnet_hiddens": [8]})
    )
    config.env_runners(num_env_runners=0, env_to_module_connector=rllib_parts.with_history)
    algorithm = config.training(train_batch_size_per_learner=128, num_epochs=1).build_algo()
    algorithm.train()
    saved = algorithm.save_to_path(tmp_path / "stock")
    algorithm.stop()

    with monkeypatch.context() as patch:
        for name in ("load", "loads"):
            patch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
        for command in (["evaluate"], ["serve"], ["export", "--out", "a.onnx"]):
            assert "--allow-code" in cli(command[0], saved, *command[1:]).err
    assert json.loads(cli("evaluate", saved, "--allow-code", "--json").out)["env"] == "CartPole-v1"
    assert "cannot be exported" in cli("export", saved, "--allow-code", "--out", "a.onnx").err

    policy = Policy.load(saved, allow_code=True, seed=0)
    action, state, _ = policy.compute_single_action([0, 0, 0, 0])
    with pytest.raises(InputError, match="previous reward"):
        policy.compute_single_action([0, 0, 0, 0], state)
    with pytest.raises(InputError, match="observation should be"):
        policy.compute_single_action([0, 0, 0])
    sampled = {policy.compute_single_action([0, 0, 0, 0], explore=True)[0] for _ in range(20)}
    assert (type(action), sampled) == (int, {0, 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"config": {"vtrce": True}},
            "`config.vtrce` is not a supported setting. Did you mean `vtrace`",
        ),
        ({"config": {"model": {"fcnet_hiden": [8]}}}, "Did you mean `fcnet_hiddens`"),
        ({"config": {"observation_filter": "MeanStdFilter"}}, "`config.observation_filter` is not"),
        ({"config": {"bf16": True}}, "`bf16` has no effect"),
        ({"config": {"gym_env_vectorize_mode": "auto"}}, "RLlib refuses these settings"),
        ({"stop": {"updates": 5}}, "does not count its updates"),
        ({"run": "APO"}, "Did you mean `APPO`"),
        ({"config": {"gamma": "banana"}}, "`config.gamma` should be like 0.99"),
        (
            {"run": DQN["run"], "config": {"replay_buffer_config": {"capacty": 9}}},
            "mean `capacity`",
        ),
        ({"run": DQN["run"], "env": "Pendulum-v1"}, "RLlib cannot build the module"),
        ({"changes": [{"env_steps": 9, "config": {"model": {}}}]}, "cannot change in the middle"),
        (
            {"run": "PPO", "changes": [{"env_steps": 9, "config": {"use_critic": False}}]},
            "would move the run",
        ),
        ({"env": None}, "`env` is required"),
    ],
)
def test_bad_settings_are_refused(tmp_path, cli, changes, message):
    done = cli("train", write(tmp_path, DQN | {"run": "APPO"} | changes), "--dry-run")
    assert (done.status, message in done.err) == (2, True), done.err


def test_rllibs_layout_runs_its_other_algorithms(tmp_path, cli):
    entry = {"run": "IMPALA", "env": "CartPole-v1", "stop": {"timesteps_total": 1000}}
    entry["config"] = {"num_workers": 1, "framework": "tf", "vtrace_clip_rho_threshold": 2.0}
    config = yaml_io.loads(cli("train", write(tmp_path, {"a": entry}), "--dry-run").out, "")[
        "config"
    ]
    assert (config["num_env_runners"], config["vtrace_clip_rho_threshold"]) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "env", "config"),
    [
        ("APPO", "CartPole-v1", {"num_env_runners": 1, "min_time_s_per_iteration": 5}),
        ("IMPALA", "CartPole-v1", {"num_env_runners": 1, "min_time_s_per_iteration": 5}),
        (
            "ray.rllib.algorithms.sac:SAC",
            "Pendulum-v1",
            {"num_steps_sampled_before_learning_starts": 100},
        ),
        ("ray.rllib.algorithms.ppo:PPO", "Pendulum-v1", {"num_epochs": 1, "num_learners": 1}),
    ],
)
def test_rllibs_algorithms_train_resume_and_play(cluster, tmp_path, run, env, config):
    experiment = {"run": run, "env": env, "stop": {"iterations": 2}, "wandb": {"mode": "offline"}}
    experiment["config"] = config | {"evaluation_interval": 1, "evaluation_duration": 2}
    out = tmp_path / "run"
    rollcast("train", write(tmp_path, experiment), "--out", out, "--address", cluster)
    before = latest_weights(out)
    rollcast("resume", out, "stop.iterations=4", "--address", cluster)
    steps = [row["num_env_steps_sampled_lifetime"] for row in history(out)]
    assert 0 < steps[1] < steps[3]
    assert not same_weights(latest_weights(out), before)
    assert json.loads((out / "trials/00000/upload.json").read_text())["env_steps"] == steps[3]
    played = json.loads(rollcast("evaluate", out, "--allow-code", "--json").stdout)
    assert played["episodes"] == 2


@pytest.mark.slow
def test_pbt_of_a_stock_algorithm_in_a_bucket(cluster, tmp_path):
    sweep = {"scheduler": "pbt", "num_samples": 2, "interval_steps": 80, "metric": LR}
    experiment = {"stop": {"env_steps": 160}, "config": {"lr": {"loguniform": [1e-4, 1e-3]}}}
    url, file = f"s3://bucket/{tmp_path.name}", write(tmp_path, DQN | experiment | {"sweep": sweep})
    rollcast("train", file, "--out", url, "--address", cluster)
    rollcast("resume", url, "stop.env_steps=200", "--address", cluster)
    trials = RunFolder.open(url).trials()
    assert any(trial.record().exploits for trial in trials)
    for trial in trials:
        latest = trial.history.latest()
        assert latest["num_env_steps_sampled_lifetime"] == 200
        assert latest["env_runners/episode_return_mean"] > 0
        assert latest[LR] == pytest.approx(trial.record().config["lr"])
    assert Policy.load(url, allow_code=True).compute_single_action([0, 0, 0, 0]) in (0, 1)


@pytest.mark.slow
def test_an_offline_algorithm_of_rllibs_learns_from_its_recordings(cluster, tmp_path):
    config = ppo.PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.env_runners(batch_mode="complete_episodes")
    config.offline_data(output=f"local://{tmp_path}/data", output_max_rows_per_file=5)
    recorder = config.training(train_batch_size_per_learner=500, num_epochs=1).build_algo()
    recorder.train()
    recorder.stop()
    config = {"input": [f"{tmp_path}/data"], "input_read_episodes": True, "evaluation_interval": 1}
    config |= {"train_batch_size_per_learner": 64, "dataset_num_iters_per_learner": 2}
    config |= {"input_read_batch_size": 5}
    experiment = {"env": "CartPole-v1", "stop": {"iterations": 1}, "config": config}
    experiment["run"] = "ray.rllib.algorithms.bc:BC"
    out = tmp_path / "run"
    rollcast("train", write(tmp_path, experiment), "--out", out, "--address", cluster)
    rollcast("resume", out, "stop.iterations=2", "--address", cluster)
    steps = [row["num_env_steps_sampled_lifetime"] for row in history(out)]
    assert 0 < steps[0] < steps[1]
    played = json.loads(rollcast("evaluate", out, "--allow-code", "--json").stdout)
    assert played["returns"] == played["lengths"]


@pytest.mark.slow
def test_a_dict_can_hold_a_module_spec(cluster, tmp_path):
    spec = RLModuleSpec(rllib_parts.Recurrent, model_config={"width": 4, "max_seq_len": 5})
    config = {"rl_module_spec": spec, "train_batch_size_per_learner": 32, "num_epochs": 1}
    experiment = {"env": "CartPole-v1", "stop": {"iterations": 1}, "config": config}
    run = train(experiment, out=tmp_path / "run", local=True, progress=False)
    assert [part.shape for part in run.policy(allow_code=True).get_initial_state()][-1] == (4,)
