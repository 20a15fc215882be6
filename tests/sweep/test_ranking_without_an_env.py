"""With no env, the estimated return scores checkpoints and trials, and without one nothing wins."""

import json
import re

import numpy as np
import pytest

import rollcast as api
from helpers import history, latest_weights, same_weights
from recordings import save_npz
from replaying import experiment
from rollcast import Policy
from rollcast.algorithms import DT
from rollcast.algorithms.off_policy.evaluation.evaluator import Estimate, OffPolicyEvaluator
from rollcast.algorithms.off_policy.evaluation.figures import Figure
from rollcast.engine.description import DatasetDescription
from rollcast.errors import InputError
from rollcast.experiment import resolve
from rollcast.metrics import ESTIMATED_RETURN
from rollcast.storage.runs import RunFolder, find_checkpoint
from sweep_helpers import direct

GAINS = np.array([2.0, 0.4])  # of action 1 over action 0, for each kind of customer
STEPS = 2
LOSS = "held_out_loss"
WHY = "The logs never show what it does."


def shop(path, episodes=300, rule=None):
    """By default the logs mostly take the worse action, so that a greedy clone always does."""
    rng, t = np.random.default_rng(0), np.tile(np.arange(STEPS), episodes)
    kinds = rng.integers(2, size=len(t))
    actions = rule(kinds, t) if rule else (rng.random(len(t)) < 0.3).astype(int)
    rows = {"obs": np.stack([kinds, t], 1).astype(float), "action": actions}
    return str(save_npz(path, rows | {"reward": actions * GAINS[kinds], "done": t == STEPS - 1}))


def true_return(policy):
    seen = [np.array([kind, t], np.float32) for t in range(STEPS) for kind in range(2)]
    return sum(policy.compute_single_action(each) * GAINS[int(each[0])] for each in seen) / 2


@pytest.fixture
def logs(tmp_path):
    return shop(tmp_path / "logs.npz", episodes=20)


@pytest.fixture
def estimates(monkeypatch):
    """Have the next estimates be the numbers in this list, ±1. None is one that is not sound."""
    due = []

    def estimate(self, policy, target_return=None):
        if (mean := due.pop(0)) is None:
            return Estimate(why_not=WHY, unseen_share=1.0, data_return_mean=0.5)
        return Estimate(
            Figure(mean, np.zeros(2), bias=1 / 1.5), unseen_share=0.0, data_return_mean=0.5
        )

    monkeypatch.setattr(OffPolicyEvaluator, "estimate", estimate)
    yield due
    assert not due


def train(run, logs, config=(), name="BC", **changes):
    return direct(resolve.load(experiment(name, config, data=logs, **changes), {})[0], run)


def rates(count):
    return {"lr": {"grid_search": [0.01 * (number + 1) for number in range(count)]}}


def test_the_truly_best_policy_wins_where_the_held_out_loss_picks_the_worst(tmp_path):
    config = {"beta": {"grid_search": [0, 1, 10]}, "train_batch_size_per_learner": 256}
    config |= {key: {"fcnet_hiddens": [32]} for key in ("model", "q_model_config")}
    config |= dict.fromkeys(("actor_lr", "critic_lr", "value_lr"), 0.01)
    config |= {"tau": 0.1, "min_train_timesteps_per_iteration": 256 * 200}
    controller = train(
        tmp_path / "run", shop(tmp_path / "logs.npz"), config, "IQL", stop={"updates": 200}
    )
    ranked = [each.trials[0] for each in controller.ranking().final]
    assert [trial.params["config.beta"] for trial in ranked] == [10, 1, 0]
    truths = [true_return(Policy.load(tmp_path / "run/trials" / trial.id)) for trial in ranked]
    assert truths == pytest.approx([2.4, 2.0, 0])
    assert [trial.score for trial in ranked] == pytest.approx(truths, abs=0.25)
    assert true_return(Policy.load(tmp_path / "run")) == pytest.approx(2.4)
    losses = [history(tmp_path / "run", trial.id)[-1][LOSS] for trial in ranked]
    assert losses == sorted(losses, reverse=True)


def test_logs_of_a_rule_that_never_varies_give_no_winner(cli, tmp_path):
    logs = shop(tmp_path / "logs.npz", rule=np.bitwise_xor)
    linear = {"model": {"fcnet_hiddens": []}, "seed": None}  # and so unable to follow that rule
    values = experiment("BC", linear, data=logs, seeds=[0, 1])
    (tmp_path / "bc.yaml").write_text(json.dumps(values))
    done = cli("train", "bc.yaml", "--out", "run", "--local")
    assert done.status == 0
    assert "no sound estimate of the return for 2 of 2 trials" in done.err
    assert "so there is no winner" in done.err
    assert not (tmp_path / "run/best.yaml").exists()
    with pytest.raises(InputError, match="has no winner.*Name a trial"):
        Policy.load("run")
    assert Policy.load("run/trials/00001").compute_single_action([0.0, 0.0]) in (0, 1)
    assert json.loads(cli("runs", ".", "--json").out)[0]["score"] is None
    cli("report", "run")
    assert "No trial has a sound estimate" in (tmp_path / "run/report.html").read_text()


def test_a_run_keeps_its_best_estimate_and_never_calls_it_a_return(cli, tmp_path, logs, estimates):
    estimates += [-7, -3, None, -5]
    train(tmp_path / "run", logs, {"evaluation_interval": 1}, stop={"iterations": 4})
    assert [row[ESTIMATED_RETURN] for row in history("run")] == [-7, -3, None, -5]
    assert find_checkpoint("run", "best").name == "000002"
    (trial,) = json.loads(cli("inspect", "run", "--json").out)["trials"]
    assert (trial["episode_return"], trial["best_episode_return"]) == (None, None)
    assert (trial["estimated_return"], trial["best_estimated_return"]) == (-5, -3)
    assert trial["why_no_estimate"] is None
    printed = cli("inspect", "run").out + cli("inspect", find_checkpoint("run", "best")).out
    assert re.findall(r"^(.*return)  +(.*)", printed, re.M) == [
        ("estimated return", "-5 (-6 to -4)"),
        ("the logs' return", "0.5"),
        ("estimated return", "-3"),
    ]
    assert "-5 (estimated_return)" in cli("runs", ".").out
    assert json.loads(cli("runs", ".", "--json").out)[0]["mode"] == "max"


def test_a_run_with_no_sound_estimate_gives_its_latest_policy_and_says_why(
    tmp_path, logs, estimates, caplog
):
    estimates += [None]
    train(tmp_path / "run", logs)
    assert f"The last weights have no sound estimate of their return. {WHY}" in caplog.text
    Policy.load(tmp_path / "run")
    assert f"so this is its latest. {WHY}" in caplog.text
    assert find_checkpoint(tmp_path / "run", "best").name == "000003"


def test_by_default_a_run_estimates_at_round_updates_however_long_it_is(
    tmp_path, logs, estimates, monkeypatch
):
    monkeypatch.setattr("rollcast.experiment.trial._UPDATES_BETWEEN_ESTIMATES", 10)
    estimates += [1, 3, 2]
    train(tmp_path / "run", logs, stop={"updates": 24})
    rows = [row for row in history(tmp_path / "run") if ESTIMATED_RETURN in row]
    assert [row["num_updates_lifetime"] for row in rows] == [12, 20, 24]
    assert find_checkpoint(tmp_path / "run", "best").name == "000005"


@pytest.mark.slow
def test_a_resumed_run_has_the_estimates_and_weights_of_an_unbroken_one(tmp_path):
    values = experiment("BC", {"evaluation_interval": 1}, data=shop(tmp_path / "logs.npz"))
    quietly = {"local": True, "progress": False}
    runs = [
        api.train(values, {"stop.iterations": count}, out=tmp_path / str(count), **quietly)
        for count in (1, 2)
    ]
    api.resume(runs[0], {"stop.iterations": 2}, **quietly)
    parts, whole = ([row[ESTIMATED_RETURN] for row in history(run)] for run in runs)
    assert parts == whole
    assert None not in whole
    assert same_weights(*(latest_weights(run.path) for run in runs))


def test_the_winners_interval_covers_its_seeds_and_the_estimate(cli, tmp_path, logs, estimates):
    estimates += [None, -9, -8, *(-4, -4), *(5, None)]
    controller = train(tmp_path / "run", logs, rates(3), sweep={"confirm": {"top": 3, "seeds": 2}})
    winner = controller.ranking().winner
    assert (winner.score, winner.interval) == (-4, (-5, -3))  # seeds that agree prove no estimate
    assert "lr: 0.03" in (tmp_path / "run/best.yaml").read_text()
    winner.trials[0].score = winner.trials[0].estimate["estimated_return"] = -3.5
    assert winner.interval[0] < -3.75 - 1.25
    assert "was not played. The logs' own return is 0.5." in cli("inspect", "run").out
    cli("report", "run")
    assert "(95% interval -5 to -3, 2 seeds)" in (tmp_path / "run/report.html").read_text()


def test_a_winner_goes_with_its_estimate(tmp_path, logs, estimates):
    estimates += [1, 2, None, None]
    for iterations in (1, 2):
        train(tmp_path / "run", logs, rates(2), stop={"iterations": iterations})
        assert (tmp_path / "run/best.yaml").exists() == (iterations == 1)


def test_asha_stops_a_trial_with_no_estimate_once_another_has_one(tmp_path, logs, estimates):
    estimates += [*(None, 1), *(-5, 2), None]
    sweep = {"scheduler": "asha", "grace_steps": 4}
    trials = train(tmp_path / "run", logs, rates(3), sweep=sweep).trials.values()
    assert [trial.ended_by for trial in trials] == ["stop", "stop", "scheduler"]


def test_pbt_replaces_a_member_with_no_estimate(tmp_path, logs, estimates):
    estimates += [*(None, -5), *(1, 2)]
    sweep = {"scheduler": "pbt", "interval_steps": 4, "num_samples": 2}
    config = {"lr": {"uniform": [0, 0.1]}}
    trials = train(tmp_path / "run", logs, config, sweep=sweep, stop={"updates": 8}).trials
    assert [[e["donor"] for e in trial.exploits] for trial in trials.values()] == [["00001"], []]


def test_the_members_of_a_pack_are_estimated(tmp_path, logs, estimates):
    estimates += [1, None, 3]
    values = experiment("BC", rates(3), data=logs, sweep={"pack": 3})
    run = api.train(values, out=tmp_path / "run", local=True, progress=False)
    trials = [trial.record() for trial in RunFolder.open(run.path).ranked_trials()]
    assert [(t.score, t.pack, t.left_pack) for t in trials] == [(s, 0, False) for s in (3, 1, None)]


def test_a_study_compares_estimates_and_says_so(cli, tmp_path, logs, estimates):
    estimates += [1, 5, 2, 6]
    methods = {"slow": {}, "fast": {"config.lr": 0.1}}
    study = experiment("BC", {"seed": None}, data=logs, methods=methods, seeds=[0, 1])
    api.train(study, out="run", local=True, progress=False)
    found = json.loads(cli("compare", "run", "--json").out)
    assert found["methods"]["fast"]["envs"] == {"logs.npz (estimated_return)": [5, 6]}
    assert found["methods"]["fast"]["iqm"] == pytest.approx(0.9)
    assert any("their estimates share, which is about ±1." in note for note in found["notes"])
    assert "6 (estimated)" in cli("inspect", "run").out


def test_a_run_that_the_held_out_loss_scored_keeps_that_apart(cli, tmp_path, logs, estimates):
    with pytest.MonkeyPatch.context() as earlier_release:
        earlier_release.setattr(DatasetDescription, "default_metric", lambda *_, **__: LOSS)
        train(tmp_path / "old", logs)
    estimates += [7, 8]
    train(tmp_path / "new", logs)

    def scores():
        trials = json.loads(cli("compare", "old", "new", "--json").out)["trials"]
        return {trial["env"]: trial["score"] for trial in trials}

    loss = history("old")[-1][LOSS]
    assert scores() == {f"logs.npz ({LOSS})": loss, "logs.npz (estimated_return)": 7}
    cli("report", "old")
    assert f"{LOSS} <b>{loss:.3g}</b>" in (tmp_path / "old/report.html").read_text()
    cli("resume", "old", "stop.iterations=4", "--local")
    assert "8 (estimated_return)" in cli("runs", ".").out
    assert list(scores()) == ["logs.npz (estimated_return)"]


def test_each_policy_id_is_estimated_at_each_target(tmp_path, estimates):
    rows = dict(np.load(shop(tmp_path / "logs.npz", episodes=8)))
    file = save_npz(tmp_path / "two.npz", rows | {"policy_id": np.repeat(["a", "b"], 4 * STEPS)})
    algorithm = DT({"input_": str(file), "embed_dim": 8, "target_return": {"a": [2, 9], "b": 1}})
    estimates += [1, None, 4, 1, 9, None]
    found, lacking = algorithm.evaluate(), algorithm.evaluate()
    algorithm.stop()
    assert (found["estimated_return"], found["why_no_estimate"]) == (2.5, None)
    assert found["policies"]["a"]["targets"]["9"]["why_no_estimate"] == WHY
    assert lacking["estimated_return"] is None
    assert lacking["why_no_estimate"] == f"For the policy `b`: {WHY}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stop": {"episode_return": 1}}, "needs an `env`"),
        ({"sweep": {"metric": "episode_return"}}, "is estimated, as `estimated_return`"),
    ],
)
def test_what_needs_a_played_return_is_refused(logs, changes, message):
    with pytest.raises(InputError, match=message):
        resolve.load(experiment("BC", {"evaluation_interval": 1}, data=logs, **changes), {})


@pytest.mark.parametrize(
    ("searched", "key"),
    [
        ({"horizon": {"grid_search": [1, 2]}}, "horizon"),
        ({"horizon": {"randint": [1, 3]}}, "horizon"),
        ({"paths": {"grid_search": ["logs.npz", "other.npz"]}}, "paths"),
        (
            {"columns": {"choice": [{"rewards": "reward"}, {"reward": "done", "done": "done"}]}},
            "columns.reward",
        ),
    ],
)
def test_a_search_over_what_is_earned_is_refused(tmp_path, monkeypatch, logs, searched, key):
    monkeypatch.chdir(tmp_path)
    shop(tmp_path / "other.npz", episodes=5)
    values = experiment("BC", (), data={"paths": logs} | searched)
    with pytest.raises(InputError, match=f"`data.{key}` cannot be searched with no `env`"):
        resolve.load(values, {})
    assert resolve.load(values | {"sweep": {"metric": LOSS}}, {})


def test_the_observations_columns_can_be_searched(logs):
    columns = {"obs": {"grid_search": ["obs", ["obs", "reward"]]}, "reward": "reward"}
    assert resolve.load(experiment("BC", (), data={"paths": logs, "columns": columns}), {})


@pytest.mark.parametrize("key", ["methods", "envs"])
def test_estimates_over_other_horizons_are_not_compared(cli, tmp_path, logs, estimates, key):
    estimates += [1, 2]
    cells = {"day": {"env": None, "data.horizon": 1}, "week": {"env": None, "data.horizon": 2}}
    study = experiment("BC", {"seed": None}, data={"paths": logs}, seeds=[0], **{key: cells})
    api.train(study, out="run", local=True, progress=False)
    trials = json.loads(cli("compare", "run", "--json").out)["trials"]
    names = [f"logs.npz (estimated_return, data.horizon={steps})" for steps in (1, 2)]
    names = names if key == "methods" else [f"{name} (estimated_return)" for name in cells]
    assert {trial["env"]: trial["score"] for trial in trials} == dict(
        zip(names, [1, 2], strict=True)
    )


def test_a_run_that_lacks_newer_keys_of_data_is_the_same_method(cli, tmp_path, logs, estimates):
    estimates += [1, 2]
    for seed, name in enumerate(("old", "new")):
        train(tmp_path / name, logs, {"seed": seed})
    file = tmp_path / "old/experiment.yaml"
    text, count = re.subn(r"(?m)^  (categories|log_positions): .*\n", "", file.read_text())
    assert count == 2
    file.write_text(text)
    (method,) = json.loads(cli("compare", "old", "new", "--json").out)["methods"].values()
    assert method["envs"] == {"logs.npz (estimated_return)": [1, 2]}
