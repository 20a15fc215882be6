"""A sweep whose trials train in packs ends as one of single trials would."""

import json
import re
import sys
import time

import psutil
import pytest

import rollcast as api
from helpers import (
    ROOT,
    forked_command,
    forking_python,
    history,
    latest_weights,
    pays,
    rollcast,
    same_weights,
    write_experiment,
)
from rollcast.engine.pack import Pack
from rollcast.errors import CannotPack
from rollcast.experiment import resolve
from rollcast.experiment.packed_trials import PackedTrials
from rollcast.storage.runs import RunFolder
from servers import running, wait_until
from sweep_helpers import tiny
from wandb_doubles import items, offline_runs

RATES = {"lr": {"loguniform": [1e-4, 1e-2]}}
PBT = {"scheduler": "pbt", "num_samples": 4, "interval_steps": 32, "seed": 0, "pack": 4}
BY_LOSS = {"metric": "total_loss", "mode": "min"}
OWN = """
import os, pathlib, signal
from rollcast.algorithms import PPO, PPOObjective, PPOSettings
from tiny_envs import Noise

class Pull(PPOSettings):
    pull: float = 1.0

class Literal(PPOObjective):
    def loss(self, batch):
        return {name: self.settings.pull * term for name, term in super().loss(batch).items()}

class Pulled(PPO):
    settings_class, objective_class = Pull, Literal

class Crashing(Noise):
    def __init__(self, marker=None):
        super().__init__(length=5)
        self.marker, self.count = marker, 0

    def step(self, action):
        self.count += 1
        if self.count == 40 and self.marker and not os.path.exists(self.marker):
            if self.marker != "always":
                pathlib.Path(self.marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
"""


@pytest.fixture
def packs(monkeypatch):
    """The packs that this process opens."""
    opened, init = [], PackedTrials.__init__
    monkeypatch.setattr(PackedTrials, "__init__", lambda *a: (opened.append(a[1]), init(*a))[1])
    return opened


@pytest.fixture
def quick_cli(cli, monkeypatch):
    monkeypatch.setattr(sys, "executable", forking_python())
    return cli


def records(run):
    return [trial.record() for trial in RunFolder(run).trials()]


def trained(tmp_path, config, **changes):
    env = {} if "env_config" in config else {"env": "CartPole-v1"}
    api.train(tiny(config, **env, **changes), out=tmp_path / "run", local=True, progress=False)
    return records(tmp_path / "run")


def assert_all_packed(trials):
    assert all(trial.pack is not None and not trial.left_pack for trial in trials)


def assert_same_trials(run, other):
    assert [t.latest_params for t in records(run)] == [t.latest_params for t in records(other)]
    for trial in records(run):
        paths = [each / "trials" / trial.id for each in (run, other)]
        assert same_weights(*map(latest_weights, paths))
        assert len(history(run, trial.id)) == len(history(other, trial.id))


def test_asha_gives_a_stopped_members_slot_to_the_next_trial(tmp_path, packs):
    sweep = {"scheduler": "asha", "grace_steps": 64, "pack": 3}
    trials = trained(tmp_path, pays(1, 9, -1, 2, 10), sweep=sweep)
    assert [t.ended_by for t in trials] == ["scheduler", "stop", None, "scheduler", "stop"]
    assert "cannot pay that" in trials[2].error
    assert [len(history(tmp_path / "run", t.id)) for t in trials] == [2, 4, 0, 2, 4]
    assert_all_packed(t for t in trials if not t.error)
    assert packs == [3]


def test_pbt_and_confirmation_stay_in_their_packs(tmp_path, packs):
    sweep = PBT | BY_LOSS | {"num_samples": 3, "confirm": {"top": 1, "seeds": 2}}
    trials = trained(tmp_path, RATES, sweep=sweep)
    assert_all_packed(trials)
    assert packs == [3, 2]
    assert any(trial.exploits for trial in trials)
    for trial in trials[:3]:
        rate = history(tmp_path / "run", trial.id)[-1]
        key = "learners/default_policy/default_optimizer_learning_rate"
        assert rate[key] == pytest.approx(trial.latest_params["config.lr"])


def test_a_loss_that_reads_a_python_number_packs_only_the_trials_that_share_it(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    config = {"lr": {"grid_search": [1e-3, 1e-2]}, "pull": {"grid_search": [1.0, 2.0]}}
    trials = trained(tmp_path, config, run=f"{tmp_path}/own.py:Pulled", sweep={"pack": 4})
    assert_all_packed(trials)
    assert [(trial.pack, trial.slot) for trial in trials] == [(0, 0), (1, 0), (0, 1), (1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "tensor"])
def test_every_float_of_ppo_may_differ_between_members(tmp_path, mode):
    fixed = {"use_kl_loss": True, "value_loss": "huber", "gym_env_vectorize_mode": mode}
    fixed |= {"normalize_rewards": True, "dual_clip": {"uniform": [2, 3]}}
    names = [
        *("lr", "gamma", "lambda", "clip_param", "ewma_decay", "entropy_coeff", "vf_loss_coeff"),
        *("huber_delta", "value_clip_range", "vf_clip_param", "kl_coeff", "kl_target", "target_kl"),
        *(
            "desired_kl",
            "adam_epsilon",
            "weight_decay",
            "grad_clip",
            "reward_scale",
        ),
    ]
    config = fixed | {name: {"uniform": [0.1, 0.9]} for name in names}
    trials = trained(tmp_path, config, sweep={"num_samples": 2, "pack": 2, "seed": 0})
    assert_all_packed(trials)
    assert [trial.ended_by for trial in trials] == ["stop"] * 2


def test_a_member_that_cannot_stay_goes_on_alone(tmp_path, monkeypatch, caplog):
    def train(pack):
        result = together(pack)
        if 1 in pack.members and pack.members[1].driver.iteration == 3:
            result.failures[1] = CannotPack("its envs spend steps on resets")
        return result

    together = Pack.train
    monkeypatch.setattr(Pack, "train", train)
    trials = trained(tmp_path, pays(1, 2), sweep={"pack": 2}, checkpoint={"interval": 2})
    assert [(t.ended_by, t.left_pack) for t in trials] == [("stop", False), ("stop", True)]
    assert [row["training_iteration"] for row in history(tmp_path / "run", "00001")] == [1, 2, 3, 4]
    assert "trains alone. Its envs spend steps on resets." in caplog.text


@pytest.mark.slow
def test_trials_of_dqn_share_a_pack(tmp_path):
    config = {"target_network_update_freq": {"grid_search": [16, 32]}, **RATES}
    config |= {"num_steps_sampled_before_learning_starts": 32, "model": {"fcnet_hiddens": [8]}}
    config["min_sample_timesteps_per_iteration"] = 64
    values = {"run": "DQN", "env": "CartPole-v1", "stop": {"env_steps": 128}, "config": config}
    api.train(values | {"sweep": {"pack": 2}}, out=tmp_path / "run", local=True, progress=False)
    assert_all_packed(trials := records(tmp_path / "run"))
    assert [(t.ended_by, t.slot) for t in trials] == [("stop", 0), ("stop", 1)]


def test_the_manuals_search_has_256_trials(tmp_path):
    page = (ROOT / "docs/sweeps.md").read_text()
    (tmp_path / "wide.yaml").write_text(re.search(r"## Packs.*?```yaml\n(.*?)```", page, re.S)[1])
    assert resolve.load(tmp_path / "wide.yaml", {})[0].num_search_trials == 256


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [{"num_samples": 10, "pack": 3, "seed": 0}, PBT | BY_LOSS])
def test_a_killed_sweep_equals_an_unbroken_one(tmp_path, sweep):
    changes = {
        "env": "CartPole-v1",
        "stop": {"env_steps": 640},
    }
    changes["checkpoint"] = {"interval": 3, "interval_s": 0.02}
    file, run = write_experiment(tmp_path, RATES, sweep=sweep, **changes), tmp_path / "run"
    assert "packs of" in rollcast("train", file, "--out", tmp_path / "whole").stderr
    process = psutil.Popen([*forked_command(), "train", file, "--out", run])
    try:
        while not (run / "trials/00001").exists() or not RunFolder(run).trial("00001").progress():
            assert process.poll() is None
            time.sleep(0.005)
    finally:
        process.kill()
        process.wait()
    assert any(trial.status != "TERMINATED" for trial in records(run))
    rollcast("resume", run)
    assert_all_packed(records(run))
    assert_same_trials(run, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("sweep", [{"num_samples": 5, "seed": 0}, PBT | BY_LOSS])
def test_tune_places_packs_and_gets_the_same_results(cluster, tmp_path, cli, sweep):
    file = write_experiment(tmp_path, RATES, env="CartPole-v1", sweep=sweep | {"pack": 2})
    rollcast("train", file, "--out", tmp_path / "run", "--address", cluster)
    assert cli("train", file, "--out", "here", "--local").status == 0
    assert_all_packed(records(tmp_path / "run"))
    assert_same_trials(tmp_path / "run", tmp_path / "here")


@pytest.mark.slow
def test_a_pack_whose_process_dies_restarts_and_then_only_the_culprit_fails(quick_cli, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    config = {"seed": 0, "env_config": {"marker": {"grid_search": ["", "once", "always"]}}}
    changes = {"env": "own.py:Crashing", "checkpoint": {"interval": 1}, "max_failures": 2}
    file = write_experiment(tmp_path, config, sweep={"pack": 3}, **changes)
    done = quick_cli("train", file, "--out", "run")
    assert "A pack restarts (2 of 2)" in done.err
    trials = records(tmp_path / "run")
    assert [trial.status for trial in trials] == ["TERMINATED", "TERMINATED", "ERROR"]
    assert "signal 9" in trials[2].error


@pytest.mark.slow
def test_optuna_proposes_other_shapes_as_it_goes(tmp_path):
    config = pays(1, 9, kind="uniform") | {"num_epochs": {"choice": [1, 2]}}
    sweep = {"searcher": "optuna", "num_samples": 12, "pack": 3, "seed": 0}
    trials = trained(tmp_path, config, sweep=sweep)
    assert_all_packed(trials)
    assert len({(trial.pack, trial.params["config.num_epochs"]) for trial in trials}) == 2
    assert [trial.ended_by for trial in trials] == ["stop"] * 12


@pytest.mark.slow
def test_tunes_own_classes_pause_and_stop_members(tmp_path):
    kwargs = {"time_attr": "training_iteration", "max_t": 4, "reduction_factor": 2}
    sweep = {
        "scheduler": {"name": "ray.tune.schedulers:HyperBandScheduler", "kwargs": kwargs},
        "callbacks": ["ray.tune.logger:JsonLoggerCallback"],
    }
    trials = trained(tmp_path, pays(*range(1, 9)), sweep=sweep | {"pack": 4})
    assert_all_packed(trials)
    lengths = [len(history(tmp_path / "run", trial.id)) for trial in trials]
    assert min(lengths) < 4 == lengths[-1]
    for trial, length in zip(trials, lengths, strict=True):
        logged = (tmp_path / "run/tune" / trial.id / "result.json").read_text().splitlines()
        assert [json.loads(row)["training_iteration"] for row in logged] == [*range(1, length + 1)]


@pytest.mark.slow
def test_tunes_pbt_copies_between_members(tmp_path):
    mutations = {"lr": {"loguniform": [1e-4, 1e-2]}}
    kwargs = {"time_attr": "training_iteration", "perturbation_interval": 1, "synch": True}
    kwargs["hyperparam_mutations"] = mutations
    scheduler = {"name": "ray.tune.schedulers:PopulationBasedTraining", "kwargs": kwargs}
    sweep = BY_LOSS | {"scheduler": scheduler, "num_samples": 4, "pack": 4}
    trials = trained(tmp_path, RATES, sweep=sweep)
    assert_all_packed(trials)
    assert any(trial.exploits for trial in trials)
    assert [trial.ended_by for trial in trials] == ["stop"] * 4


@pytest.mark.slow
def test_the_time_budget_ends_the_packs_of_a_run_in_a_bucket(quick_cli, s3, tmp_path):
    sweep = {"time_budget_s": 4, "pack": 2}
    file = write_experiment(tmp_path, pays(1, 2), stop={}, sweep=sweep)
    assert quick_cli("train", file, "--out", "s3://bucket/packed").status == 0
    trials = json.loads(quick_cli("inspect", "s3://bucket/packed", "--json").out)["trials"]
    assert [(t["ended_by"], t["slot"]) for t in trials] == [("time_budget", 1), ("time_budget", 0)]
    assert all(trial["checkpoint"] for trial in trials)


@pytest.mark.slow
def test_ctrl_c_saves_every_member(tmp_path):
    file = write_experiment(tmp_path, pays(1, 2, 3, 4), stop={}, sweep={"pack": 2})
    run = tmp_path / "run"
    with running(*forked_command(), "train", file, "--out", run) as driver:
        wait_until(lambda: history(run, "00000"))
        driver.send_signal(2)
        assert driver.wait(60) == 130
    for trial in RunFolder(run).trials():
        assert trial.record().status == "PAUSED"
        assert (trial.progress() or {"iterations": 0})["iterations"] == len(list(trial.history))


@pytest.mark.slow
def test_each_member_has_its_own_wandb_run_also_on_a_ray_of_its_own(tmp_path):
    file = write_experiment(tmp_path, pays(1, 2, 3), wandb={"mode": "offline"}, sweep={"pack": 3})
    rollcast("train", file, "--out", run := tmp_path / "run", "--cpus", 2)
    assert_all_packed(records(run))
    for pay, (_, found) in enumerate(sorted(offline_runs(run).items()), 1):
        rows = [items(record.item) for record in found["history"]]
        returns = [row["env_runners/episode_return_mean"] for row in rows]
        assert returns == [pay] * 4
    assert len(offline_runs(run)) == 3


@pytest.mark.slow
def test_median_stopping_frees_the_slots_of_the_poorer_members(tmp_path):
    sweep = {"scheduler": "median", "grace_steps": 64, "pack": 6}
    trials = trained(tmp_path, pays(9, 8, 7, 6, 1, 2), sweep=sweep)
    assert_all_packed(trials)
    assert [trial.ended_by for trial in trials] == ["stop"] * 3 + ["scheduler"] * 3


@pytest.mark.slow
def test_tunes_searcher_fills_a_pack_and_its_stopper_ends_members(tmp_path):
    sweep = {
        "searcher": "ray.tune.search.hyperopt:HyperOptSearch",
        "stopper": {"name": "ray.tune.stopper:MaximumIterationStopper", "kwargs": {"max_iter": 2}},
    }
    config = pays(1, 9, kind="uniform")
    trials = trained(tmp_path, config, sweep=sweep | {"num_samples": 6, "pack": 3})
    assert_all_packed(trials)
    assert [len(history(tmp_path / "run", trial.id)) for trial in trials] == [2] * 6
    assert len({trial.score for trial in trials}) == 6
