"""A sweep on Ray that is stored on S3, against a local server."""

import json

import pytest

from helpers import assert_acts_like, pays, rollcast, write_experiment
from rollcast import Policy


@pytest.fixture
def new_machine(s3, monkeypatch, tmp_path_factory):
    """Call it to lose all that this process has cached."""
    return lambda: monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path_factory.mktemp("cache")))


def keys(s3, prefix):
    found = s3.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
    return [entry["Key"].removeprefix(prefix) for entry in found if entry["Key"][-1] != "/"]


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
        assert_acts_like(Policy.load(path), best["checkpoint"], [1])
    assert "already holds a run" in cli("train", file, "--out", url).err
