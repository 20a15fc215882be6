"""`rollcast runs` says what is in a folder, whatever state its runs are in."""

import json
import shutil

import pytest

from fixtures import freeze
from helpers import files_of, pays
from rollcast.experiment import resolve
from rollcast.settings import yaml_io
from rollcast.storage.runs import RunFolder
from sweep_helpers import direct, tiny


def paying(pay):
    return {"env_config": {"pay": pay}}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    experiments = {
        "single": tiny(paying(2), tags=["base", "2026"], wandb={"tags": ["base", "online"]}),
        "deep/er/sweep": tiny(pays(1, 3), seeds=[0, 1], stop={"iterations": 1}, tags=["base"]),
    }
    for day, (name, values) in enumerate(experiments.items(), start=1):
        direct(resolve.load(values, {})[0], folder / name)
        document = json.loads((folder / name / "run.json").read_text())
        document["launches"][0]["started"] = f"2026-03-0{day}T12:00:00+00:00"
        (folder / name / "run.json").write_text(json.dumps(document))
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs")


@pytest.fixture
def listed(cli):
    def listed(*arguments):
        done = cli("runs", *arguments, "--json")
        assert done.status == 0, done.err
        return {run["path"].rpartition("/")[2]: run for run in json.loads(done.out)}

    return listed


def edit(file, **changes):
    if file.suffix == ".yaml":
        file.write_text(yaml_io.dumps(yaml_io.load(file) | changes))
    else:
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_nested_runs_are_listed_once_and_the_newest_first(runs, listed, cli):
    (runs / "loop").symlink_to(runs)
    (runs / "of_another_program").mkdir()
    (runs / "of_another_program/run.json").write_text("{}")
    sweep, single = listed().values()
    assert (single["path"], sweep["path"]) == ("runs/single", "runs/deep/er/sweep")
    assert (single["algorithms"], single["tags"]) == (["PPO"], ["base", "2026", "online"])
    assert (single["status"], single["env_steps"], single["score"]) == ("finished", 128, 2)
    assert sweep["trials"] == {"expected": 4, "finished": 4, "failed": 0}
    assert (sweep["status"], sweep["progress"], sweep["score"]) == ("finished", 1, 3)
    _, first, second = (" ".join(line.split()) for line in cli("runs").out.splitlines())
    assert first.startswith("runs/deep/er/sweep PPO tiny_envs.py:Paid finished 4/4 trials 3 2026-")
    assert "finished 128 steps (100%) 2 2026-" in second
    assert list(listed("runs/single")) == ["single"]
    assert "There is no folder" in cli("runs", "missing").err
    assert "There is no folder" in cli("runs", "runs/single/run.json").err
    assert listed("runs/of_another_program") == {}


def test_a_run_is_running_only_while_a_process_holds_it(runs, listed):
    edit(runs / "single/trials/00000/trial.json", status="RUNNING", ended_by=None, score=None)
    edit(runs / "single/experiment.yaml", stop={"env_steps": 512})
    with (runs / "single/trials/00000/metrics.jsonl").open("a") as history:
        row = {"training_iteration": 5, "num_env_steps_sampled_lifetime": 256, "x": "x" * 40_000}
        history.write(json.dumps(row) + '\n{"training_iteration": 6, "num_env')
    killed = listed()["single"]
    assert (killed["status"], killed["progress"], killed["score"]) == ("stopped", 0.5, 2)
    with RunFolder.open(runs / "single").lock():
        assert listed()["single"]["status"] == "running"


def test_a_sweep_that_was_killed_between_two_trials_is_not_finished(tmp_path, listed):
    spec = resolve.load(tiny(pays(1, 2, 3), stop={"iterations": 1}), {})[0]
    direct(spec, tmp_path / "runs/cut", until=lambda controller: not controller.live)
    cut = listed()["cut"]
    assert (cut["status"], cut["trials"]["finished"], cut["progress"]) == ("stopped", 1, 1 / 3)


def test_failed_trials_are_counted(runs, listed, cli):
    edit(runs / "deep/er/sweep/trials/00000/trial.json", status="ERROR", error="NaN")
    edit(runs / "single/trials/00000/trial.json", status="ERROR", error="NaN")
    assert [(r["status"], r["score"]) for r in listed().values()] == [
        ("failed", 3),
        ("failed", None),
    ]
    assert "3/4 trials, 1 failed" in cli("runs").out


@pytest.mark.parametrize(
    ("file", "change", "status"),
    [
        ("run.json", b'{"format": "rollc', "damaged"),
        ("run.json", None, "damaged"),
        ("run.json", {"launches": []}, "damaged"),
        ("run.json", {"format_version": 99}, "newer"),
        ("experiment.yaml", b"", "damaged"),
        ("experiment.yaml", b"stop: [\n", "damaged"),
        ("experiment.yaml", b"\xff\xfe\xfd", "damaged"),
        ("experiment.yaml", {"format_version": 99}, "newer"),
        ("trials/00000/trial.json", {"score": "high"}, "damaged"),
        ("trials/00000/trial.json", {"format_version": 99}, "newer"),
    ],
)
def test_an_unreadable_run_is_listed_as_such(runs, listed, cli, file, change, status):
    file = runs / "single" / file
    if isinstance(change, dict):
        edit(file, **change)
    else:
        file.unlink() if change is None else file.write_bytes(change)
    found = listed("--sort", "score")
    assert [run["status"] for run in found.values()] == ["finished", status]
    assert "runs/single" in found["single"]["problem"]
    assert found["single"]["problem"] in cli("runs").err


def test_filters_combine_and_scores_are_sorted_within_an_env(runs, listed):
    for name, env, run, score in (
        ("a", "Acrobot-v1", "APPO", -90),
        ("b", "Acrobot-v1", "SAC", -80),
    ):
        shutil.copytree(runs / "single", runs / name)
        edit(runs / name / "experiment.yaml", env=env, run=run, tags=["[x]"])
        edit(runs / name / "trials/00000/trial.json", score=score)
    assert list(listed("--sort", "score")) == ["sweep", "single", "b", "a"]
    assert list(listed("--sort", "name", "--reverse")) == ["single", "sweep", "b", "a"]
    assert set(listed("--algorithm", "ppo")) == {"single", "sweep"}
    assert set(listed("--algorithm", "APPO", "--algorithm", "SAC")) == {"a", "b"}
    assert set(listed("--env", "acro*", "--algorithm", "*PPO")) == {"a"}
    assert set(listed("--env", "Paid", "--tag", "base", "--tag", "2026")) == {"single"}
    assert set(listed("--tag", "[x]", "--status", "finished")) == {"a", "b"}
    assert listed("--status", "running") == {}


def test_several_envs_have_no_one_score(tmp_path, listed):
    short = {"stop": {"iterations": 1}}
    searched = tiny(env={"grid_search": ["CartPole-v1", "Acrobot-v1"]}, **short)
    study = tiny(envs=["CartPole-v1", "Acrobot-v1"], seeds=[0], **short)
    study |= {"methods": {"plain": {}, "own": {"run": "PPO", "config.lr": 0.1}}}
    del study["env"]
    for name, values in (("searched", searched), ("study", study)):
        direct(resolve.load(values, {})[0], tmp_path / "runs" / name)
        edit(tmp_path / "runs" / name / "trials/00000/trial.json", score=20.0)
    for run in listed().values():
        assert (run["algorithms"], run["envs"]) == (["PPO"], ["CartPole-v1", "Acrobot-v1"])
        assert (run["status"], run["score"]) == ("finished", None)


def test_users_text_stays_text(runs, listed, cli):
    tags = ["[bold]x", "\x1b[2Jred", "two\n\nstop: lines", "größe"]
    edit(runs / "single/experiment.yaml", tags=tags)
    (runs / "single").rename(runs / "a\nb")
    assert listed()["a\nb"]["tags"][:4] == tags
    *_, line = lines = cli("runs").out.splitlines()
    assert len(lines) == 3
    assert r'[bold]x, "\u001b[2Jred", "two\n\nstop: lines", größe' in line


def test_a_finished_run_can_be_tagged(tmp_path, cli, listed):
    direct(resolve.load(tiny(paying(1), stop={"iterations": 1}), {})[0], tmp_path / "runs/done")
    assert cli("resume", "runs/done", "tags=[paper, 007]").status == 0
    assert listed()["done"]["tags"] == ["paper", "007"]


@pytest.mark.parametrize("version", freeze.VERSIONS, ids=lambda version: version.name)
def test_runs_of_the_releases_are_listed(tmp_path, listed, version):
    freeze.extract(version, tmp_path / "runs")
    found = listed()
    assert len(found) == len(list(tmp_path.glob("runs/*/run.json")))
    assert {run["status"] for run in found.values()} == {"finished"}
    assert (found["sweep"]["mode"], found["dynamics"]["metric"]) == ("min", "one_step_mse")
    shutil.rmtree(tmp_path / "runs/sweep/trials/00001")
    edit(tmp_path / "runs/sweep/trials/00000/trial.json", status="RUNNING")
    assert listed()["sweep"]["trials"] == {"expected": 2, "finished": 0, "failed": 0}


def test_a_bucket_is_listed_like_a_folder_and_anew_each_time(runs, listed, s3):
    def put(key, content):
        s3.put_object(Bucket="bucket", Key=f"listed/{key}", Body=content)

    for path, content in files_of(runs).items():
        if "checkpoints" not in path.parts:
            put(path, content)
    url = "s3://bucket/listed"
    here = {name: run | {"path": url + run["path"][4:]} for name, run in listed().items()}
    assert listed(url) == here

    row = {"training_iteration": 9, "num_env_steps_sampled_lifetime": 288}
    put("single/trials/00000/metrics.jsonl.part-000000270336", json.dumps(row) + "\n")
    put("single/.lease", b"")
    s3.delete_object(Bucket="bucket", Key="listed/deep/er/sweep/experiment.yaml")
    sweep, single = listed(url).values()
    assert (single["status"], single["env_steps"], sweep["status"]) == ("running", 288, "damaged")
