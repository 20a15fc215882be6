"""`submit` and `jobs`, against the cluster that `cluster/local.py` starts."""

import contextlib
import http.server
import json
import runpy
import shutil
import socket
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import requests

import recordings
import wandb_doubles
from helpers import ROOT, history, latest_weights, rollcast
from rollcast import InputError, Policy
from rollcast.algorithms.ppo.settings import PPOSettings
from rollcast.experiment import resolve
from rollcast.jobs import bundle, client
from rollcast.jobs.overrides import check_config
from rollcast.settings import overrides
from servers import local_cluster, over_http, play, serving, wait_until

WANDB_KEY = "0123456789abcdef" * 2 + "01234567"
DT = "{run: DT, data: '*.csv', stop: {iterations: 1}, config: {seed: 0}}"
SWEEP = """
env: corridor.py:Corridor
stop: {env_steps: 12_000}
config:
  seed: 0
  lr: {grid_search: [0, 3e-3]}
  max_episode_steps: 50
  num_env_runners: 2
  num_learners: 2
  train_batch_size_per_learner: 512
"""


@pytest.fixture(scope="module")
def terminal(_own_cache, s3):
    with local_cluster(workers=1, cpus=2) as (terminal, nodes):
        yield terminal
        family = [each for node in nodes for each in (node, *node.children(recursive=True))]
    assert not [p for p in psutil.wait_procs(family, timeout=5)[1] if p.status() != "zombie"]


@pytest.fixture
def here(cli, terminal, monkeypatch):
    """`cli`, in a terminal that is set up for the cluster."""
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN_PATH", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.setenv(name, terminal[name])
    return cli


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "my project; $x").mkdir()
    shutil.copy(ROOT / "examples/corridor.py", folder)
    (folder / "sweep.yaml").write_text(SWEEP)
    return folder


def followed(cli, job_id):
    logs = cli("jobs", "logs", job_id, "--follow").out
    return json.loads(cli("jobs", "status", job_id, "--json").out), logs


@contextlib.contextmanager
def unreliable(dashboard, faults):
    """Yield the URL of a proxy whose answers about jobs suffer these faults, one each."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults and self.path.startswith("/api/jobs/") else None
            if fault == "silence":
                self.rfile.read()  # until the client gives up
            elif fault == "bad gateway":
                self.send_error(502)
            elif fault != "drop":
                answer = requests.get(dashboard + self.path, headers=dict(self.headers))
                self.send_response(answer.status_code)
                self.send_header("Content-Length", str(len(answer.content)))
                self.end_headers()
                self.wfile.write(answer.content[: 5 if fault == "cut" else None])

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


def test_a_submitted_job_trains_from_the_files_that_it_was_sent(
    here, terminal, project, tmp_path, monkeypatch
):
    changes = ["config.lr=3e-4", "config.num_env_runners=0", "config.num_learners=0"]
    changes += ["stop.env_steps=1024", "--out", tmp_path / "run"]
    job_id = here("submit", project / "sweep.yaml", *changes, "--no-wait").out.strip()
    shutil.rmtree(project)  # so the job can only have what was shipped
    status, logs = followed(here, job_id)
    assert (status["status"], status["exit_status"]) == ("SUCCEEDED", 0), logs
    assert logs.endswith(f"{tmp_path / 'run'}\n")
    (trial,) = json.loads(here("inspect", "run", "--json").out)["trials"]
    assert (trial["status"], trial["env_steps"]) == ("TERMINATED", 1024)
    assert json.loads(here("jobs", "list", "--json").out)["jobs"][-1] == status

    done = here("jobs", "resume", job_id, "config.api_key=secret")
    assert (done.status, "`config.api_key` is not" in done.err) == (2, True), done.err
    assert json.loads(here("jobs", "list", "--json").out)["jobs"][-1] == status

    monkeypatch.setattr(client, "_POLL_S", 0.01)
    monkeypatch.setattr(client, "_REQUEST_TIMEOUT_S", 1)
    faults = ["drop", "bad gateway", None, "silence", "cut"]
    with unreliable(terminal["RAY_API_SERVER_ADDRESS"], faults) as url:
        assert here("jobs", "logs", job_id, "--follow", "--address", url).out == logs
        assert not faults
        monkeypatch.setattr(client, "_PATIENCE_S", 0.1)
        faults += ["drop"] * 100
        assert "No Ray dashboard" in here("jobs", "logs", job_id, "--follow", "--address", url).err


def test_a_resumes_config_is_checked_as_far_as_it_can_be_without_the_run():
    def check(*arguments):
        check_config(overrides.parse([f"config.{each}" for each in arguments]), PPOSettings)

    for bad in ("lrr=1", "lr=fast", "gamma=2", "model.use_lsmt=true", "model={use_lsmt: true}"):
        with pytest.raises(InputError, match=f"`config.{bad.partition('=')[0]}"):
            check(bad)
    check("lambda_=0.9", "framework=torch", "env_config.any=1", "gamma.choice=[0.9]")
    # These depend on the saved settings, and do not fit the defaults.
    check("lr.end=0", "minibatch_size=100_000", "model.lstm_use_prev_action=true")


@pytest.mark.slow
def test_submit_a_sweep_of_an_own_env_then_serve_its_winner(here, terminal, project, tmp_path):
    run, url = tmp_path / "a run's folder", terminal["RAY_API_SERVER_ADDRESS"]
    (project / "key").write_text(WANDB_KEY)
    flags = [
        "wandb={mode: offline, api_key_file: key}",
        "--address",
        url,
        "--out",
        run,
        "--no-wait",
    ]
    job_id = rollcast(
        "submit", "sweep.yaml", *flags, cwd=project, env=terminal | {"WANDB_API_KEY": WANDB_KEY}
    ).stdout.strip()
    shutil.rmtree(project)  # so the job can only have what was shipped
    status, logs = followed(here, job_id)
    assert (status["status"], status["exit_status"]) == ("SUCCEEDED", 0), logs

    token = Path(terminal["RAY_AUTH_TOKEN_PATH"]).read_text()
    listed = requests.get(f"{url}/api/jobs/", headers={"Authorization": f"Bearer {token}"}).text
    assert job_id in listed
    stored = "".join(file.read_text() for file in run.rglob("*.json"))
    assert not [secret for secret in (token, WANDB_KEY) if secret in listed + logs + stored]
    assert len(wandb_doubles.offline_runs(run)) == 2
    assert str(project / "key") not in (run / "experiment.yaml").read_text()

    assert json.loads(here("inspect", run, "--json").out)["trials"][0]["config"]["lr"] == 3e-3
    env = gym.wrappers.TimeLimit(runpy.run_path(ROOT / "examples/corridor.py")["Corridor"](), 50)
    with serving(run) as server:
        assert play(env, over_http(server))[1] == -8


@pytest.mark.slow
@pytest.mark.parametrize("out", ["run", "s3://bucket/stopped"])
def test_a_stopped_job_leaves_a_checkpoint_and_resumes(here, project, out):
    changes = ["config.lr=3e-4", "config.num_env_runners=0", "config.num_learners=0"]
    changes += ["stop.env_steps=1e9", "checkpoint.interval=7", "config.compile=false"]
    job_id = here("submit", project / "sweep.yaml", *changes, "--out", out, "--no-wait").out.strip()

    def trial():
        return [*json.loads(here("inspect", out, "--json").out or "{}").get("trials", []), {}][0]

    def is_saved():
        time.sleep(1)
        assert "FAILED" not in here("jobs", "status", job_id).out, here("jobs", "logs", job_id).out
        return trial().get("checkpoint")

    wait_until(is_saved)
    assert "is still running" in here("jobs", "resume", job_id).err
    assert here("jobs", "stop", job_id).out == "STOPPED\n"
    stopped = trial()
    assert (stopped["status"], int(stopped["checkpoint"][-6:]) * 512) == (
        "PAUSED",
        stopped["env_steps"],
    )
    assert "Interrupted" in here("jobs", "logs", job_id).out

    changes = [f"stop.env_steps={stopped['env_steps'] + 1024}", "config.lr=1e-4"]
    done = here("jobs", "resume", job_id, *changes)
    assert done.status == 0, done.err
    assert (trial()["status"], trial()["env_steps"]) == ("TERMINATED", stopped["env_steps"] + 1024)
    jobs = json.loads(here("jobs", "list", "--json").out)["jobs"][-2:]
    assert [job["status"] for job in jobs] == ["STOPPED", "SUCCEEDED"]


@pytest.mark.slow
def test_a_resumed_job_takes_rllibs_names_and_lists_no_secret(here, terminal, project, tmp_path):
    (project / "shop.py").write_text(
        "import gymnasium\ndef Shop(password): return gymnasium.make('CartPole-v1')"
    )
    (project / "old.yaml").write_text(
        "old: {run: PPO, env: 'shop.py:Shop', stop: {training_iteration: 1}, config:"
        " {num_workers: 0, train_batch_size: 128, num_sgd_iter: 1, env_config: {password: pw-1}}}"
    )
    first = here("submit", project / "old.yaml", "--out", tmp_path / "run")
    secret = "second $x 'y'"
    changes = ["stop.training_iteration=2", "config.num_sgd_iter=3"]
    done = here(
        "jobs", "resume", first.out.strip(), *changes, f"config.env_config.password={secret}"
    )
    assert done.status == 0, done.err
    assert [row["num_updates_lifetime"] for row in history(tmp_path / "run")] == [1, 4]
    assert secret in (tmp_path / "run/experiment.yaml").read_text()

    token = Path(terminal["RAY_AUTH_TOKEN_PATH"]).read_text()
    url, headers = terminal["RAY_API_SERVER_ADDRESS"], {"Authorization": f"Bearer {token}"}
    listed = requests.get(f"{url}/api/jobs/", headers=headers).text
    assert done.out.strip() in listed
    assert not [each for each in ("pw-1", "second $x") if each in listed + first.err + done.err]


@pytest.mark.slow
def test_a_small_dataset_and_init_from_travel_with_the_job(here, project, tmp_path):
    recordings.save_csv(project / "logs.csv", recordings.dial())
    (project / "dt.yaml").write_text(DT)
    assert here("submit", project / "dt.yaml", "--out", project / "first").status == 0
    changes = [f"init_from={project / 'first'}", "config.num_learners=1", "--out", "second"]
    job_id = here("submit", project / "dt.yaml", *changes, "--no-wait").out.strip()
    shutil.rmtree(project)
    status, logs = followed(here, job_id)
    assert status["status"] == "SUCCEEDED", logs
    assert len(history(tmp_path / "second")) == 1
    # The same two runs, trained here, end in the policy that the jobs have trained.
    (tmp_path / "dt.yaml").write_text(DT)
    recordings.save_csv(tmp_path / "logs.csv", recordings.dial())
    rollcast("train", "dt.yaml", "--out", "first here", cwd=tmp_path)
    changes = ["init_from=first here", "config.num_learners=1", "--out", "second here"]
    rollcast("train", "dt.yaml", *changes, cwd=tmp_path)
    np.testing.assert_equal(
        latest_weights(tmp_path / "second"), latest_weights(tmp_path / "second here")
    )
    shipped, local = (Policy.load(run).start_episode() for run in ("second", "second here"))
    assert shipped.act([0]) == local.act([0])


@pytest.mark.slow
def test_an_own_algorithm_and_encoder_travel_with_the_job(here, project, tmp_path):
    for name in ("a2c.py", "a2c.yaml", "fourier.py"):
        shutil.copy(ROOT / "examples" / name, project)
    changes = [
        f"config.model.custom_encoder={project}/fourier.py:FourierEncoder",
        "stop.iterations=2",
    ]
    changes += ["config.num_env_runners=1", "config.num_learners=1", "--out", tmp_path / "run"]
    job_id = here("submit", project / "a2c.yaml", *changes, "--no-wait").out.strip()
    project.rename(away := tmp_path / "away")
    status, logs = followed(here, job_id)
    assert status["status"] == "SUCCEEDED", logs
    away.rename(project)
    assert "`config.lrr` is not" in here("jobs", "resume", job_id, "config.lrr=1").err
    with serving(tmp_path / "run", "--allow-code", "--replicas", 1) as server:
        assert play(gym.make("CartPole-v1"), over_http(server))[1] > 0


@pytest.mark.slow
def test_a_study_runs_as_a_job_in_a_bucket_and_a_resumed_job_adds_a_method(here, project):
    shutil.copy(ROOT / "examples/a2c.py", project)
    study = {
        "seeds": [0, 1],
        "stop": {"iterations": 2},
        "config": {"train_batch_size_per_learner": 256, "evaluation_interval": 2},
        "envs": {"CartPole-v1": {}, "corridor": {"env": "corridor.py:Corridor"}},
        "methods": {"PPO": {}, "mine": {"run": "a2c.py:A2C"}},
    }
    study["config"] |= {"max_episode_steps": 20, "evaluation_duration": 2}
    (project / "study.yaml").write_text(json.dumps(study))
    out = "s3://bucket/study"
    job_id = here("submit", project / "study.yaml", "--out", out, "--no-wait").out.strip()
    status, logs = followed(here, job_id)
    assert status["status"] == "SUCCEEDED", logs
    before = json.loads(here("compare", out, "--json").out)["methods"]
    done = here("jobs", "resume", job_id, "methods.slow={config.lr: 1e-5}")
    assert done.status == 0, done.err
    after = json.loads(here("compare", out, "--json").out)["methods"]
    assert [*after] == ["PPO", "mine", "slow"]
    assert all(after[name]["envs"] == before[name]["envs"] for name in before)
    assert [len(scores) for each in after.values() for scores in each["envs"].values()] == [2] * 6


@pytest.mark.slow
def test_iql_and_then_sac_on_the_same_logs_run_as_jobs(here, tmp_path):
    here("collect", "random", "--env", "Pendulum-v1", "--episodes", 2, "--out", "log.parquet")
    common = ["data.paths=log.parquet", "stop.iterations=1", "config.evaluation_duration=1"]
    common += ["config.evaluation_interval=1", "config.seed=0"]
    online = ["init_from=iql", "config.num_steps_sampled_before_learning_starts=900"]
    online += ["config.q_model_config.fcnet_use_layernorm=true"]
    for name, changes in {"iql": [], "sac": online}.items():
        done = here("submit", f"pendulum-{name}", *common, *changes, "--out", tmp_path / name)
        assert done.status == 0, done.err
    (offline,), (first,) = history(tmp_path / "iql"), history(tmp_path / "sac")
    key = "evaluation/env_runners/episode_return_mean"
    assert (first[f"initial_{key}"], first["num_updates_lifetime"]) == (offline[key], 100)


@pytest.mark.slow
def test_submit_exits_with_the_jobs_status(here, project):
    done = here("submit", project / "sweep.yaml", "config.num_env_runners=8")
    assert (done.status, "but the cluster has 4" in done.err) == (2, True), done.err
    faulty = [
        f"env={ROOT}/tests/support/tiny_envs.py:Faulty",
        "config.env_config={fault: raise, after: 9}",
    ]
    done = here("submit", "cartpole", *faulty, "--out", "run")
    assert (done.status, "the simulator broke" in done.err) == (1, True), done.err


def test_bad_input_is_one_line_and_submits_nothing(here, project, monkeypatch):
    def refusal(*arguments):
        done = here(*arguments)
        assert (done.status, done.err.count("\n")) == (2, 1), done.err
        return done.err

    before, file = here("jobs", "list", "--json").out, project / "sweep.yaml"
    assert "`config.lrr`" in refusal("submit", file, "config.lrr=1")
    assert "`wandb.api_key` is not" in refusal("jobs", "resume", "x", "wandb.api_key=secret")
    assert "There is no job `../x`" in refusal("jobs", "logs", "../x")
    assert "dashboard, like" in refusal("submit", file, "--address", "127.0.0.1:6379")
    assert "s3://no-such-bucket" in refusal("submit", file, "--out", "s3://no-such-bucket/run")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert f"No Ray dashboard answers at {url}" in refusal("submit", file, "--address", url)
    (project / "videos/first").mkdir(parents=True)
    with (project / "videos/first/long.mp4").open("wb") as big:
        big.truncate(120 << 20)
    assert "videos (120 MB)" in refusal("submit", file)
    assert here("jobs", "list", "--json").out == before

    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-one")
    told = refusal("submit", file)
    assert ("refuses this token" in told, "not-the-one" in told) == (True, False)


def packed(shipped, project):
    shipped.pack(folder := project.with_name("job"))
    assert (folder / "rollcast/algorithms/ppo/__init__.py").is_file()
    copy = Path(f"{folder}/_shipped{project}")
    return {str(file.relative_to(copy)) for file in copy.rglob("*") if file.is_file()}


def test_what_is_shipped_and_what_is_left_out(project, monkeypatch):
    left_out = [".git/HEAD", ".env", "env/pyvenv.cfg", "env/lib/x.py", "runs/a/b", "old/run.json"]
    left_out += ["key[1].txt", "secrets.env", "token", "maps/own.log", "build/x"]
    for name in ["maps/level.txt", *left_out]:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text("x")
    (project / "maps/loop").symlink_to(project)
    (project / ".gitignore").write_text("*.log\nbuild/\ncorridor.py")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(project / "token"))
    shipped = bundle.JobBundle.of(
        resolve.load(project / "sweep.yaml", {})[1], f"{project}/key[1].txt"
    )
    assert packed(shipped, project) == {"corridor.py", "sweep.yaml", "maps/level.txt"}


def test_a_large_dataset_beside_the_code_stays_behind(project, monkeypatch, caplog):
    monkeypatch.setattr(bundle, "SMALL_DATASET", 10)
    (project / "logs").mkdir()
    recordings.save_csv(project / "logs/a.csv", recordings.dial())
    (project / "sweep.yaml").write_text(
        "{run: DT, env: 'corridor.py:Corridor', data: logs, stop: {iterations: 1}}"
    )
    shipped = bundle.JobBundle.of(resolve.load(project / "sweep.yaml", {})[1], None)
    assert packed(shipped, project) == {"corridor.py", "sweep.yaml"}
    assert "is not shipped" in caplog.text
