"""A study tunes and scores each method on each env by itself, and a resume repeats nothing."""

import collections
import json

import pytest
from ray.tune.schedulers import ASHAScheduler

import recordings
import rollcast
from helpers import ENVS, files_of, pays
from helpers import rollcast as command
from rollcast import InputError
from rollcast.experiment.spec import ExperimentSpec
from rollcast.storage.runs import RunFolder
from sweep_helpers import tiny
from wandb_doubles import offline_runs

PAID, PAY = f"{ENVS}:Paid", "config.env_config.pay"
HERE = {"local": True, "progress": False}
SHORT = {"stop": {"env_steps": 32}}
SCALED = f"""
import sys
sys.path.insert(0, {str(ENVS.parent)!r})
from tiny_envs import Paid

def Rich(pay):
    return Paid(100 * pay)
"""


@pytest.fixture
def rich(tmp_path):
    """Its worst return is above the best of `PAID`."""
    (tmp_path / "rich.py").write_text(SCALED)
    return f"{tmp_path}/rich.py:Rich"


@pytest.fixture
def train(tmp_path):
    def train(**changes):
        values = {key: value for key, value in tiny(**changes).items() if value is not None}
        return rollcast.train(values, out=tmp_path / "run", **HERE)

    return train


def records(run, *phases):
    found = (trial.record() for trial in RunFolder.open(run.path).trials())
    return [record for record in found if not phases or record.phase in phases]


def scores(run):
    spec, found = ExperimentSpec.of(RunFolder.open(run.path)), collections.defaultdict(dict)
    for record in filter(spec.counts_in_comparison, records(run)):
        found[record.cell.label][record.seed] = record.score
    return found


def test_a_searched_method_is_scored_on_its_rivals_seeds_and_no_trial_is_the_winner(
    train, rich, cli
):
    envs = {"poor": {"env": PAID}, "rich": {"env": rich, "stop.env_steps": 64}}
    methods = {"fixed": {PAY: 2}, "tuned": {"config": pays(1, 3)}}
    run = train(env=None, envs=envs, methods=methods, seeds=[7], **SHORT)
    assert scores(run) == {
        "fixed on poor": {7: 2},
        "fixed on rich": {7: 200},
        "tuned on poor": {7: 3},
        "tuned on rich": {7: 300},
    }
    assert [record.seed != 7 for record in records(run, "search")] == [True] * 4
    steps = run.history().groupby("env_name")["num_env_steps_sampled_lifetime"].max()
    assert dict(steps) == {"poor": 32, "rich": 64}
    assert not (RunFolder.open(run.path) / "best.yaml").exists()
    with pytest.raises(InputError, match=r"trials/00007  tuned on rich"):
        run.policy()
    assert "no one best trial" in cli("evaluate", run.path).err
    cells = json.loads(cli("inspect", run.path, "--json").out)["ranking"]["cells"]
    assert [cell["scored"]["score"] for cell in cells] == [2, 200, 3, 300]
    assert "tuned   rich  episode_return  300.0" in cli("inspect", run.path).out


def test_a_resume_adds_a_method_an_env_and_seeds_and_repeats_nothing(train, rich):
    run = train(methods={"a": {PAY: 1}}, seeds=[0], **SHORT)
    first = RunFolder.open(run.path).trial("00000").path
    before = files_of(first / "checkpoints")
    more = {f"methods.b.{PAY}": 2, "envs.rich.env": rich, "seeds": [1, 0]}
    rollcast.resume(run, more, **HERE)
    pay = {f"a on {PAID}": 1, "a on rich": 100, f"b on {PAID}": 2, "b on rich": 200}
    assert scores(run) == {label: {0: own, 1: own} for label, own in pay.items()}
    assert len(records(run)) == 8
    assert files_of(first / "checkpoints") == before
    assert not (RunFolder.open(run.path) / "best.yaml").exists()
    for change, message in [
        ({"seeds": [0, 2]}, "keep 1 in the list"),
        ({"methods.b": None}, "cannot remove `b on"),
        ({"methods.b.config.lr": 0.5}, "method `b` .* cannot change `config.lr`"),
        ({"methods.b.run": "DQN"}, "method `b`"),
        ({"envs.rich.stop.env_steps": 16}, "to end a sweep's trials sooner"),
        ({"seeds": [0, 1]}, "nothing to train"),
    ]:
        with pytest.raises(InputError, match=message):
            rollcast.resume(run, change, **HERE)


def test_where_env_is_searched_a_scheduler_compares_within_each(train, rich):
    sweep = {"scheduler": "asha", "grace_steps": 32, "confirm": {"top": 1, "seeds": 1}}
    env = {"grid_search": [rich, PAID]}
    run = train(env=env, config=pays(3, 1), sweep=sweep, stop={"env_steps": 64})
    ends = {(r.env_name, r.params[PAY]): r.ended_by for r in records(run, "search")}
    assert ends == {(e, p): ["scheduler", "stop"][p == 3] for e in (rich, PAID) for p in (3, 1)}
    assert {r.env_name: r.score for r in records(run, "confirm")} == {rich: 300, PAID: 3}
    with pytest.raises(InputError, match="no one best trial"):
        run.policy()


@pytest.mark.slow
def test_a_longer_search_scores_its_new_choice_in_place_of_the_old(train):
    methods = {"m": {PAY: {"uniform": [1, 9]}}}
    run = train(methods=methods, seeds=[0, 1], sweep={"confirm": {"top": 1, "seeds": 1}}, **SHORT)
    rollcast.resume(run, {"sweep.num_samples": 12}, **HERE)
    best = max(record.score for record in records(run, "search"))
    assert best > records(run)[0].score
    assert scores(run) == {"m": {0: best, 1: best}}
    assert len(records(run, "superseded")) == 2
    assert not {record.seed for record in records(run, "search", "confirm")} & {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("is_study", [True, False])
@pytest.mark.parametrize(
    "sweep",
    [
        {"searcher": "optuna", "scheduler": "median"},
        {"searcher": "ray.tune.search.hyperopt:HyperOptSearch"},
        {"scheduler": ASHAScheduler(max_t=9, grace_period=1, reduction_factor=2)},
    ],
    ids=["own", "Tune's searcher", "Tune's scheduler"],
)
def test_each_env_has_its_own_searcher_and_scheduler(train, rich, sweep, is_study):
    envs = {"env": {"choice": [rich, PAID]}}
    if is_study:
        envs = {"env": None, "envs": [rich, PAID], "methods": {"m": {}, "fixed": {PAY: 1}}}
    sweep = sweep | {"num_samples": 6, "seed": 0}
    run = train(**envs, config=pays(1, 9, kind="uniform"), sweep=sweep, stop={"env_steps": 64})
    for env in (rich, PAID):
        own = [record for record in records(run, "search") if record.env_name == env]
        assert max(own, key=lambda record: record.score).ended_by == "stop"
        if is_study:
            assert list(scores(run)[f"m on {env}"].values()) == [max(r.score for r in own)]
    if not isinstance(sweep.get("scheduler"), ASHAScheduler):
        rollcast.resume(run, {"sweep.num_samples": 7}, **HERE)
        assert len(records(run, "search")) == 7 * (1 + is_study)


@pytest.mark.slow
def test_each_population_copies_only_its_own_members(train, rich):
    sweep = {"scheduler": "pbt", "num_samples": 2, "interval_steps": 32, "pack": 4}
    sweep |= {"metric": "total_loss", "mode": "min", "mutations": {"lr": {"uniform": [0.01, 0.1]}}}
    config = {"env_config": {"pay": 1}}
    run = train(env=None, envs=[rich, PAID], config=config, sweep=sweep, seeds=[0, 1])
    members = {record.id: record for record in records(run, "search")}
    copies = [(m, members[step["donor"]]) for m in members.values() for step in m.exploits]
    assert {copy.env_name for copy, _ in copies} == {rich, PAID}
    assert all(copy.cell == donor.cell for copy, donor in copies)
    assert [record.ended_by for record in records(run, "score")] == ["stop"] * 4


@pytest.mark.slow
def test_methods_that_differ_in_numbers_share_a_pack_with_their_own_budgets(train):
    methods = {"a": {"config.lr": 1e-3}, "b": {"config.lr": 1e-2, "stop.env_steps": 64}}
    methods["tuned"] = {"config.lr": {"grid_search": [2e-3, 3e-3]}}
    run = train(env="CartPole-v1", methods=methods, seeds=[0, 1], sweep={"pack": 4})
    assert len({record.pack for record in records(run, "score")} - {None}) == 1
    assert all(record.pack is not None and not record.left_pack for record in records(run))
    steps = run.history().groupby("method")["num_env_steps_sampled_lifetime"].max()
    assert dict(steps) == {"a": 128, "b": 64, "tuned": 128}


@pytest.mark.slow
def test_a_stock_and_a_dataset_method_on_a_cluster_with_a_wandb_group_each(cluster, tmp_path):
    recordings.save_csv(tmp_path / "logs.csv", recordings.dial())
    stock = {"run": "APPO", "config": {"num_env_runners": 0, "min_time_s_per_iteration": 0.1}}
    bc = {"run": "BC", "data": "logs.csv", "config.min_train_timesteps_per_iteration": 1}
    bc["env"] = f"{ENVS}:Dial"
    methods = {"ppo": {}, "appo": stock, "bc/" + "x" * 130: bc}
    values = {"envs": ["CartPole-v1"], "methods": methods, "seeds": [0]}
    values |= {"config": {"train_batch_size_per_learner": 64, "value_loss": "huber"}}
    values |= {"stop": {"iterations": 2}, "tags": ["t"], "wandb": {"mode": "offline"}}
    (file := tmp_path / "s.yaml").write_text(json.dumps(values))
    command("train", file, "--out", tmp_path / "run", "--address", cluster)
    assert [r.ended_by for r in records(rollcast.Run.load(tmp_path / "run"))] == ["stop"] * 3
    sent = [each["run"][0] for each in offline_runs(tmp_path / "run").values()]
    assert len({each.run_group for each in sent if len(each.run_group) <= 128}) == 3
    assert {tuple(each.tags) for each in sent} == {("t",)}
