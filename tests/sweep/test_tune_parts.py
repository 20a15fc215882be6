"""Tune's own searchers, schedulers, stoppers and callbacks in a sweep."""

import csv
import functools
import json
import signal
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandScheduler,
    PopulationBasedTraining,
)
from ray.tune.search import ConcurrencyLimiter, Repeater, Searcher
from ray.tune.search.hyperopt import HyperOptSearch
from ray.tune.search.optuna import OptunaSearch
from ray.tune.stopper import ExperimentPlateauStopper, TrialPlateauStopper

import rollcast
from helpers import history, latest_weights, pays, same_weights, write_experiment
from rollcast import InputError
from rollcast.api.comparing import report
from rollcast.storage.runs import RunFolder
from sweep_helpers import tiny
from tiny_envs import Paid

PAY = "config.env_config.pay"
RETURN = "env_runners/episode_return_mean"
RATE = "learners/default_policy/default_optimizer_learning_rate"
HYPEROPT = "ray.tune.search.hyperopt:HyperOptSearch"
train = functools.partial(rollcast.train, local=True, out="run")
resume = functools.partial(rollcast.resume, "run", local=True)
here_and_on_ray = pytest.mark.parametrize(
    "local", [True, pytest.param(False, marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train_there(local, request):
    if not local:
        request.getfixturevalue("cluster")
    return functools.partial(train, local=local)


def iterations(run):
    trials = run.trials()
    return dict(zip(trials[PAY], trials["training_iteration"], strict=True))


def records(run):
    return [folder.record() for folder in RunFolder.open(run.path).trials()]


class Interrupts(tune.Callback):
    def __init__(self, after):
        self.left = after

    def on_trial_result(self, **_):
        self.left -= 1
        if not self.left:
            signal.raise_signal(signal.SIGINT)


@here_and_on_ray
def test_callbacks_and_a_stopper_see_the_real_config_and_metrics(train_there):
    events = []

    class Listens(tune.Callback):
        def on_trial_result(self, trial, result, **_):
            pay = trial.config["env_config"]["pay"]
            assert result["env_runners"]["episode_return_mean"] == pay
            events.append((trial.trial_id, result["training_iteration"], result["done"]))

        def on_trial_complete(self, trial, **_):
            events.append((trial.trial_id, Path(trial.checkpoint.path).name))

        def on_trial_error(self, trial, **_):
            events.append((trial.trial_id, "error"))

        def on_experiment_end(self, trials, **_):
            events.append([trial.status for trial in trials])

    stopper = TrialPlateauStopper(
        RETURN, num_results=2, grace_period=2, metric_threshold=5, mode="max"
    )
    sweep = {
        "stopper": stopper,
        "callbacks": [Listens(), CSVLoggerCallback],
        "max_concurrent_trials": 1,
    }
    run = train_there(tiny(pays(9, 1, -1), stop={"iterations": 3}, sweep=sweep))
    assert events == [
        *[("00000", 1, False), ("00000", 2, True), ("00000", "000002")],
        *[("00001", 1, False), ("00001", 2, False), ("00001", 3, True), ("00001", "000003")],
        ("00002", "error"),
        ["TERMINATED", "TERMINATED", "ERROR"],
    ]
    assert list(run.trials()["trial"]) == ["00000", "00001", "00002"]
    with Path("run/tune/00001/progress.csv").open() as file:
        assert [row[RETURN] for row in csv.DictReader(file)] == ["1.0"] * 3

    with pytest.raises(InputError, match="`sweep.stopper` was a Python object"):
        resume()
    longer = resume({"sweep.stopper": None, "sweep.callbacks": [], "stop.iterations": 4})
    assert list(longer.trials()["training_iteration"][:2]) == [2, 4]


def test_tunes_loggers_write_and_a_failed_trial_has_its_error():
    errors, pays_seen = [], []

    class Listens(tune.Callback):
        def on_trial_error(self, trial, **_):
            errors.append((trial.num_failures, trial.get_error(), trial.error_file))

    class Reads(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            pays_seen.append(result["config/env_config/pay"])
            return self.CONTINUE

    loggers = [JsonLoggerCallback, TBXLoggerCallback]
    sweep = {"callbacks": [Listens(), *loggers], "scheduler": Reads()}
    run = train(tiny(pays(9, -1), stop={"iterations": 2}, sweep=sweep))
    ((count, text, file),) = errors
    assert (count, records(run)[1].error in text, Path(file).read_text()) == (1, True, text)
    assert pays_seen == [9]

    resume({"sweep.callbacks": loggers, "sweep.scheduler": Reads(), "stop.iterations": 3})
    folder = Path("run/tune/00000")
    results = list(map(json.loads, (folder / "result.json").read_text().splitlines()))
    assert [result["training_iteration"] for result in results] == [1, 2, 3]
    assert results[0]["config"] == json.loads((folder / "params.json").read_text())
    assert any(file.stat().st_size for file in folder.glob("events.out.tfevents.*"))


def test_tunes_classes_get_tuples_and_arrays_and_no_secret():
    def env(password, size, table, fails):
        made = Paid(1)
        if fails:
            made.step = lambda _: int(password)
        return made

    class Listens(tune.Callback):
        def __init__(self, shape):
            assert shape == (2, 3)

        def on_trial_result(self, trial, **_):
            own = trial.config["env_config"]
            assert (own["size"], own["table"].shape) == ((4, 5), (2,))

    given = {"password": "hunter-2", "size": (4, 5), "table": np.ones(2)}
    config = {"env_config": given | {"fails": tune.grid_search([False, True])}}
    callbacks = [{"name": Listens, "kwargs": {"shape": (2, 3)}}, JsonLoggerCallback]
    sweep = {"callbacks": callbacks, "scheduler": FIFOScheduler()}
    run = train(tiny(config, env=env, stop={"iterations": 2}, sweep=sweep))
    done, failed = records(run)
    assert (done.status, done.changes, "'<secret>'" in failed.error) == ("TERMINATED", [], True)
    logged = b"".join(file.read_bytes() for file in Path("run/tune").glob("*/*"))
    assert (b"password" in logged, b"hunter-2" in logged) == (True, False)


def test_a_repeater_tells_its_searcher_the_mean_also_across_a_resume():
    searcher = HyperOptSearch(random_state_seed=0)
    sweep = {"searcher": Repeater(searcher, repeat=2), "num_samples": 3}
    train(tiny(pays(1, 9, kind="uniform"), stop={"iterations": 1}, sweep=sweep))
    searcher = HyperOptSearch(random_state_seed=0)
    run = resume({"sweep.searcher": Repeater(searcher, repeat=2), "sweep.num_samples": 6})
    paid = [record.params[PAY] for record in records(run)]
    assert (paid[::2], len(set(paid))) == (paid[1::2], 3)
    assert len({(record.setting, record.seed) for record in records(run)}) == 6
    told = searcher.get_state()["hyperopt_trials"].losses()
    assert sorted(-loss for loss in told if loss) == pytest.approx(sorted(paid[::2]))


@pytest.mark.slow
def test_a_stopper_can_end_the_search_and_confirmation_follows():
    stopper = ExperimentPlateauStopper(RETURN, top=2, mode="max")
    sweep = {"stopper": stopper, "confirm": {"top": 1, "seeds": 1}}
    trials = train(tiny(pays(1, 2), sweep=sweep)).trials()
    assert trials[["phase", "training_iteration"]].to_numpy().tolist() == [
        ["confirm", 4],
        ["search", 2],
    ]


@pytest.mark.parametrize("limited", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_hyperopt_proposes_and_a_resume_replays_the_trials_into_it(limited, caplog):
    def new():
        searcher = HyperOptSearch(n_initial_points=2, random_state_seed=0)
        return searcher, ConcurrencyLimiter(searcher, 1) if limited else searcher

    config = {"env_config": {"pay": tune.uniform(1, 9)}}
    config["model"] = {"fcnet_hiddens": tune.choice([[4], [4, 4]])}
    sweep = {"searcher": new()[1], "num_samples": 3, "callbacks": [Interrupts(after=3)]}
    with pytest.raises(KeyboardInterrupt):
        train(tiny(config, stop={"iterations": 2}, sweep=sweep))
    searcher, given = new()
    run = resume({"sweep.searcher": given, "sweep.callbacks": []})

    paid = list(run.trials().sort_values("trial")[PAY])
    told = searcher.get_state()["hyperopt_trials"]
    losses = {t["misc"]["vals"]["env_config/pay"][0]: t["result"]["loss"] for t in told.trials}
    assert losses == pytest.approx({pay: -pay for pay in paid})
    assert len(set(paid)) == 3
    assert "told of 2 of the 2 earlier trials. Its random state is not restored" in caplog.text


@pytest.mark.slow
def test_a_seeded_searcher_does_not_propose_its_first_trials_again(caplog):
    sweep = {"searcher": {"name": OptunaSearch, "kwargs": {"seed": 0}}, "num_samples": 2}
    train(tiny(pays(1, 9, kind="uniform"), stop={"iterations": 1}, sweep=sweep))
    assert resume({"sweep.num_samples": 4}).trials()[PAY].nunique() == 4
    assert "told of 2 of the 2" in caplog.text


def test_a_searcher_of_ones_own_from_a_file_beside_the_experiment(cli, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/mine.py").write_text("""
from ray.tune.search import Searcher
class OneMore(Searcher):
    def __init__(self, start):
        super().__init__("env_runners/episode_return_mean", "max")
        self.best = start
    def suggest(self, trial_id):
        return {"env_config": {"pay": self.best + 1}} if self.best < 5 else Searcher.FINISHED
    def on_trial_complete(self, trial_id, result=None, **kwargs):
        assert result["config/env_config/pay"] == result[self.metric]
        self.add_evaluated_point({}, result[self.metric])
    def add_evaluated_point(self, parameters, value):
        self.best = max(self.best, value)
""")
    sweep = {"searcher": {"name": "mine.py:OneMore", "kwargs": {"start": 2}}, "num_samples": 2}
    config, stop = pays(1, 9, kind="uniform"), {"iterations": 1}
    file = write_experiment(tmp_path / "project", config, stop=stop, sweep=sweep)
    assert cli("train", file, "--local", "--out", "run").status == 0
    assert "proposes no more than 3" in cli("resume", "run", "--local", "sweep.num_samples=9").err
    assert list(rollcast.Run.load("run").trials()[PAY]) == [5, 4, 3]


# With max_t 3 and a factor of 3, HyperBand's first bracket trains two trials for three iterations.
# Its second trains three for one, and the best of them on.
HYPERBAND = {"name": "ray.tune.schedulers:HyperBandScheduler", "kwargs": {"max_t": 3}}
HALVED = {1: 3, 2: 3, 5: 1, 9: 3, 4: 1}


@here_and_on_ray
def test_hyperband_pauses_a_bracket_and_continues_its_best(train_there):
    run = train_there(tiny(pays(*HALVED), sweep={"scheduler": HyperBandScheduler(max_t=3)}))
    assert iterations(run) == HALVED
    for folder in RunFolder.open("run").trials():
        assert folder.progress()["iterations"] == len(history("run", folder.name))
        assert folder.record().ended_by == "scheduler"


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 5, 7, 8, 10])
def test_hyperband_decides_the_same_after_an_interruption(after):
    sweep = {"scheduler": HYPERBAND, "callbacks": [Interrupts(after)]}
    with pytest.raises(KeyboardInterrupt):
        train(tiny(pays(*HALVED), sweep=sweep))
    assert iterations(resume({"sweep.callbacks": []})) == HALVED


@pytest.mark.slow
def test_a_paused_trial_ends_as_an_unbroken_one_and_a_failed_one_blocks_nobody():
    config = pays(1, 2, 9, -1, 4) | {"seed": 0}
    run = train(tiny(config, stop={"iterations": 3}, sweep={"scheduler": HYPERBAND}))
    assert list(run.trials()["status"]) == ["TERMINATED"] * 4 + ["ERROR"]
    train("run/best.yaml", out="unbroken")
    assert same_weights(latest_weights("run/trials/00002"), latest_weights("unbroken"))


@pytest.mark.slow
def test_tunes_asha_remembers_the_trials_before_a_resume(caplog):
    scheduler = {"name": ASHAScheduler, "kwargs": {"max_t": 4, "reduction_factor": 2}}
    sweep = {"scheduler": scheduler, "callbacks": [Interrupts(after=2)]}
    with pytest.raises(KeyboardInterrupt):
        train(tiny(pays(9, 1), stop={"iterations": 2}, sweep=sweep))
    assert iterations(resume({"sweep.callbacks": []})) == {9: 2, 1: 1}
    assert "results of the 2 earlier trials" in caplog.text


@pytest.mark.slow
def test_hyperband_reuses_actors_and_a_trial_that_dies_restarts(cluster, tmp_path, caplog):
    (tmp_path / "own.py").write_text("""
import os, pathlib, gymnasium, numpy as np
class Dies(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    def __init__(self, pay):
        self.pay = pay
    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}
    def step(self, action):
        pathlib.Path(f"pid-{os.getpid()}").touch()
        if self.pay == 9 and not os.path.exists("died"):
            pathlib.Path("died").touch()
            os._exit(1)
        return np.ones(1, np.float32), self.pay, True, False, {}
""")
    sweep = {"scheduler": HYPERBAND, "max_concurrent_trials": 1}
    run = train(tiny(pays(*HALVED), env="own.py:Dies", sweep=sweep), local=False)
    assert iterations(run) == HALVED
    assert "Trial 00003 restarts" in caplog.text
    assert len(list(tmp_path.glob("pid-*"))) <= 4  # for eight starts


@pytest.mark.slow
def test_a_searcher_that_waits_for_results_goes_on_after_hyperband_ends_trials(caplog):
    searcher = ConcurrencyLimiter(HyperOptSearch(), 2, batch=True)
    sweep = {"searcher": searcher, "scheduler": HYPERBAND, "num_samples": 5}
    assert len(train(tiny(pays(1, 9, kind="uniform"), sweep=sweep)).trials()) == 5
    assert "proposes no more" not in caplog.text


def population(scheduler, **sweep):
    config = {"max_episode_steps": 8, "evaluation_interval": 1, "evaluation_duration": 1}
    sweep = {"scheduler": scheduler, "num_samples": 2, "seed": 0, **sweep}
    return tiny(config, env="Pendulum-v1", stop={"iterations": 4}, sweep=sweep)


def pb2(synch):
    kwargs = {"time_attr": "training_iteration", "perturbation_interval": 1, "synch": synch}
    kwargs["hyperparam_bounds"] = {"lr": [2**-13, 2**-3]}  # PB2 rounds to float32
    return {"name": "ray.tune.schedulers.pb2:PB2", "kwargs": kwargs}


def assert_trained_as_recorded(run):
    rows = run.history()
    assert list(rows["training_iteration"]) == [1, 2, 3, 4] * len(records(run))
    np.testing.assert_allclose(rows[RATE], rows["config.lr"], rtol=1e-6)


@here_and_on_ray
def test_pb2_replaces_the_worse_trials_settings(train_there):
    run = train_there(population(pb2(synch=True)))
    assert_trained_as_recorded(run)
    assert sum(len(record.exploits) for record in records(run)) == 3
    assert run.history()["config.lr"].between(2**-13, 2**-3).all()
    assert run.history()["config.lr"].nunique() > 2


@pytest.mark.slow
@pytest.mark.parametrize("synch", [True, False])
def test_pb2_goes_on_after_an_interruption(synch):
    with pytest.raises(KeyboardInterrupt):
        train(population(pb2(synch), num_samples=4, callbacks=[Interrupts(after=6)]))
    run = resume({"sweep.callbacks": []})
    assert_trained_as_recorded(run)
    assert any(each["iteration"] > 1 for record in records(run) for each in record.exploits)
    assert "the schedule that trained the winner" in report(["run"], None).read_text()


@pytest.mark.slow
def test_unsynchronised_pbt_on_ray_takes_turns_on_fewer_slots(cluster):
    mutations = {"lr": tune.loguniform(1e-4, 1e-1), "entropy_coeff": lambda: 0.01}
    scheduler = PopulationBasedTraining("training_iteration", None, None, 1, 0, mutations, 0.5)
    run = train(population(scheduler, num_samples=4, max_concurrent_trials=2), local=False)
    assert_trained_as_recorded(run)
    assert any(record.exploits for record in records(run))


@pytest.mark.slow
def test_an_exploit_copies_the_weights_and_invalid_settings_are_left_out(caplog):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"lr": [0.0]},
        custom_explore_fn=lambda config: config | {"gamma": 2},
        synch=True,
    )
    run = train(population(scheduler), {"stop.iterations": 2})
    assert len({record.seed for record in records(run)}) == 2
    assert same_weights(*(latest_weights(f"run/trials/0000{n}") for n in (0, 1)))
    assert "does not take its new settings" in caplog.text


@pytest.mark.parametrize(
    ("config", "sweep", "message"),
    [
        ({}, {"scheduler": "hyper"}, "`sweep.scheduler`: should be 'none'.*`module:Class`"),
        ({}, {"scheduler": HYPEROPT}, "not a subclass of Tune's TrialScheduler"),
        ({}, {"scheduler": HYPERBAND | {"kwargs": {"maxt": 3}}}, "Did you mean `max_t`"),
        ({}, {"scheduler": HYPERBAND | {"args": {}}}, "`args` is not a supported setting"),
        ({}, {"scheduler": HYPERBAND, "grace_steps": 3}, "`grace_steps` needs"),
        ({}, {"scheduler": HYPERBAND, "mutations": {"lr": {"choice": [1]}}}, "mutations` differs"),
        ({}, {"scheduler": tune.schedulers.ResourceChangingScheduler}, "resources come from"),
        ({}, {"searcher": HYPEROPT}, "has nothing to search"),
        (pays(1, 2), {"searcher": HYPEROPT}, "cannot walk a `grid_search`"),
        (pays(1, 2), {"scheduler": pb2(True)}, f"`{PAY}` cannot change"),
        ({}, {"scheduler": pb2(True), "searcher": HYPEROPT}, "PBT searches by itself"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(config, sweep, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tiny(config, sweep={"num_samples": 2, **sweep}))
    assert not list(tmp_path.iterdir())


class ProposesGamma(Searcher):
    def suggest(self, trial_id):
        return {"gamma": 0.9}


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"scheduler": ASHAScheduler(time_attr="timesteps_total")}, "no `timesteps_total`"),
        ({"scheduler": ASHAScheduler(metric="reward", mode="max")}, "report no `reward`"),
        ({"stopper": lambda trial_id, result: result["reward"]}, "report no 'reward'"),
        ({"searcher": ProposesGamma()}, r"proposes \['gamma'\]"),
    ],
)
def test_a_key_that_trials_do_not_have_is_named(sweep, message):
    config = pays(1, 2, kind="uniform")
    with pytest.raises(InputError, match=message):
        train(tiny(config, stop={"iterations": 2}, sweep={"num_samples": 2, **sweep}))
