"""A `choice` or a `grid_search` whose options hold search spaces, as in a conditional search."""

import collections

import numpy as np
import pytest
from ray import tune
from ray.tune.search.hyperopt import HyperOptSearch
from ray.tune.search.optuna import OptunaSearch

import rollcast
from rollcast import InputError
from rollcast.api.comparing import report
from rollcast.report import figures
from rollcast.report.contents import RunContents
from rollcast.settings import search
from rollcast.storage.records import TrialRecord
from rollcast.storage.runs import RunFolder
from rollcast.sweep import pbt, searchers
from sweep_helpers import tiny

PAY = "config.env_config.pay"
PAYS = {"choice": [1, {"uniform": [2, 3]}, {"choice": [5, {"randint": [7, 9]}]}]}


def proposals(spec):
    return [searchers.propose(spec, number, []) for number in range(spec.num_proposals)]


def test_each_option_is_as_likely_and_its_spaces_are_drawn(study_of):
    spec = study_of(config={"env_config": {"pay": PAYS}}, sweep={"num_samples": 3000, "seed": 0})
    pays = [params[PAY] for params in proposals(spec)]
    shares = {pay: n / len(pays) for pay, n in collections.Counter(map(int, pays)).items()}
    assert shares == pytest.approx({1: 1 / 3, 2: 1 / 3, 5: 1 / 6, 7: 1 / 12, 8: 1 / 12}, abs=0.04)
    assert len(set(pays)) > 900


def test_a_grid_walks_the_grids_in_it_and_shares_each_draw(study_of):
    inner = {"a": {"grid_search": [1, 2]}, "b": {"uniform": [0, 1]}}
    config = {"env_config": {"x": {"grid_search": [0, inner]}, "y": {"uniform": [0, 1]}}}
    points = [list(each.values()) for each in proposals(study_of(config=config))]
    assert [x and x["a"] for x, _ in points] == [0, 1, 2]
    assert all(0 < x["b"] < 1 for x, _ in points[1:])
    assert len({y for _, y in points}) == 1


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"uniform": [0.5, 2]}, "`config.gamma` should be less than or equal to 1, not 2"),
        ({"uniform": [1, 0]}, r"`config.gamma\[1\]`: `uniform` needs low < high"),
        ({"grid_search": [0.5]}, "`choice` cannot hold a `grid_search`"),
    ],
)
def test_a_nested_space_is_checked_before_the_first_trial(study_of, option, message):
    with pytest.raises(InputError, match=message):
        study_of(config={"gamma": {"choice": [0.9, option]}})


def test_optuna_learns_both_the_option_and_the_value_in_it(study_of):
    pay = {"choice": [{"uniform": [0, 10]}, {"uniform": [20, 30]}]}
    sweep = {"searcher": "optuna", "num_samples": 50, "seed": 0}
    spec, trials = study_of(config={"env_config": {"pay": pay}}, sweep=sweep), []
    for number in range(50):
        params = searchers.propose(spec, number, trials)
        score = -abs(params[PAY] - 28)
        trials.append(TrialRecord(str(number), 0, params, status="TERMINATED", score=score))
    assert np.median([trial.score for trial in trials[25:]]) > -2  # random search has about -13


def test_pbt_moves_within_an_option_or_to_a_neighbour():
    (space,) = search.find({"x": {"choice": [{"a": 0}, {"b": {"uniform": [1, 9]}}, {"c": 0}]}})
    rng = np.random.default_rng(0)
    moves = {next(iter(pbt.mutate(space, {"b": 5.0}, 0, rng).items())) for _ in range(100)}
    assert moves == {("a", 0), ("b", 4.0), ("b", 6.0), ("c", 0)}


@pytest.mark.parametrize(
    "searcher",
    [
        lambda: "optuna",
        *(pytest.param(each, marks=pytest.mark.slow) for each in (HyperOptSearch, OptunaSearch)),
    ],
)
def test_a_conditional_search_trains_resumes_and_is_reported(
    searcher, tmp_path, monkeypatch, caplog
):
    sizes = {"fcnet_hiddens": [tune.randint(4, 9)]}
    config = {"model": tune.choice([sizes]), "env_config": {"pay": PAYS}}
    sweep = {"searcher": searcher(), "num_samples": 2}
    out = tmp_path / "run"
    rollcast.train(tiny(config, stop={"iterations": 1}, sweep=sweep), out=out, local=True)
    run = rollcast.resume(out, {"sweep.searcher": searcher(), "sweep.num_samples": 3}, local=True)
    assert searcher() == "optuna" or "told of 2 of the 2" in caplog.text
    trials = run.trials().sort_values("trial")
    assert list(trials["env_runners/episode_return_mean"]) == pytest.approx(list(trials[PAY]))

    drawn = []
    monkeypatch.setattr(figures, "embedded", drawn.append)
    figures.scores_by_setting(RunContents(RunFolder.open(out)))
    points = {a.get_xlabel(): [line.get_xdata()[0] for line in a.lines] for a in drawn[0].axes}
    widths = [model["fcnet_hiddens"][0] for model in trials["config.model"]]
    assert (points["model[0].fcnet_hiddens.0"], len(widths)) == (widths, 3)
    assert report([str(out)], None).is_file()


@pytest.mark.slow
def test_pbt_trains_with_a_nested_space(tmp_path):
    config = {"lr": {"choice": [0, {"loguniform": [1e-3, 1e-1]}]}, "max_episode_steps": 8}
    sweep = {"scheduler": "pbt", "num_samples": 4, "interval_steps": 32, "seed": 0}
    experiment = tiny(config, env="Pendulum-v1", sweep=sweep)
    rows = rollcast.train(experiment, out=tmp_path / "run", local=True).history()
    rate = rows["learners/default_policy/default_optimizer_learning_rate"]
    np.testing.assert_allclose(rate, rows["config.lr"], rtol=1e-6)
    assert rows.groupby("trial")["config.lr"].nunique().max() > 1
    assert "the schedule that trained" in report([str(tmp_path / "run")], None).read_text()
