"""Whole commands, each in a process of its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import time

import psutil
import pytest
from tensorboardX.proto.event_pb2 import Event

from helpers import (
    COMMAND,
    ENVS,
    ROOT,
    SMALL,
    assert_acts_like,
    files_of,
    history,
    latest_weights,
    learning_history,
    rollcast,
    same_weights,
)
from rollcast import Policy
from rollcast.experiment.resume import resumed_spec
from rollcast.policy.documents import read_policy
from rollcast.settings import yaml_io
from rollcast.storage.runs import RunFolder, find_checkpoint

ITERATIONS = 150
CONFIG = {key: value for key, value in SMALL.items() if key != "env"} | {"compile": False}


def write_experiment(folder, env="Pendulum-v1", iterations=ITERATIONS, **changes):
    config = {**CONFIG, "normalize_observations": True, **changes}
    file = folder / "experiment.yaml"
    file.write_text(
        yaml_io.dumps({"env": env, "stop": {"iterations": iterations}, "config": config})
    )
    return file


def tensorboard_steps(run):
    files = sorted(run.glob("trials/*/events.out.tfevents.*"))
    data, steps = b"".join(file.read_bytes() for file in files), []
    while data:
        (size,) = struct.unpack_from("Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        steps += [event.step for v in event.summary.value if v.tag.endswith("/policy_loss")]
    return steps


def all_end(processes):
    """Ray's two idle agents take a minute to notice a `kill -9`, so they are not waited for."""
    deadline = time.monotonic() + 30
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "Agent" in process.name():
                process.kill()
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.1)
    return True


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    done = rollcast(
        "train", write_experiment(folder), "--out", folder / "run", cwd=ROOT, forked=False
    )
    return folder / "run", done


@pytest.fixture
def moved(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "another [name]")


def test_a_run_prints_its_folder_and_only_its_own_progress(finished):
    run, done = finished
    assert done.stdout == f"{run}\n"
    assert re.search(r"steps +return .* steps/s +\d+:\d\d:\d\d left", done.stderr)
    assert "policy_loss" in done.stderr
    assert not re.search(r"(?i)warning|deprecat|pid=|tune|\x1b", done.stderr)


def test_a_run_holds_data_and_its_provenance_only(finished):
    run, _ = finished
    suffixes = {file.suffix for file in files_of(run) if "tfevents" not in file.name}
    assert suffixes == {".json", ".jsonl", ".yaml", ".safetensors"}
    (launch,) = json.loads((run / "run.json").read_text())["launches"]
    assert launch["command"][:2] == ["rollcast", "train"]
    assert launch["packages"]["ray"].startswith("2.61")
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    assert (launch["git"] or {"commit": ""})["commit"] == head.stdout.strip()


def test_a_moved_run_can_be_inspected_and_evaluated(moved, cli):
    (trial,) = json.loads(cli("inspect", moved, "--json").out)["trials"]
    assert (trial["status"], trial["env_steps"]) == ("TERMINATED", 128 * ITERATIONS)
    assert trial["checkpoint"] == str(moved / "trials/00000/checkpoints/000150")
    assert trial["episode_return"] == history(moved)[-1]["env_runners/episode_return_mean"]
    assert trial["config"]["num_epochs"] == 2
    for path in (
        moved,
        moved / "trials/00000",
        trial["checkpoint"],
        f"{trial['checkpoint']}/policy",
    ):
        assert str(moved) in cli("inspect", path).out

    first, again, other = (
        json.loads(cli("evaluate", moved, "--episodes", 2, "--seed", seed, "--json").out)
        for seed in (1, 1, 2)
    )
    assert first == again
    assert (first["episodes"], first["return_mean"]) == (2, sum(first["returns"]) / 2)
    assert not set(first["returns"]) & set(other["returns"])


def test_inspecting_the_folder_above_a_run_names_the_run(moved, cli):
    done = cli("inspect", moved.parent)
    assert (done.status, f"Name one, such as {moved}." in done.err) == (2, True)


def test_extending_a_moved_run_with_an_override(moved):
    before, rows = latest_weights(moved), history(moved)
    done = rollcast("resume", moved, "stop.env_steps=2e4", "config.lr=0")
    assert "`stop.iterations` has been reached" in done.stderr
    assert history(moved)[:ITERATIONS] == rows
    assert [row["training_iteration"] for row in history(moved)] == list(range(1, 158))
    assert same_weights(latest_weights(moved), before)
    assert yaml_io.load(moved / "experiment.yaml")["config"]["lr"] == 0
    first, _ = json.loads((moved / "run.json").read_text())["launches"]
    assert "lr: 0.0003" in first["experiment"]


@pytest.mark.parametrize(
    ("rate", "is_spent"),
    [
        ({"schedule": "linear", "start": 0.1, "env_steps": 19_200}, True),
        ([[0, 0.1], [19_200, 0]], True),
        ([[0, 0.1], [19_200, 0.01]], False),
        ([[0, 0.1], [20_000, 0]], False),
    ],
)
def test_extending_past_a_learning_rate_of_zero_is_told(moved, caplog, rate, is_spent):
    changes = {("stop", "env_steps"): 20_000, ("config", "lr"): rate}
    resumed_spec(RunFolder.open(moved), changes)
    assert ("`lr` is 0 from 19,200 env steps on" in caplog.text) == is_spent


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ([], 0, "has finished"),
        (["config.lr=0"], 2, "already reached `stop.iterations`"),
        (["stop.iterations=5"], 2, "already reached `stop.iterations`"),
        (["stop.iterations=999", "config.seed=5"], 2, "only acts when a run starts"),
        (["stop.iterations=999", "config.model.fcnet_hiddens=[8]"], 2, "do not fit"),
    ],
)
def test_a_resume_that_cannot_train_changes_nothing(moved, cli, overrides, status, message):
    before = files_of(moved)
    done = cli("resume", moved, *overrides)
    assert (done.status, files_of(moved)) == (status, before)
    assert message in done.err


def test_a_resume_cannot_move_a_run_to_rllibs_ppo(moved, cli):
    before = files_of(moved)
    done = cli("resume", moved, "stop.iterations=999", "config.use_critic=false")
    assert (done.status, "cannot move a run" in done.err, files_of(moved)) == (2, True, before)


def test_a_damaged_checkpoint_stops_a_resume(moved, cli):
    os.truncate(find_checkpoint(moved, "latest") / "state.safetensors", 50)
    done = cli("resume", moved, "stop.iterations=999")
    assert done.status == 2
    assert "state.safetensors is truncated" in done.err


@pytest.mark.parametrize(
    "signals",
    [
        [signal.SIGINT],
        pytest.param([signal.SIGINT, signal.SIGTERM, signal.SIGKILL], marks=pytest.mark.slow),
    ],
    ids=["ctrl_c", "ctrl_c_sigterm_and_kill_9"],
)
def test_signals_leave_no_trace_in_the_result(finished, tmp_path, cli, signals):
    run = tmp_path / "run"
    arguments = ["train", write_experiment(tmp_path, iterations=10**6), "--out", run]
    for number in signals:
        wanted = len(history(run)) + 13
        process = psutil.Popen([*COMMAND, *arguments], start_new_session=True)
        try:
            while len(history(run)) < wanted:
                assert process.poll() is None
                time.sleep(0.02)
            started = process.children(recursive=True)
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            assert process.wait(60) == (-9 if number == signal.SIGKILL else 130)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert all_end(started)
        (trial,) = json.loads(cli("inspect", run, "--json").out)["trials"]
        assert trial["status"] == "PAUSED"
        if number != signal.SIGKILL:
            assert trial["checkpoint"].endswith(f"{len(history(run)):06d}")
        arguments = ["resume", run]

    rollcast("resume", run, f"stop.iterations={ITERATIONS}")
    assert same_weights(latest_weights(run), latest_weights(finished[0]))
    assert learning_history(run) == learning_history(finished[0])
    assert tensorboard_steps(run) == [128 * n for n in range(1, ITERATIONS + 1)]


@pytest.mark.parametrize(
    ("fault", "runners", "pattern"),
    [
        ("nan", 0, "error: The env `.*Faulty` gave a NaN"),
        pytest.param(
            "raise",
            1,
            r"(?s)tiny_envs.py.*in step.*KeyError: 'the simulator broke'",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_failing_env_ends_the_run_and_keeps_the_last_checkpoint(
    cluster, tmp_path, cli, fault, runners, pattern
):
    env_config = {"fault": fault, "after": 32 * 12}
    file = write_experiment(
        tmp_path, f"{ENVS}:Faulty", env_config=env_config, num_env_runners=runners
    )
    done = rollcast("train", file, "--out", tmp_path / "run", "--address", cluster, status=1)
    assert re.search(pattern, done.stderr)
    (trial,) = json.loads(cli("inspect", "run", "--json").out)["trials"]
    assert (trial["status"], trial["checkpoint"][-6:]) == ("ERROR", "000010")
    assert trial["error"] in done.stderr
    assert_acts_like(Policy.load("run"), trial["checkpoint"], [1])


@pytest.mark.slow
def test_init_from_and_the_final_evaluation(finished, cluster, tmp_path):
    file = write_experiment(tmp_path, iterations=3, lr=0, seed=9, evaluation_interval=2)
    run = tmp_path / "run"
    rollcast("train", file, f"init_from={finished[0]}", "--out", run, "--address", cluster)
    assert same_weights(latest_weights(run), read_policy(finished[0])["weights"])
    evaluated = ["evaluation/env_runners/episode_return_mean" in row for row in history(run)]
    assert evaluated == [False, True, True]


@pytest.mark.slow
def test_the_example_env_on_two_runners_and_two_cpus(tmp_path, cli):
    rollcast("train", ROOT / "examples/corridor.yaml", "config.seed=0", "--cpus", 2, cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads(cli("evaluate", run, "--json").out)["return_mean"] == -10
