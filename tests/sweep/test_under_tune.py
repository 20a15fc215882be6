"""Sweeps as whole commands, on the shared cluster."""

import contextlib
import json
import time

import psutil
import pytest

from helpers import (
    assert_acts_like,
    forked_command,
    history,
    pays,
    rollcast,
    same_weights,
    write_experiment,
)
from rollcast import Policy
from rollcast.experiment.spec import ExperimentSpec
from rollcast.policy.documents import read_policy
from rollcast.storage.runs import RunFolder
from rollcast.sweep.controller import SweepController
from rollcast.sweep.jobs import Jobs
from rollcast.sweep.launchers.tune_adapters import SearcherAdapter
from sweep_helpers import direct

PID_ENV = """
import os, pathlib, gymnasium
def make():
    pathlib.Path(__file__).with_name(f"pid-{os.getpid()}").touch()
    return gymnasium.make("Pendulum-v1", max_episode_steps=8)
"""


def trials_of(cli, run):
    return json.loads(cli("inspect", run, "--json").out)["trials"]


@pytest.mark.slow
def test_pbt_reuses_its_actors_and_gets_the_results_of_fresh_ones(cluster, tmp_path):
    (tmp_path / "own.py").write_text(PID_ENV)
    sweep = {"scheduler": "pbt", "num_samples": 4, "interval_steps": 32, "max_concurrent_trials": 2}
    config = {"lr": {"loguniform": [1e-4, 1e-1]}, "normalize_observations": True}
    sweep["confirm"] = {"top": 2, "seeds": 2}
    file = write_experiment(tmp_path, config, env="own.py:make", sweep=sweep)
    run = tmp_path / "run"
    done = rollcast("train", file, "--out", run, "--address", cluster)
    assert "95% interval" in done.stdout
    assert done.stdout.endswith(f"\n{run}\n")
    assert len(list(tmp_path.glob("pid-*"))) <= 1 + 3  # the command's own, for 20 jobs

    alone = direct(ExperimentSpec.of(RunFolder(run)), tmp_path / "alone")
    assert len(alone.trials) == 8
    for trial in alone.trials:
        paths = (tmp_path / name / "trials" / trial for name in ("run", "alone"))
        assert same_weights(*(read_policy(path)["weights"] for path in paths))


def test_a_failed_trial_is_listed_and_the_others_go_on(cluster, tmp_path, cli):
    file = write_experiment(tmp_path, pays(2, -1, 5), sweep={"max_concurrent_trials": 1})
    done = rollcast("train", file, "--out", "run", "--address", cluster, status=1, cwd=tmp_path)
    assert "trial 00001 (env_config.pay=-1) failed: ValueError: cannot pay that" in done.stderr
    trials = trials_of(cli, "run")
    assert [(t["status"], t["episode_return"]) for t in trials] == [
        ("TERMINATED", 5),
        ("TERMINATED", 2),
        ("ERROR", None),
    ]
    assert "cannot pay that" in cli("inspect", "run").out
    assert_acts_like(Policy.load("run"), trials[0]["checkpoint"], [1])
    assert "pay: 5" in cli("train", "run/best.yaml", "--dry-run").out


@pytest.mark.slow
def test_a_killed_sweep_goes_on_where_it_was(cluster, tmp_path, cli):
    sweep = {"scheduler": "asha", "max_concurrent_trials": 1}
    file = write_experiment(tmp_path, pays(9, 10, 1, 2, 11), stop={"env_steps": 9000}, sweep=sweep)
    run = tmp_path / "run"
    process = psutil.Popen([*forked_command(), "train", file, "--out", run, "--address", cluster])
    try:
        while len(history(run, "00001")) < 15:
            assert process.poll() is None
            time.sleep(0.02)
        assert "another process" in cli("resume", run).err
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()
    finished = history(run, "00000")

    rollcast("resume", run, "--address", cluster)
    assert history(run, "00000") == finished
    assert [row["training_iteration"] for row in history(run, "00001")] == list(range(1, 283))
    ends = [(trial["episode_return"], trial["ended_by"]) for trial in trials_of(cli, run)]
    assert ends == [(11, "stop"), (10, "stop"), (9, "stop"), (2, "scheduler"), (1, "scheduler")]


@pytest.mark.slow
def test_the_time_budget_ends_a_search_that_would_not(cluster, tmp_path, cli):
    sweep = {"time_budget_s": 15, "max_concurrent_trials": 1}
    file = write_experiment(tmp_path, pays(1, 2), stop={}, sweep=sweep)
    rollcast("train", file, "--out", tmp_path / "run", "--address", cluster)
    (trial,) = trials_of(cli, "run")
    assert (trial["status"], trial["ended_by"]) == ("TERMINATED", "time_budget")
    assert "has finished" in cli("resume", "run").err


def test_optuna_waits_for_results_when_gpus_limit_the_trials(cluster, study_of, tmp_path):
    config = {"num_gpus_per_learner": 1, "lr": {"uniform": [0, 1]}}
    spec = study_of(config=config, sweep={"searcher": "optuna", "num_samples": 20})
    controller = SweepController(spec, RunFolder.create(tmp_path / "run", spec.as_yaml(), {}))
    searcher = SearcherAdapter(controller, Jobs(controller))
    proposed = [searcher.suggest(str(number)) for number in range(20)]
    assert len(list(filter(None, proposed))) == 2  # the cluster has 2 GPUs, and 8 CPUs
