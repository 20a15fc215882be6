import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import pays
from rollcast import InputError, metrics
from rollcast.experiment import sweep_metric
from rollcast.settings.search import Space
from rollcast.settings.sweep import Sweep
from rollcast.storage.records import TrialRecord
from rollcast.sweep import early_stopping, estimates, pbt, ranking, searchers

RANGES = [
    Space(("x",), "uniform", [-1, 2]),
    Space(("x",), "loguniform", [1e-4, 1e-2]),
    Space(("x",), "randint", [2, 5]),
    Space(("x",), "quniform", [0.1, 0.5, 0.1]),
]


def draws(space, count=2000):
    rng = np.random.default_rng(0)
    return [space.sample(rng) for _ in range(count)]


def test_each_kind_of_space():
    uniform, logarithmic, whole, stepped = map(draws, RANGES)
    assert np.quantile(uniform, [0, 0.5, 1]) == pytest.approx([-1, 0.5, 2], abs=0.1)
    assert np.quantile(np.log10(logarithmic), [0, 0.5, 1]) == pytest.approx([-4, -3, -2], abs=0.1)
    assert set(whole) == {2, 3, 4}
    assert set(stepped) == {0.1, 0.2, 0.3, 0.4, 0.5}
    assert set(draws(Space(("x",), "choice", ["a", None]))) == {"a", None}


@given(st.sampled_from(RANGES), st.integers(0, 999))
def test_mutations_stay_in_their_space(space, seed):
    rng = np.random.default_rng(seed)
    value = space.sample(rng)
    for _ in range(20):
        value = pbt.mutate(space, value, 0.25, rng)
        assert value == space.nearest(value)


def test_a_mutation_is_a_step_to_either_side():
    def steps(space, value):
        return {pbt.mutate(space, value, 0, np.random.default_rng(seed)) for seed in range(20)}

    assert steps(RANGES[0], 1.0) == {0.8, 1.2}
    assert steps(Space(("x",), "randint", [1, 9]), 2) == {1, 3}
    assert steps(Space(("x",), "choice", list("abcd")), "b") == {"a", "c"}


def proposals(study):
    return [searchers.propose(study, number, []) for number in range(study.num_proposals)]


def test_every_draw_meets_the_whole_grid_and_a_seed_repeats_them(study_of):
    def sweep(seed):
        config = {
            "model": {"fcnet_hiddens": [{"grid_search": [4, 8]}]},
            "lr": {"schedule": "linear", "start": {"loguniform": [1e-4, 1e-2]}},
        }
        env = {"grid_search": ["CartPole-v1", "Acrobot-v1"]}
        return study_of(env=env, config=config, sweep={"num_samples": 3, "seed": seed})

    study = sweep(0)
    points = [tuple(params.values()) for params in proposals(study)]
    assert len(set(points)) == 12
    assert len({params["config.lr.start"] for params in proposals(study)}) == 3
    assert proposals(sweep(0)) == proposals(study) != proposals(sweep(1))
    assert sweep(0).seeds == study.seeds != sweep(1).seeds

    last = proposals(study)[-1]
    settings = study.trial_spec(last).settings
    assert (settings.env, settings.model.fcnet_hiddens) == ("Acrobot-v1", [8])
    assert (settings.lr.start, settings.lr.env_steps) == (last["config.lr.start"], 128)


@pytest.mark.parametrize(("mode", "best"), [("max", 10), ("min", 0)])
def test_optuna_moves_towards_what_scored_well(study_of, mode, best):
    config = {
        **pays(0, 10, kind="uniform"),
        "model": {"fcnet_hiddens": {"choice": [[4], [8, 8]]}},
        "num_epochs": {"randint": [1, 4]},
        "gamma": {"quniform": [0.9, 1, 0.05]},
    }
    sweep = {"searcher": "optuna", "num_samples": 40, "mode": mode, "seed": 0}
    study, trials = study_of(config=config, sweep=sweep), []
    for number in range(40):
        params = searchers.propose(study, number, trials)
        study.trial_spec(params)
        score = params["config.env_config.pay"]
        trials.append(TrialRecord(str(number), 0, params, status="TERMINATED", score=score))
    assert np.median([abs(trial.score - best) for trial in trials[20:]]) < 2


def test_a_grid_that_is_too_large_is_refused_without_being_built(study_of):
    config = {"env_config": {f"k{n}": {"grid_search": list(range(100))} for n in range(9)}}
    with pytest.raises(InputError, match="limit is 100,000: `config.env_config.k0` .100."):
        study_of(config=config)


def test_the_stopping_rules_by_hand():
    rung = [0, 3, 6, 9]  # two thirds of the way up is 6
    assert [early_stopping.is_below_the_rung(s, rung, 3) for s in (5.9, 6)] == [True, False]
    assert not early_stopping.is_below_the_rung(-99, [], 3)
    others = [2, 5, 9]
    assert early_stopping.is_below_the_median([4.9, 1], others)
    assert not early_stopping.is_below_the_median([5, 1], others)
    assert not early_stopping.is_below_the_median([0, 0], others[:2])


def test_median_stopping_compares_with_running_means(study_of):
    sweep = {"scheduler": "median", "num_samples": 4, "interval_steps": 32, "grace_steps": 32}
    stopping = early_stopping.EarlyStopping(study_of(sweep=sweep))
    for trial, scores in {"a": [1, 3, 99], "b": [4, 6, 99], "c": [9, 9, 99]}.items():
        for milestone, score in zip((32, 64, 96), scores, strict=True):
            stopping.record(trial, milestone, score)
    assert stopping.should_stop("own", 64, 4.9)  # the means up to there are 2, 5 and 9
    assert not stopping.should_stop("own", 64, 5)


def test_milestones():
    def milestones(scheduler, budget):
        return Sweep.parse({"scheduler": scheduler}).with_steps(budget).milestones(budget)

    assert milestones("asha", 900) == [100, 300]
    assert milestones("median", 90) == list(range(10, 90, 9))
    assert milestones("pbt", 100) == list(range(10, 100, 10))


def test_the_interquartile_mean_and_its_interval():
    assert estimates.interquartile_mean([-99, 1, 2, 3, 4, 5, 6, 999]) == 3.5
    curves = [[0, 9], [1, 2], [3, 4], [50, 0]]  # a row for each seed
    assert estimates.interquartile_mean(curves).tolist() == [2, 3]
    assert ranking.bootstrap_interval([7]) is None
    assert ranking.bootstrap_interval([7, 7]) == (7, 7)
    # Three draws from 0, 0, 3 are all 3 with probability 1/27, which is over 2.5%.
    # That interval, 1 below the mean and 2 above, is stretched by √(3/2) × t(2) / z.
    stretch = 1.5**0.5 * 4.3027 / 1.96
    wanted = pytest.approx((1 - stretch, 1 + 2 * stretch), abs=1e-3)
    assert ranking.bootstrap_interval([0, 0, 3]) == wanted


def test_settings_are_ranked_not_runs(study_of):
    def trials(name, *scores, ended_by="stop"):
        return [
            TrialRecord(f"{name}{seed}", seed, {"x": name}, score=score, ended_by=ended_by)
            for seed, score in enumerate(scores)
        ]

    found = ranking.Ranking.of(
        [
            *trials("silent", None),
            *trials("cut", 99, ended_by="scheduler"),
            *trials("lucky", 1, 1, 1, 500),
            *trials("steady", 5, 6, 5, 5),
        ],
        study_of(),
    )
    assert [s.trials[0].id for s in found.final] == ["steady1", "lucky3", "cut0", "silent0"]


def test_every_metric_that_can_rank_is_reported(study_of, build):
    from rollcast.storage.history import flatten

    plan = study_of(config={"evaluation_interval": 1}).trial_spec({})
    assert set(sweep_metric.rankable(plan)) <= flatten(build(evaluation_interval=1).train()).keys()
    assert sweep_metric.key_of("episode_return", plan) == metrics.EVALUATION_RETURN
    assert (
        sweep_metric.key_of("episode_return", study_of().trial_spec({})) == metrics.TRAINING_RETURN
    )
