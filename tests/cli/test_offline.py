import json
import re

import gymnasium as gym
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

import recordings
import tiny_envs
from helpers import ENVS, history, rollcast, same_weights
from recordings import save_csv, table
from rollcast import Policy
from rollcast.experiment import resolve, resume
from rollcast.policy.documents import read_policy
from rollcast.settings import overrides
from rollcast.storage.runs import RunFolder, find_checkpoint
from sweep_helpers import direct

EXPERIMENT = """
run: DT
data: logs.csv
stop: {updates: 8}
config:
  seed: 0
  embed_dim: 8
  num_layers: 1
  train_batch_size: 20
  min_train_timesteps_per_iteration: 40
"""
DIAL = f"env={ENVS}:Dial"


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "project").mkdir()
    save_csv(folder / "logs.csv", recordings.dial())
    (folder / "dt.yaml").write_text(EXPERIMENT)
    return folder / "dt.yaml"


def train(file, run, *changes):
    return direct(resolve.load(file, overrides.parse(changes))[0], run)


def latest_weights(run):
    return read_policy(find_checkpoint(run, "latest"))["weights"]["default_policy"]


def test_a_run_says_what_it_took_from_the_data_and_saves_it(cli, file):
    done = cli("train", file, "--dry-run")
    resolved = yaml.safe_load(done.out)
    assert resolved["data"]["paths"] == [str(file.with_name("logs.csv"))]
    taken = {
        key: resolved["config"][key] for key in ("horizon", "target_return", "held_out_fraction")
    }
    assert taken == {"horizon": 4, "target_return": 8, "held_out_fraction": 0.1}
    assert done.err.count("`horizon` is 4") == done.err.count("`target_return` is 8") == 1
    file.write_text(done.out)
    assert cli("train", file, "--dry-run").out == done.out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["data.paths=none.csv"], "none.csv does not exist"),
        (["data=null"], "There is no dataset"),
        (
            ["data.colums.reward=r"],
            "`data.colums` is not a supported setting. Did you mean `columns`",
        ),
        (["run=PPO", DIAL], "`data` has no effect on PPO"),
        (["env=CartPole-v1"], "logs.csv, row 2: an observation of shape"),
        (["config.num_env_runners=2"], "`config.num_env_runners` is not a supported"),
        (["config.before_learn_on_batch=hook.py:f"], "There is no file"),
        (["stop.episode_return=5", DIAL], "needs an `env` and `config.evaluation_interval`"),
        (["stop.training_return=5"], "would never be reached"),
        (["changes=[{env_steps: 5, config: {lr: 0}}]"], "should have `updates`"),
        (["changes=[{updates: 5, config: {embed_dim: 4}}]"], "cannot change in the middle"),
        (
            ["seeds=[1, 2]", "config.seed=null", "sweep.metric=episode_return"],
            "report no `episode_return`",
        ),
        (
            [
                "stop={env_steps: 99}",
                "config.lr.uniform=[0,1]",
                "sweep={num_samples: 2, scheduler: asha}",
            ],
            "needs `stop.updates`",
        ),
    ],
)
def test_bad_experiments_are_refused_before_anything_starts(cli, file, changes, message):
    done = cli("train", file, *changes)
    assert (done.status, message in done.err) == (2, True), done.err


def test_a_change_to_one_key_of_a_group_keeps_the_others(file):
    changes = "changes=[{updates: 4, config: {optimizer: {weight_decay: 0.5}}}]"
    study, _ = resolve.load(file, overrides.parse([changes, "config.optimizer.betas=[0.1,0.2]"]))
    optimizer = study.trial_spec({}).settings_at(4).optimizer
    assert (optimizer.weight_decay, optimizer.betas) == (0.5, [0.1, 0.2])
    assert study.values["changes"][0]["config"] == {"optimizer": {"weight_decay": 0.5}}


def test_resuming_with_moved_data_changes_and_an_env(cli, file, tmp_path):
    changes = [
        "changes=[{updates: 4, config: {lr: 0.5}}]",
        "config.replay_buffer_config.capacity=3",
        "config.action_space={type: Discrete, n: 2, start: 1}",
    ]
    train(file, tmp_path / "whole", *changes)
    train(file, tmp_path / "parts", *changes, "stop.updates=2")
    assert "trained with no `env`" in cli("evaluate", tmp_path / "parts").err
    assert cli("evaluate", tmp_path / "parts", "--env", f"{ENVS}:Dial").status == 0
    moved = file.with_name("logs.csv").rename(tmp_path / "moved.csv")
    other = save_csv(tmp_path / "other.csv", recordings.dial() | {"reward": np.ones(32)})
    assert (
        "not what the checkpoint" in cli("resume", "parts", "stop.updates=8", f"data={other}").err
    )

    run = RunFolder.open(tmp_path / "parts")
    given = overrides.parse(["stop.updates=8", f"data.paths={moved}", DIAL])
    direct(resume.resumed_spec(run, given)[0], run.path)
    assert same_weights(latest_weights(run.path), latest_weights(tmp_path / "whole"))
    rates = [
        row["learners/default_policy/default_optimizer_learning_rate"] for row in history(run.path)
    ]
    assert rates == [1e-4, 1e-4, 0.5, 0.5]
    found = json.loads(cli("evaluate", run.path, "--target-return", 5, "--json").out)
    assert (found["episodes"], found["target_return"]) == (10, 5)
    assert "over 5 steps" in cli("inspect", find_checkpoint(run.path, "latest")).out


def test_a_sweep_can_rank_by_the_held_out_loss(cli, file, tmp_path):
    other = save_csv(tmp_path / "longer.csv", table([6] * 4, features=1))
    data = f"data.paths.grid_search=[{file.with_name('logs.csv')}, {other}]"
    changes = ["config.lr.grid_search=[0, 0.03]", "sweep.metric=held_out_loss", "stop.updates=60"]
    controller = train(file, tmp_path / "run", data, *changes)
    assert "evaluation/estimated_return" not in history(tmp_path / "run")[-1]
    ranked = [standing.trials[0] for standing in controller.ranking().final]
    assert [trial.score for trial in ranked] == sorted(trial.score for trial in ranked)
    assert (ranked[0].params["config.lr"], ranked[0].config["horizon"]) == (0.03, 4)
    assert {trial.config["horizon"] for trial in ranked} == {4, 6}
    assert cli("train", tmp_path / "run/best.yaml", "--dry-run").status == 0
    assert cli("report", tmp_path / "run").status == 0
    assert "240 updates" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize("scheduler", ["asha, grace_steps: 10", "pbt, interval_steps: 10"])
def test_schedulers_count_updates(cli, file, tmp_path, scheduler):
    sweep = f"sweep={{num_samples: 6, metric: held_out_loss, scheduler: {scheduler}}}"
    changes = [DIAL, sweep, "config.lr.loguniform=[1e-5, 0.03]", "config.held_out_fraction=0.25"]
    trials = train(file, tmp_path / "run", *changes, "stop.updates=20").trials.values()
    if "asha" in scheduler:
        ends = {history(tmp_path / "run", t.id)[-1]["num_updates_lifetime"] for t in trials}
        assert ends == {10, 20}
    else:
        member = next(trial for trial in trials if trial.exploits)
        rows = history(tmp_path / "run", member.id)
        rates = [row["learners/default_policy/default_optimizer_learning_rate"] for row in rows]
        assert (
            rates
            == [member.first_params["config.lr"]] * 5 + [member.latest_params["config.lr"]] * 5
        )
    assert cli("report", tmp_path / "run").status == 0


def test_inspect_shows_a_histogram(cli, tmp_path):
    columns = table([1, 1, 1, 2]) | {"reward": np.array([0, 0, 0.5, 5, 5])}
    columns["r"] = columns.pop("reward")
    lines = cli(
        "inspect", save_csv(tmp_path / "a.csv", columns), "data.columns.reward=r"
    ).out.splitlines()
    words = [" ".join(line.split()) for line in lines]
    assert words[2:4] == [
        "episodes 4 (4 terminated, 0 truncated)",
        "steps 5 (at most 2 an episode)",
    ]
    assert (words[-10], words[-1]) == ("0 to 1 3 " + "#" * 40, "9 to 10 1 " + "#" * 14)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", f"{ENVS}:Nested"])
def test_collect_records_what_the_policy_does(cli, build, tmp_path, env):
    saved = build(env=env).save_to_path(tmp_path / "saved")
    played = json.loads(cli("evaluate", saved, "--episodes", 3, "--seed", 4, "--json").out)
    digests = set()
    for out in ("new/mine", "mine.parquet"):
        assert cli("collect", saved, "--episodes", 3, "--seed", 4, "--out", out).out == f"{out}\n"
        found = json.loads(cli("inspect", out, "--json").out)
        assert found["return_mean"] == pytest.approx(played["return_mean"])
        assert found["steps"] == sum(played["lengths"])
        digests.add(found["sha256"])
        assert "exists already" in cli("collect", saved, "--episodes", 1, "--out", out).err
        settings = [f"env={env}", f"data.paths={out}", "--dry-run"]
        assert cli("train", "cartpole-dt", *settings).status == 0
    dataset, policy = minari.MinariDataset(tmp_path / "new/mine/data"), Policy.load(saved)
    assert (dataset.id, dataset.total_episodes) == ("mine-v0", 3)
    if env != f"{ENVS}:Nested":
        assert len(digests) == 1  # Minari sorts a Dict's keys
        first = dataset[0]
        np.testing.assert_equal(first.observations[0], gym.make(env).reset(seed=4)[0])
        np.testing.assert_equal(
            first.actions, [*map(policy.compute_single_action, first.observations[:-1])]
        )


def test_collect_with_sampling_and_random_actions(cli, build, tmp_path):
    algorithm = build(env=f"{ENVS}:Counter", env_config={"length": 500, "visible": False})
    weights = algorithm.get_weights()
    weights["default_policy"]["network.head.linear.bias"][:] = np.log([0.2, 0.8])
    algorithm.set_weights(weights)
    saved = algorithm.save_to_path(tmp_path / "saved")
    for number, (options, share) in enumerate(
        [([], 1), (["--explore"], 0.8), (["--random-actions", 0.8], 0.6)]
    ):
        cli("collect", saved, "--episodes", 4, "--seed", 0, "--out", f"{number}.parquet", *options)
        actions = pq.read_table(tmp_path / f"{number}.parquet")["action"].to_numpy()
        assert actions.mean() == pytest.approx(share, abs=0.04)
    for options in (["--random-actions", 2], ["--target-return", 1], ["--policy-id", "other"]):
        assert cli("collect", saved, "--episodes", 1, "--out", "refused", *options).status == 2
    assert not (tmp_path / "refused").exists()


def test_each_recording_is_new_and_prints_the_seed_that_repeats_it(cli, build, tmp_path):
    saved = build(env="Pendulum-v1").save_to_path(tmp_path / "saved")

    def record(out, *options):
        printed = cli("collect", saved, "--episodes", 1, "--out", out, *options).err
        return json.loads(cli("inspect", out, "--json").out)["sha256"], printed

    first, printed = record("first.parquet")
    assert record("second.parquet")[0] != first
    assert record("third.parquet", "--seed", re.search(r"seed (\d+)", printed)[1])[0] == first
    # An untrained policy's torques are small, but the recording states their units.
    done = cli("train", "cartpole-dt", "env=Pendulum-v1", "data.paths=first.parquet", "--dry-run")
    assert (done.status, "All actions are in" in done.err) == (0, False)


def test_a_recording_that_fails_leaves_nothing(cli, build, tmp_path, monkeypatch):
    saved = build(env=tiny_envs.Counter, env_config={"length": 3}).save_to_path(tmp_path / "saved")
    monkeypatch.setattr(tiny_envs.Counter, "step", lambda *_: 1 / 0)
    for out in ("mine", "mine.parquet"):
        assert cli("collect", saved, "--episodes", 2, "--out", out).status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


RLLIB_FILES = [
    ("cartpole-v1-dt", "cartpole/large.json", 200),
    ("pendulum-v1-dt", "pendulum/pendulum_expert_sac_50eps.zip", -300),
    ("pendulum-v1-medium-expert-dt", "pendulum/*.zip", -350),
]


@pytest.mark.parametrize(("name", "data", "mark"), RLLIB_FILES)
def test_rllibs_files_are_translated(cli, public, name, data, mark):
    file, paths = public / f"rllib_experiments/{name}.yaml", public / "rllib" / data
    done = cli("train", file, f"config.input_config.paths={paths}", "--dry-run")
    assert "no effect here: `num_workers`, `framework`, `evaluation_num_workers`" in done.err
    found, written = yaml.safe_load(done.out), next(iter(yaml.safe_load(file.read_text()).values()))
    assert found["stop"]["episode_return"] == mark
    for key in (
        "horizon",
        "lr_schedule",
        "optimizer",
        "target_return",
        "train_batch_size",
        "model",
    ):
        assert found["config"][key] == written["config"].get(key)
    assert cli("train", file, f"data.paths={paths}", "--dry-run").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data", "mark"), RLLIB_FILES)
def test_rllibs_files_reach_their_marks(public, tmp_path, name, data, mark):
    file = public / f"rllib_experiments/{name}.yaml"
    rollcast("train", file, f"data.paths={public}/rllib/{data}", "config.seed=0", "--out", tmp_path)
    assert history(tmp_path)[-1]["evaluation/env_runners/episode_return_mean"] >= mark


@pytest.mark.slow
def test_the_manuals_three_commands(tmp_path):
    rollcast("train", "cartpole", "config.seed=0", "--out", "runs/ppo", cwd=tmp_path)
    recording = ["--episodes", 100, "--random-actions", 0.4, "--out", "runs/episodes"]
    rollcast("collect", "runs/ppo", *recording, cwd=tmp_path)
    rollcast(
        "train",
        "cartpole-dt",
        "data.paths=runs/episodes",
        "config.seed=0",
        "--out",
        "runs/dt",
        cwd=tmp_path,
    )
    result = json.loads(
        rollcast("evaluate", "runs/dt", "--episodes", 20, "--json", cwd=tmp_path).stdout
    )
    assert result["return_mean"] >= 475


@pytest.mark.slow
def test_the_papers_recipe_trains_on_a_minari_dataset(build, tmp_path):
    saved = build(env="Hopper-v5").save_to_path(tmp_path / "saved")
    rollcast("collect", saved, "--episodes", 20, "--explore", "--out", tmp_path / "data")
    rollcast(
        "train", "hopper-dt", f"data={tmp_path}/data", "stop.updates=200", "--out", tmp_path / "run"
    )
    first, last = history(tmp_path / "run")
    assert last["learners/default_policy/total_loss"] < first["learners/default_policy/total_loss"]
    assert last["evaluation/targets/1800/episode_return_mean"] > 0
