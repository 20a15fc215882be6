import contextlib
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest

import wandb_doubles
from helpers import COMMAND, history, pays, rollcast, write_experiment
from rollcast import InputError
from rollcast.experiment import resume
from rollcast.settings.experiment import Wandb
from rollcast.storage.runs import RunFolder
from rollcast.tracking.client import WandbLogger
from sweep_helpers import direct
from wandb_doubles import items, offline_runs

KEY = "0123456789abcdef" * 2 + "f00dfeed"
STEPS = "num_env_steps_sampled_lifetime"


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")


@pytest.fixture
def service(monkeypatch):
    with wandb_doubles.Service() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        server.answering.set()
        server.shutdown()


def upload(run, **settings):
    with WandbLogger(Wandb.parse(settings)) as tracker:
        tracker.follow(RunFolder(run))


def extended(run, steps):
    return resume.resumed_spec(RunFolder(run), {("stop", "env_steps"): steps})[0]


def test_evaluation_videos_are_uploaded(study_of, cli, tmp_path):
    section = {"mode": "offline", "log_videos": True}
    study = study_of(
        env="CartPole-v1", config={"evaluation_interval": 2}, stop={"iterations": 4}, wandb=section
    )
    direct(study, run := tmp_path / "run")
    upload(run, **section)
    (uploaded,) = offline_runs(run).values()
    rows = [items(record.item) for record in uploaded["history"]]
    assert ["evaluation/video/path" in row for row in rows] == [False, True] * 2
    assert len(list(run.glob("wandb/*/files/media/videos/**/*.mp4"))) == 2
    done = cli("train", tmp_path / "sweep.yaml", "config.evaluation_interval=null")
    assert "`wandb.log_videos` needs" in done.err


@pytest.mark.slow
def test_an_offline_sweep_and_its_resume(cluster, tmp_path):
    section = {"mode": "offline", "project": "p", "tags": ["a"], "notes": "n", "log_policy": True}
    file = write_experiment(
        tmp_path, pays(3, -1), wandb=section, sweep={"max_concurrent_trials": 1}
    )
    run = tmp_path / "run"
    rollcast("train", file, "--out", run, "--address", cluster, status=1)
    rollcast("resume", run, "stop.env_steps=192", "--address", cluster, status=1)

    (good_id, good), (_, failed) = sorted(offline_runs(run).items())
    assert good_id == f"{RunFolder(run).id}-00000"
    assert len(good["run"]) == 2
    described = {(r.project, r.run_group, *r.tags, r.notes) for r in good["run"] + failed["run"]}
    assert described == {("p", f"run-{RunFolder(run).id}", "a", "n")}
    assert items(good["config"][0].update)["env_config"] == {"pay": 3}

    rows = [items(record.item) for record in good["history"]]
    assert [(row["_step"], row[STEPS]) for row in rows] == [(32 * n, 32 * n) for n in range(1, 7)]
    loss = "learners/default_policy/vf_loss"
    assert [row[loss] for row in rows] == [row[loss] for row in history(run)]
    assert {metric.step_metric for metric in good["metric"] if metric.glob_name} == {STEPS}

    summary = {k: v for record in good["summary"] for k, v in items(record.update).items()}
    assert (summary["status"], summary["score"]) == ("TERMINATED", 3)
    files = {entry.path for entry in good["artifact"][-1].manifest.contents}
    assert files == {"policy.json", "weights.safetensors"}
    assert (good["exit"][-1].exit_code, failed["exit"][-1].exit_code) == (0, 1)


def test_rows_that_a_kill_made_a_trial_repeat_are_logged_once(study_of, tmp_path):
    run, study = tmp_path / "run", study_of(config={"env_config": {"pay": 1}})
    direct(study, run)
    upload(run, mode="offline")
    upload(run, mode="offline")  # nothing is new, so no run is opened
    RunFolder(run).trial("00000").checkpoints()[-1].path.rename(tmp_path / "lost")
    direct(extended(run, 192), run)
    upload(run, mode="offline")
    (found,) = offline_runs(run).values()
    assert len(found["run"]) == 2
    assert [items(record.item)[STEPS] for record in found["history"]] == list(range(32, 193, 32))


def test_another_project_gets_the_whole_history(study_of, tmp_path):
    run = tmp_path / "run"
    direct(study_of(config={"env_config": {"pay": 1}}), run)
    for project in ("one", "two"):
        upload(run, mode="offline", project=project)
    (found,) = offline_runs(run).values()
    assert ([record.project for record in found["run"]], len(found["history"])) == (
        ["one", "two"],
        8,
    )


def test_online_a_resume_goes_on_from_what_the_service_has(
    service, study_of, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    service.answering.set()
    run = tmp_path / "run"
    direct(study_of(config={"env_config": {"pay": 1}}), run)
    upload(run)
    ((run_id, rows),) = service.rows.items()
    del rows[2:]  # as if the connection had dropped
    direct(extended(run, 192), run)
    upload(run)
    assert [row[STEPS] for row in rows] == list(range(32, 193, 32))
    assert service.exit_codes == {run_id: 0}


@pytest.mark.slow
def test_a_stalled_service_holds_up_neither_training_nor_ctrl_c(service, cluster, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\n")
    section = {"api_key_file": "key"}
    file = write_experiment(tmp_path, {"env_config": {"pay": 1}}, stop={}, wandb=section)
    run = tmp_path / "run"
    command = [*COMMAND, "train", file, "--out", run, "--address", cluster]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        assert service.was_asked.wait(120)
        wanted = len(history(run)) + 200
        while len(history(run)) < wanted:
            assert process.poll() is None
            time.sleep(0.1)
        started = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=30)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert process.returncode == 130
    assert "W&B did not get everything" in printed
    assert not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert RunFolder(run).trial("00000").progress()["iterations"] == len(history(run))

    assert KEY not in printed
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert [path.name for path in files if KEY.encode() in path.read_bytes()] == ["key"]


def test_a_missing_key_is_reported_before_anything_starts(cli, tmp_path):
    done = cli("train", "cartpole", "wandb.project=p", "--out", "run")
    assert done.status == 2
    assert "there is no API key" in done.err
    assert not (tmp_path / "run").exists()


def test_the_key_from_netrc_and_a_malformed_one(tmp_path, monkeypatch):
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1:1 login user password {KEY}\n")
    (tmp_path / ".netrc").chmod(0o600)
    with WandbLogger(Wandb()):
        monkeypatch.setenv("WANDB_API_KEY", "my secret")
    with pytest.raises(InputError, match="does not have the form of one") as caught:
        WandbLogger(Wandb()).__enter__()
    assert "secret" not in str(caught.value)


def test_without_a_section_nothing_starts(tmp_path):
    before = psutil.Process().children()
    with WandbLogger(None) as tracker:
        tracker.follow(RunFolder(tmp_path))
        assert psutil.Process().children() == before
    assert not list(tmp_path.iterdir())
