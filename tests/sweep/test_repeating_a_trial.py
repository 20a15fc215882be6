"""The command that `inspect` and the report print trains a trial again, alone."""

import html
import json
import shlex

import numpy as np
import pytest

from helpers import history, latest_weights, same_weights, write_experiment
from rollcast.experiment import resolve
from sweep_helpers import direct, tiny

RUN = "it's $HOME; a run"
RATES = {"lr": {"loguniform": [1e-3, 1e-1]}, "seed": 0}


@pytest.fixture
def trials_of(cli, tmp_path):
    def trials_of(values=None):
        if values:
            direct(resolve.load(values, {})[0], tmp_path / RUN)
        trials = json.loads(cli("inspect", RUN, "--json").out)["trials"]
        return sorted(trials, key=lambda trial: trial["id"])

    return trials_of


@pytest.fixture
def repeat(cli, tmp_path):
    """Run a trial's command. Returns the trial's last weights, the repeat's, and its notices."""

    def repeat(trial, *overrides):
        program, *arguments = shlex.split(trial["repeat"])
        done = cli(*arguments, *overrides, "--local", "--out", out := f"again/{trial['id']}")
        assert (program, done.status) == ("rollcast", 0), done.err
        assert [each.name for each in (tmp_path / out / "trials").iterdir()] == ["00000"]
        return latest_weights(f"{RUN}/trials/{trial['id']}"), latest_weights(out), done.err

    return repeat


def test_a_trial_of_a_sweep_repeats_exactly_to_where_its_scheduler_stopped_it(
    trials_of, repeat, cli
):
    config = {"lr": {"schedule": "linear", "start": 0.01}, "gamma": {"uniform": [0.5, 1]}}
    sweep = {"scheduler": "asha", "grace_steps": 64, "seed": 0}
    config |= {"env_config": {"pay": {"grid_search": [3, 1]}}}
    trials = trials_of(tiny(config, sweep=sweep))
    assert [trial["ended_by"] for trial in trials] == ["stop", "scheduler"]
    for trial in trials:
        first, again, _ = repeat(trial)
        assert same_weights(first, again)
        assert len(history(f"again/{trial['id']}")) == trial["iterations"]
    assert trials[0]["repeat"] in cli("inspect", RUN).out
    assert trials[1]["repeat"] in cli("inspect", f"{RUN}/trials/00001").out


def test_the_report_prints_the_command(trials_of, cli, tmp_path):
    _, best = trials_of(tiny({"env_config": {"pay": {"grid_search": [1, 3]}}}))
    assert cli("report", RUN).status == 0
    assert best["repeat"] in html.unescape((tmp_path / RUN / "report.html").read_text())


def test_a_trial_of_a_study_repeats_with_its_methods_and_envs_overrides(trials_of, repeat):
    values = tiny(seeds=[4, 5], stop={"iterations": 1})
    del values["env"]
    values["envs"] = {"CartPole-v1": {}, "Pendulum-v1": {"stop.iterations": 2}}
    values["methods"] = {"fast": {"config.lr": 0.05}}
    cell = ("fast", "Pendulum-v1", 5)
    (trial,) = (t for t in trials_of(values) if (t["method"], t["env_name"], t["seed"]) == cell)
    first, again, _ = repeat(trial)
    assert same_weights(first, again)


def test_under_pbt_a_trial_repeats_its_schedule(trials_of, repeat):
    config = RATES | {"env_config": {"pay": 1}}
    sweep = {"scheduler": "pbt", "num_samples": 2, "interval_steps": 64, "metric": "total_loss"}
    kept, replaced = sorted(trials_of(tiny(config, sweep=sweep)), key=lambda t: len(t["exploits"]))
    first, again, notices = repeat(kept)
    assert same_weights(first, again)
    assert "took over" not in notices

    assert "took over another's weights" in repeat(replaced)[2]
    rate = "learners/default_policy/default_optimizer_learning_rate"
    lineage = history(RUN, kept["id"])[:2] + history(RUN, replaced["id"])[2:]
    repeated = history(f"again/{replaced['id']}")
    assert [row[rate] for row in repeated] == [row[rate] for row in lineage]


def test_a_member_of_a_pack_repeats_up_to_rounding(trials_of, repeat, cli, tmp_path):
    file = write_experiment(tmp_path, RATES, env="CartPole-v1", sweep={"num_samples": 2, "pack": 2})
    assert cli("train", file, "--local", "--out", RUN).status == 0
    member = trials_of()[1]
    first, again, notices = repeat(member)
    assert "is part of a pack" in notices
    for name, weights in first.items():
        np.testing.assert_allclose(again[name], weights, atol=1e-4)


def test_a_repeat_takes_overrides_and_needs_its_run(trials_of, repeat, cli, tmp_path):
    (trial,) = trials_of(tiny({"env_config": {"pay": 1}}, stop={"iterations": 1}))
    repeat(trial, "stop.iterations=2")
    assert len(history("again/00000")) == 2
    (tmp_path / RUN / "trials/00000").rename(tmp_path / "again/loose")
    assert "only inside its run" in cli("train", "again/loose").err


def test_a_repeat_tells_of_settings_that_a_resume_changed(trials_of, repeat, cli):
    (trial,) = trials_of(tiny({"env_config": {"pay": 1}}, stop={"iterations": 1}))
    assert cli("resume", RUN, "stop.iterations=2", "config.lr=0.1", "--local").status == 0
    assert "A resume changed the settings" in repeat(trial)[2]
