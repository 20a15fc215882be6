import json

import numpy as np
import pytest

from replaying import TINY, modules_of
from rollcast import DynamicsModel, InputError, Policy, algorithms
from rollcast.engine.saved_data import logs_for
from rollcast.policy.documents import read_policy
from rollcast.storage.formats import POLICY
from shop_logs import COLUMNS, ORDER_FOR, READING, save, shop_rows

SMALL = {
    "BC": TINY["BC"],
    "IQL": TINY["IQL"],
    "DT": {"embed_dim": 8, "num_layers": 1, "num_heads": 1, "model": {"max_seq_len": 2}},
    "ForwardDynamics": {"prediction_steps": 2, "window_length": 3},
}


@pytest.fixture
def learner(request, tmp_path):
    def build(name, rows, config=(), file="shop.csv", **reading):
        data = READING | {"paths": [str(save(tmp_path / file, rows))]} | reading
        algorithm = getattr(algorithms, name)(SMALL[name] | {"input_config": data} | dict(config))
        request.addfinalizer(algorithm.stop)
        return algorithm

    return build


def saved(algorithm, folder):
    return Policy.load(algorithm.save_to_path(folder))


def logits(policy, observation):
    """By the text of each order."""
    outputs = policy.compute_single_action(observation, full_fetch=True)[2]["action_dist_inputs"]
    return dict(zip(policy.columns.action.categories["order"], outputs, strict=True))


def test_a_policy_learns_from_texts_and_answers_with_them(learner, tmp_path):
    algorithm = learner("BC", shop_rows(), {"lr": 0.03, "min_train_timesteps_per_iteration": 800})
    algorithm.train()
    policy = saved(algorithm, tmp_path / "bc")
    for weather in ("sun", "rain", "fog"):
        row, order = {"weather": weather, "stock": 4}, ORDER_FOR[weather]
        assert policy.compute_single_action(row) == algorithm.compute_single_action(row) == order
        assert policy.compute_actions([row, [4, weather]]) == [order, order]
        assert policy.start_episode().act({"Stock": 4, "Weather": weather}) == order
    sample = policy.observation_space.sample()
    assert policy.without_columns().compute_single_action(sample) in policy.action_space
    assert policy.compute_single_action(sample) in ORDER_FOR.values()
    for row, message in [
        (
            {"stock": 4, "weather": "rian"},
            "'rian', which .* `fog`, `rain`, `sun`. Did you mean `rain",
        ),
        ({"stock": 4}, "lacks `weather`"),
        ({"stok": 4, "weather": "sun"}, "`stok` is no column .* Did you mean `stock`"),
        (
            {"stock": "n/a", "weather": "sun"},
            "`stock` in the observation should be a finite number",
        ),
        ([4], "should have the columns `stock`, `weather`"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.compute_single_action(row)


@pytest.mark.parametrize("name", ["IQL", "DT"])
@pytest.mark.parametrize("in_struct", [False, True])
def test_columns_of_numbers_are_taken_by_name_in_any_order(learner, tmp_path, name, in_struct):
    rows = [row | {"obs": {"stock": row["stock"], "profit": 1}} for row in shop_rows()]
    columns = COLUMNS | {"obs": "obs" if in_struct else ["stock", "profit"]}
    policy = saved(learner(name, rows, file="a.jsonl", columns=columns), tmp_path / "saved")
    as_before = {"stock": [2], "profit": [3]} if in_struct else [2, 3]
    assert logits(policy, {"profit": 3, "stock": 2}) == logits(policy, as_before)
    assert logits(policy, {"profit": 2, "stock": 3}) != logits(policy, as_before)


def test_an_earlier_policy_knows_the_columns_that_its_settings_list(learner, tmp_path):
    algorithm = learner("BC", shop_rows(), columns=COLUMNS | {"obs": ["stock", "profit"]})
    folder = f"{algorithm.save_to_path(tmp_path / 'bc')}/policy"
    POLICY.write(folder, {key: own for key, own in POLICY.read(folder).items() if key != "columns"})
    policy = Policy.load(folder)
    by_name, listed = (
        policy.compute_single_action(row, full_fetch=True)[2]["vf_preds"]
        for row in ({"profit": 3, "stock": 2}, [2, 3])
    )
    assert by_name == listed


def test_a_transformer_takes_its_previous_action_as_text(learner, tmp_path):
    policy = saved(learner("DT", shop_rows()), tmp_path / "dt")
    row = {"stock": 1, "weather": "fog"}
    _, state, extra = policy.compute_single_action(row)
    action, state, _ = policy.compute_single_action(row, state, prev_action="small", prev_reward=1)
    inputs = policy.get_next_input_dict(policy.get_initial_input_dict(row), "small", 1, row, extra)
    assert inputs["actions"].tolist() == [2]
    again = policy.compute_single_action(input_dict=inputs)
    assert again[0] == action in ORDER_FOR.values()
    np.testing.assert_equal(again[1], state)


def test_an_action_of_a_text_and_a_number_is_a_dict(learner, tmp_path):
    rows = [row | {"price": row["stock"] + 0.5} for row in shop_rows()]
    algorithm = learner("BC", rows, columns=COLUMNS | {"action": ["price", "order"]})
    action = algorithm.compute_single_action({"stock": 1, "weather": "fog"})
    assert list(action) == ["price", "order"]
    assert 0.5 <= action["price"] <= 8.5
    assert action["order"] in ORDER_FOR.values()


@pytest.mark.parametrize("name", ["BC", "IQL", "DT"])
def test_init_from_matches_categories_by_their_texts(learner, tmp_path, name):
    old = learner(name, shop_rows())
    old.train()
    before = saved(old, tmp_path / "old")
    # Without fog, with snow, and with the columns and the categories in another order.
    reading = {
        "columns": COLUMNS | {"obs": ["weather", "stock"]},
        "categories": {"order": ["small"]},
    }
    rows = shop_rows(weathers=("sun", "rain", "snow", "hail"))
    new = learner(
        name,
        rows,
        {"target_return": before.actor.target_return} if name == "DT" else {},
        "new.csv",
        **reading,
    )
    new.init_from(tmp_path / "old")
    after = saved(new, tmp_path / "new")
    for weather in ("sun", "rain"):
        known, found = (logits(p, {"stock": 3, "weather": weather}) for p in (before, after))
        average = np.mean(list(known.values()))
        expected = {
            "small": known["small"],
            "large": known["large"],
            "rush": average,
            "urgent": average,
        }
        shift = found["small"] - known["small"]  # logits may have been normalised
        assert found == pytest.approx({k: v + shift for k, v in expected.items()}, abs=1e-5)
    if name == "IQL":
        first, second = (modules_of(each)["critics"]["output.weight"] for each in (old, new))
        assert np.array_equal(first[..., [2, 0]], second[..., :2])
    new.train()


def test_a_dynamics_model_takes_names_and_texts_also_after_init_from(learner, tmp_path):
    old = learner("ForwardDynamics", shop_rows())
    new = learner("ForwardDynamics", shop_rows(), categories={"order": ["small", "rush"]})
    new.init_from(old.save_to_path(tmp_path / "old"))
    paths = (tmp_path / "old", new.save_to_path(tmp_path / "new"))
    row, orders = {"weather": "sun", "stock": 2}, ["none", "small"]
    first, second = (DynamicsModel.load(path).predict(row, orders).rewards for path in paths)
    assert first == pytest.approx(second, rel=1e-4)


def test_other_logs_are_coded_as_the_policy_codes_them(learner, tmp_path):
    saved = learner("BC", shop_rows()).save_to_path(tmp_path / "bc")
    policy = (Policy.load(saved), read_policy(saved)["trained_with"]["settings"])
    rows = shop_rows(5, weathers=("sun", "rain"), shops=("East",))
    path = str(save(tmp_path / "other.parquet", rows))
    data = logs_for(*policy, [path], {("data", "columns", "obs"): ["weather", "stock"]})
    steps = data.read(0)
    assert data.columns.obs.rows(steps.observations) == [
        {"stock": row["stock"], "weather": row["weather"]} for row in rows
    ]
    assert steps.observations[:, 1:].argmax(1).tolist() == [
        ["fog", "rain", "sun"].index(row["weather"]) for row in rows
    ]
    assert steps.actions.tolist() == [["large", "none", "small"].index(r["order"]) for r in rows]
    path = str(save(tmp_path / "snow.csv", shop_rows(5, weathers=("snow",))))
    with pytest.raises(InputError, match="row 2: `weather` is 'snow', which the policy never saw"):
        logs_for(*policy, [path], {})


def test_an_env_needs_the_order_of_the_texts(learner, tmp_path):
    rows = [
        row | {"obs": [0.0] * 4, "order": ["right", "left"][row["stock"] % 2]}
        for row in shop_rows()
    ]
    env, reading = (
        {"env": "CartPole-v1", "evaluation_duration": 1},
        {"columns": COLUMNS | {"obs": "obs"}},
    )
    with pytest.raises(InputError, match="the env has only numbers. List the column's texts"):
        learner("BC", rows, env, "a.parquet", **reading)
    listed = learner(
        "BC", rows, env, "a.parquet", categories={"order": ["right", "left"]}, **reading
    )
    assert listed.evaluate()["env_runners"]["episode_return_mean"] > 0
    unlisted = learner("BC", rows, (), "a.parquet", **reading).save_to_path(tmp_path / "bc")
    listed.init_from(unlisted)
    before, after = Policy.load(unlisted), saved(listed, tmp_path / "listed")
    assert logits(after, [0.0] * 4) == pytest.approx(logits(before, [0.0] * 4))
    online = algorithms.PPO({"env": "CartPole-v1", "model": SMALL["BC"]["model"]})
    with pytest.raises(InputError, match="numbers the categories of `order` alphabetically"):
        online.init_from(unlisted)
    online.stop()


def test_a_run_keeps_its_categories_through_init_from_and_a_resume(cli, tmp_path):
    for name, weathers in (("a", ("sun", "rain", "fog")), ("b", ("sun", "snow"))):
        rows = [row | {"choice": row["order"]} for row in shop_rows(weathers=weathers)]
        data = READING | {"paths": str(save(tmp_path / f"{name}.csv", rows))}
        data["columns"] = COLUMNS | {"action": "choice"}  # which is also a kind of search space
        config = TINY["BC"] | {"held_out_fraction": 0}
        experiment = {"run": "BC", "data": data, "stop": {"iterations": 1}, "config": config}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(experiment))
    assert cli("train", "a.yaml", "--out", "first", "--local").status == 0
    assert cli("train", "b.yaml", "init_from=first", "--out", "second", "--local").status == 0
    (tmp_path / "first").rename(tmp_path / "gone")
    assert cli("resume", "second", "stop.iterations=2", "--local").status == 0
    shown = cli("inspect", max((tmp_path / "second/trials/00000/checkpoints").glob("0*"))).out
    assert "0 = fog, 1 = rain, 2 = snow, 3 = sun" in shown
    assert "alphabetically" in cli("evaluate", "second", "--env", "CartPole-v1").err


@pytest.mark.slow
def test_the_onnx_graph_states_its_categories(learner, tmp_path):
    import onnxruntime

    from rollcast.policy.onnx.export import export

    policy = saved(learner("BC", shop_rows()), tmp_path / "bc")
    export(policy, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["rollcast"])["columns"]
    for index, weather in enumerate(columns["obs"][1]["categories"]):
        feeds = {"observation.stock": np.float32([[3]]), "observation.weather": np.array([index])}
        order = columns["action"][0]["categories"][session.run(None, feeds)[0].item()]
        assert order == policy.compute_single_action({"stock": 3, "weather": weather})
