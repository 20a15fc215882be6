"""Runs on Ray that are stored on S3, against a local server."""

import contextlib
import json
import os
import secrets
import signal
import time

import pytest

from helpers import COMMAND, assert_acts_like, pays, rollcast, write_experiment
from rollcast import Policy
from rollcast.storage.runs import RunFolder
from servers import Relay, running, wait_until


@pytest.fixture
def new_machine(s3, monkeypatch, tmp_path_factory):
    """Call it to lose all that this process has cached."""
    return lambda: monkeypatch.setenv("ROLLCAST_CACHE", str(tmp_path_factory.mktemp("cache")))


def keys(s3, prefix):
    found = s3.list_objects_v2(Bucket="bucket", Prefix=prefix).get("Contents", [])
    return [entry["Key"].removeprefix(prefix) for entry in found if entry["Key"][-1] != "/"]


@pytest.mark.slow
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


@contextlib.contextmanager
def training_behind_a_relay(folder, *flags):
    """Yield an endless run's URL, its command and the relay, once it has saved a checkpoint."""
    url = f"s3://bucket/{secrets.token_hex(4)}"
    file = write_experiment(folder, {"env_config": {"pay": 1}}, stop={"iterations": 10**6})
    with Relay(os.environ["AWS_ENDPOINT_URL"]) as relay, (folder / "stderr").open("w") as stderr:
        options = {"env": os.environ | {"AWS_ENDPOINT_URL": relay.url}, "stderr": stderr}
        with running(*COMMAND, "train", file, "--out", url, *flags, **options) as command:
            wait_for_checkpoints(relay, command)
            yield url, command, relay


def wait_for_checkpoints(relay, command):
    def count():
        return sum(e.method == "PUT" and "checkpoint.json" in e.path for e in relay.exchanges)

    before = count()
    wait_until(lambda: count() > before + 2 or command.poll() is not None)
    assert command.poll() is None


@pytest.mark.slow
def test_two_minutes_of_outage_are_ridden_out_and_more_can_be_resumed(s3, tmp_path):
    with training_behind_a_relay(tmp_path) as (url, command, relay):
        relay.fault = lambda request: "drop"
        time.sleep(118)
        relay.fault = lambda request: None
        wait_for_checkpoints(relay, command)
        relay.fault = lambda request: "drop"
        assert command.wait(200) == 1
    printed = (tmp_path / "stderr").read_text()
    assert "error: s3://bucket has been unavailable for" in printed
    assert "Traceback" not in printed
    end = RunFolder.open(url).trial("00000").progress()["iterations"] + 2
    rollcast("resume", url, f"stop.iterations={end}")
    rows = RunFolder.open(url).trial("00000").history
    assert [row["training_iteration"] for row in rows] == list(range(1, end + 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "number", "begins_at", "flags"),
    [
        ("drop", signal.SIGINT, "/", []),
        ("hang", signal.SIGTERM, "/", []),
        ("drop", signal.SIGINT, ".safetensors", []),  # which only a trial writes
        ("hang", signal.SIGTERM, ".safetensors", ["--local"]),
    ],
)
def test_a_signal_ends_the_command_during_an_outage(s3, tmp_path, fault, number, begins_at, flags):
    asked = []

    def outage(request):
        if asked or (request.command == "PUT" and begins_at in request.path):
            asked.append(request.path)
        return fault if asked else None

    with training_behind_a_relay(tmp_path, *flags) as (_, command, relay):
        relay.fault = outage
        wait_until(lambda: any(path.endswith(".lease") for path in asked))
        command.send_signal(number)
        assert command.wait(60) == 1
    printed = (tmp_path / "stderr").read_text()
    assert "`rollcast resume` continues" in printed
    assert "Traceback" not in printed
