"""Runs on S3, against a local server."""

import json
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from helpers import pays, rollcast, same_weights, write_experiment
from rollcast import Policy
from rollcast.errors import InputError
from rollcast.policy.policy import read_policy
from rollcast.storage import locks, mirrors
from rollcast.storage.runs import RunFolder, find_checkpoint
from sweep_helpers import direct


@pytest.fixture
def new_machine(s3, monkeypatch, tmp_path_factory):
    """Call it to lose all that this process has cached."""
    return lambda: monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path_factory.mktemp("cache")))


def keys(s3, prefix):
    found = s3.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
    return [entry["Key"].removeprefix(prefix) for entry in found if entry["Key"][-1] != "/"]


def latest_weights(run):
    return read_policy(find_checkpoint(Path(run), "latest"))["weights"]


def test_every_command_reads_a_run_that_was_trained_on_s3(cluster, s3, cli, new_machine, tmp_path):
    url, file = "s3://bucket/team/first", write_experiment(tmp_path, pays(1, 3))
    assert rollcast("train", file, "--out", url, "--address", cluster).stdout.endswith(f"{url}\n")
    assert not [key for key in keys(s3, "team/first/") if "/." in f"/{key}"]
    new_machine()
    best, _ = json.loads(cli("inspect", url, "--json").out)["trials"]
    assert (best["status"], best["episode_return"]) == ("TERMINATED", 3)
    assert best["checkpoint"] == f"{url}/trials/00001/checkpoints/000004"
    assert json.loads(cli("evaluate", url, "--json").out)["return_mean"] == 3
    assert cli("report", url).out == "first.html\n"
    assert "Paid" in (tmp_path / "first.html").read_text()
    for path in (url, best["checkpoint"], f"{best['checkpoint']}/policy"):
        new_machine()
        assert Policy.load(path).compute_single_action([0]) in (0, 1)
    assert "already holds a run" in cli("train", file, "--out", url).err


def test_another_machine_resumes_exactly(study_of, new_machine, s3, tmp_path):
    common = {"env": "Pendulum-v1", "config": {"seed": 0}, "checkpoint": {"interval": 1}}
    direct(study_of(**common, stop={"iterations": 9}), tmp_path / "whole")
    url = Path("s3://bucket/parts")
    direct(study_of(**common, stop={"iterations": 4}), url)
    # What a kill in the middle of an upload leaves: all of a checkpoint but its last file.
    torn = "parts/trials/00000/checkpoints/000005/"
    for name in ("state.safetensors", "policy/policy.json", "policy/weights.safetensors"):
        s3.put_object(Bucket="bucket", Key=torn + name, Body=b"torn")
    new_machine()
    assert find_checkpoint(url, "latest").name == "000004"
    direct(study_of(**common, stop={"iterations": 9}), url)
    new_machine()
    assert same_weights(latest_weights(url), latest_weights(tmp_path / "whole"))
    kept = [path.name for path in RunFolder.open(tmp_path / "whole").trials()[0].checkpoints()]
    assert sorted({key[:6] for key in keys(s3, "parts/trials/00000/checkpoints/")}) == kept


@pytest.mark.slow
def test_pbt_passes_checkpoints_through_s3(study_of, new_machine, tmp_path):
    sweep = {"scheduler": "pbt", "num_samples": 4, "seed": 0, "interval_steps": 32}
    sweep["mutations"] = {"lr": {"loguniform": [1e-4, 1e-1]}}
    config = {"seed": 0, "max_episode_steps": 8, "evaluation_interval": 1}
    study = study_of(env="Pendulum-v1", config=config, sweep=sweep)
    here, there = (direct(study, out) for out in (tmp_path / "run", Path("s3://bucket/pbt")))
    assert any(trial.exploits for trial in there.trials.values())
    new_machine()
    for name in here.trials:
        weights = [
            latest_weights(f"{run}/trials/{name}") for run in (tmp_path / "run", "s3://bucket/pbt")
        ]
        assert same_weights(*weights)


def test_a_second_machine_cannot_train_a_live_run(new_machine, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_LEASE_LAPSES_S", 1.0)
    # Two roles stand for two machines: their mirrors, and so their local locks, are apart.
    first, second = (mirrors.local("s3://bucket/leased", role) for role in ("driver", "trial"))
    for mirror in (first, second):
        mirror.mkdir(parents=True)
    with locks.holding(first), pytest.raises(InputError, match="another process"):
        locks.holding(second).__enter__()
    with locks.holding(second):
        assert locks.is_held(first)
    assert not locks.is_held(first)


def test_a_resume_reads_what_was_written_while_it_waited(new_machine, s3, monkeypatch):
    run = RunFolder.create(url := Path("s3://bucket/late"), "first", {})
    s3.put_object(Bucket="bucket", Key="late/.lease", Body=b"old")

    def last_write(seconds):
        s3.put_object(Bucket="bucket", Key=f"late/{run.experiment_file.name}", Body=b"second")

    monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=last_write, monotonic=lambda: 0))
    new_machine()
    with RunFolder.taken_over(url) as taken:
        assert taken.experiment_file.read_text() == "second"


def test_other_data_is_not_downloaded_and_a_deleted_runs_name_is_free(new_machine, s3, cli):
    new_machine()
    s3.put_object(Bucket="bucket", Key="theirs/large", Body=b"x")
    assert "not an empty" in cli("train", "cartpole", "--out", "s3://bucket/theirs").err
    assert "is not a Rollcast run" in cli("evaluate", "s3://bucket/theirs").err
    assert not mirrors.local("s3://bucket/theirs", "reader").exists()

    first = RunFolder.create(url := Path("s3://bucket/again"), "first", {})
    first.trial("00000").path.mkdir()
    (first.trial("00000").path / "upload.json").touch()
    mirrors.delete(first.path)
    assert RunFolder.create(url, "second", {}).trials() == []


def test_storage_that_cannot_be_used_is_one_line(s3, cli, monkeypatch):
    def refusal(out):
        done = cli("train", "cartpole", "--out", out)
        assert (done.status, done.err.count("\n")) == (2, 1), done.err
        return done.err

    assert "s3://no-such-bucket/run" in refusal("s3://no-such-bucket/run")
    assert "give a folder or s3://" in refusal("gs://bucket/run")
    assert "s3://bucket/none does not exist" in cli("evaluate", "s3://bucket/none").err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "Cannot use s3://bucket/run" in refusal("s3://bucket/run")
        closed.listen()  # now it accepts, and never answers
        assert "Timeout" in refusal("s3://bucket/run")
