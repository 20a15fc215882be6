"""`evaluate --data`, on logs of small problems whose true returns are known."""

import csv
import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from rollcast import algorithms
from rollcast.algorithms.off_policy.evaluation.evaluator import OffPolicyEvaluator
from rollcast.api.policies import collect
from rollcast.errors import InputError

COLUMNS = {"data.columns.obs": ["stock"], "data.columns.action": "order"}
DAYS = 4


def write(file, rows):
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return str(file)


def shop_logs(file, varies, episodes=200):
    """An order costs 1, and stocks the shop for the next day, on which it then earns 3."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        stock = 0
        for _ in range(DAYS):
            usual = not stock
            orders = usual != (rng.random() < varies)
            rows.append(
                {
                    "episode": episode,
                    "Stock": stock,
                    "order": "yes please" if orders else "none",
                    "reward": round(3 * stock - orders + rng.normal(0, 0.3), 3),
                    "propensity": 1 - varies if orders == usual else varies,
                }
            )
            stock = int(orders)
    return write(file, rows)


def always(observation):
    return "yes please"


def never(observation):
    return "none"


def when_empty(observation):
    assert observation["stock"] == observation[0]
    return "none" if observation["stock"] else "yes please"


TRUTH = {always: 3 * 3 - 4, never: 0, when_empty: 2 * 3 - 2}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return shop_logs(tmp_path_factory.mktemp("logs") / "shop.csv", varies=0.4)


def holds(figure, truth):
    low, high = figure["interval"]
    return low <= truth <= high and high - low < 1.5


def test_policies_are_compared_with_each_other_and_with_the_logs(logs):
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    found = rollcast.evaluate([*TRUTH], data=logs, overrides=COLUMNS)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    with Path(logs).open() as file:
        known = sum(float(row["reward"]) for row in csv.DictReader(file)) / 200
    assert (found["horizon"], found["data_return_mean"]) == (DAYS, pytest.approx(known))
    for own, truth in zip(found["policies"], TRUTH.values(), strict=True):
        assert holds({"interval": own["return_interval"]}, truth)
        assert own["against_data"]["mean"] == pytest.approx(own["return_mean"] - known)
        assert (own["unseen_share"], own["check"]["passed"]) == (0, True)
    sampling = found["policies"][2]["importance_sampling"]
    assert holds(sampling["weighted"], 4)
    assert holds(sampling["doubly_robust"], 4)
    assert sampling["effective_sample_size"] == pytest.approx(200 * 0.6**DAYS, abs=10)
    assert found["best"] == "always"
    truths = [("never", "always", -5), ("when_empty", "always", -1), ("when_empty", "never", 4)]
    for own, (policy, baseline, truth) in zip(found["differences"], truths, strict=True):
        assert (own["policy"], own["baseline"]) == (policy, baseline)
        assert holds(own["return"], truth)
    # Neither the other policies nor the threads change a figure.
    alone = rollcast.evaluate(never, data=logs, overrides=COLUMNS)
    assert alone["return_interval"] == found["policies"][1]["return_interval"]


def test_a_rule_that_never_varies_tells_only_of_itself(tmp_path):
    found = rollcast.evaluate(
        [when_empty, always], data=shop_logs(tmp_path / "rule.csv", 0), overrides=COLUMNS
    )
    same, other = found["policies"]
    assert same["return_mean"] == pytest.approx(4, abs=0.15)
    assert (other["return_mean"], other["return_interval"]) == (None, None)
    assert other["unseen_share"] == 0.5
    assert "In 50% of the logged steps" in other["why_not"]
    assert found["differences"] == []


def test_an_action_beyond_those_of_the_logs_is_never_shown(tmp_path):
    def logs_of(name, actions):
        rows = [{"obs": 0, "action": action, "reward": 1, "done": True} for action in actions]
        return write(tmp_path / name, rows)

    rule, real = logs_of("rule.csv", [0] * 20), logs_of("real.csv", np.linspace(0.1, 0.9, 20))
    for data, beside in (rule, lambda _: 0), (real, "random"):
        found = rollcast.evaluate([lambda _: 2, lambda _: -1, beside], data=data)
        *beyond, within = found["policies"]
        assert [(own["unseen_share"], own["return_mean"]) for own in beyond] == [(1, None)] * 2
        assert within["return_mean"] == pytest.approx(1)
    stated = {"config.action_space": {"type": "Discrete", "n": 2, "start": 0}}
    for action, overrides in (2, stated), (0.5, {}), ([0, 0], {}):
        with pytest.raises(InputError, match="is not in Discrete"):
            rollcast.evaluate(lambda _, action=action: action, data=rule, overrides=overrides)


def test_policies_that_cut_the_logs_differently_are_not_compared(small, tmp_path):
    rows = [{"obs": n % 3, "action": n % 2, "reward": 1} for n in range(40)]
    data = write(tmp_path / "on.csv", rows)
    saved = [
        small("BC", input_config={"paths": [data], "horizon": n}).save_to_path(tmp_path / str(n))
        for n in (2, 4)
    ]
    with pytest.raises(InputError, match="other rewards or episodes"):
        rollcast.evaluate(saved, data=data)
    assert rollcast.evaluate(saved, data=data, overrides={"data.horizon": 5})["horizon"] == 5
    with pytest.raises(InputError, match="no policy `left`, but `default_policy`"):
        rollcast.evaluate(saved[0], data=data, policy_id="left")


def test_a_dynamics_model_is_not_compared(logs, tmp_path):
    reading = {"paths": [logs], "columns": {"obs": ["stock"], "action": "order"}}
    algorithm = algorithms.ForwardDynamics(
        {"input_config": reading, "window_length": 2, "prediction_steps": 1}
    )
    saved = algorithm.save_to_path(tmp_path / "model")
    algorithm.stop()
    with pytest.raises(InputError, match="model is a dynamics model.*alone"):
        rollcast.evaluate([never, saved], data=logs)


def test_a_small_step_away_from_a_fixed_rule_is_not_given_a_sure_gain_or_loss(tmp_path):
    """The reward follows the observation, and so does the action, which has no effect."""
    seen = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    np.savez(tmp_path / "rule.npz", obs=seen, action=seen, reward=seen[:, 0], done=np.ones(2000))
    found = rollcast.evaluate(lambda x: x + 0.1 * (x < 0.8), data=tmp_path / "rule.npz")
    low, high = found["against_data"]["interval"]
    assert low < 0 < high


@pytest.mark.parametrize("width", [30, 600])
def test_few_random_steps_with_wide_observations_are_not_taken_for_a_rule(tmp_path, width):
    rng = np.random.default_rng(0)
    actions, ends = rng.integers(2, size=300), np.arange(300) % 3 == 2
    columns = {"action": actions, "reward": actions, "done": ends}
    np.savez(tmp_path / "wide.npz", obs=rng.normal(size=(300, width)), **columns)
    found = rollcast.evaluate(lambda _: 1, data=tmp_path / "wide.npz")
    assert (found["unseen_share"], found["return_mean"]) == (0, pytest.approx(3, abs=0.3))


def test_there_is_no_figure_if_the_check_fails(tmp_path):
    """All episodes but one end after nine steps, and no observation shows that coming."""
    rows = [
        {"obs": 0, "action": (episode + t) % 2, "reward": 1, "terminated": t == last}
        for episode, last in enumerate([8] * 29 + [9])
        for t in range(last + 1)
    ]
    found = rollcast.evaluate(lambda _: 0, data=write(tmp_path / "timed.csv", rows))
    assert found["data_return_mean"] == pytest.approx(9 + 1 / 30)
    assert (found["return_mean"], found["check"]["passed"]) == (None, False)
    assert "fails its check" in found["why_not"]


def test_what_a_policy_remembers_counts(tmp_path):
    """The first observation is a cue, and repeating it two steps later earns 1."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(200):
        cue = rng.integers(2)
        for t, action in enumerate(rng.integers(2, size=3)):
            seen = {"obs_0": t, "obs_1": (2 * cue - 1) * (t == 0)}
            reward = int(t == 2 and action == cue)
            rows.append({"episode": episode, **seen, "action": action, "reward": reward})

    class Remembers:
        def __call__(self, observation):
            self.cue = getattr(self, "cue", int(observation[1] > 0))
            return self.cue

    found = rollcast.evaluate([Remembers, "random"], data=write(tmp_path / "cue.csv", rows))
    assert [own["return_mean"] for own in found["policies"]] == pytest.approx([1, 0.5], abs=0.15)


def test_the_command_takes_a_transformer_at_each_target(cli, logs, tmp_path):
    reading = {"paths": [logs], "columns": {"obs": ["stock"], "action": "order"}}
    config = {"input_config": reading, "target_return": [5, 0], "embed_dim": 16, "lr": 0.01}
    config |= {"model": {"max_seq_len": 2}, "train_batch_size": 128, "num_layers": 1, "seed": 0}
    algorithm = algorithms.DT(config | {"min_train_timesteps_per_iteration": 20_000})
    algorithm.train()
    in_training, saved = algorithm.evaluate(), algorithm.save_to_path(tmp_path / "dt")
    algorithm.stop()
    found = json.loads(cli("evaluate", saved, "--data", logs, "--json").out)
    high, low = found["policies"]
    assert (high["target_return"], low["target_return"]) == (5, 0)
    assert found["return_mean"] == high["return_mean"] > low["return_mean"] + 2
    assert found["return_mean"] == in_training["estimated_return"]
    text = cli("evaluate", saved, "--data", logs, "--target-return", 0).out
    assert f"  {low['return_mean']:.3g} (95% interval" in text
    (tmp_path / "rules.py").write_text("def never(observation): return 'none'")
    text = cli("evaluate", "rules.py:never", saved, "--data", logs).out
    assert "policy 2 against  difference  95% interval\npolicy 1          +" in text


class Aim(gym.Env):
    """Two steps, each of which earns less the further the action is from the observation."""

    observation_space = gym.spaces.Box(-1, 1)
    action_space = gym.spaces.Box(-2, 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.goal = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        self.steps += 1
        return self.goal, -float(abs(action - self.goal)[0]), False, self.steps == 2, {}


def test_box_actions_and_a_policy_that_explores(tmp_path):
    collect("random", logs := tmp_path / "aim.parquet", 400, seed=0, env=Aim)
    exact, zero = rollcast.evaluate([lambda goal: goal, lambda _: 0], data=logs)["policies"]
    assert (exact["return_mean"], zero["return_mean"]) == pytest.approx((0, -1), abs=0.15)
    assert exact["return_interval"][1] > -0.01  # and no logged reward is higher
    assert "only with --explore" in zero["importance_sampling"]["why_not"]
    algorithm = algorithms.PPO({"env": Aim, "seed": 0, "model": {"log_std_init": -1}})
    policy = rollcast.Policy.load(algorithm.save_to_path(tmp_path / "untrained"), seed=0)
    algorithm.stop()
    rng = np.random.default_rng(0)
    truth = -2 * np.abs(rng.normal(0, 2 / np.e, 10**5) - rng.uniform(-1, 1, 10**5)).mean()
    found = rollcast.evaluate(policy, data=logs, explore=True)
    assert holds({"interval": found["return_interval"]}, truth)
    assert holds(found["importance_sampling"]["weighted"], truth)


def test_logs_that_hold_no_returns_say_so(tmp_path, caplog):
    few = shop_logs(tmp_path / "few.csv", 0.4, episodes=9)
    assert "has 9" in rollcast.evaluate(never, data=few, overrides=COLUMNS)["why_not"]
    rows = [
        {"obs": n, "action": n % 2, "reward": 1, "next_obs": n + 0.5, "done": False}
        for n in range(50)
    ]
    found = rollcast.evaluate(lambda _: 0, data=write(tmp_path / "loose.csv", rows))
    assert (found["return_mean"], found["data_return_mean"]) == (None, None)
    assert "loose transitions" in found["why_not"]
    lengths = [2] * 3 + [4] * 16 + [50]
    rows = [
        {"episode": n, "obs": 0, "action": 0, "reward": 1}
        for n, length in enumerate(lengths)
        for _ in range(length)
    ]
    found = rollcast.evaluate(lambda _: 0, data=write(tmp_path / "live.csv", rows))
    assert (found["horizon"], found["data_return_mean"]) == (4, pytest.approx(4))
    assert "3 of 20 episodes stop before step 4" in caplog.text


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda row: row["stok"], {}, "no column `stok`, but `Stock`"),
        (lambda _: "some", {}, "`<lambda>` returned 'some'.*`none`"),
        (never, {"episodes": 3}, "plays no episodes"),
        (never, {"explore": True}, "no effect on a function"),
        (never, {"target_return": 3}, "takes no `target_return`"),
        (never, {"overrides": {"config.lr": 1}}, "does not say how to read logs"),
        (never, {"policy_id": "left"}, "no policy `left`"),
        (never, {"data": None}, "there is no --data"),
    ],
)
def test_mistakes_are_named(logs, policy, options, message):
    with pytest.raises(InputError, match=message):
        rollcast.evaluate(policy, **{"data": logs, "overrides": COLUMNS} | options)


@pytest.mark.slow
def test_a_seed_repeats_an_estimate(logs):
    def estimate(seed):
        OffPolicyEvaluator.shared.cache_clear()
        return rollcast.evaluate(always, data=logs, overrides=COLUMNS, seed=seed)["return_mean"]

    assert estimate(0) == estimate(0) != estimate(1)
