"""A policy that learns from a served log has the columns of the one that wrote it."""

import pytest

from logging_servers import Server
from recordings import opened
from replaying import TINY
from rollcast import Policy, algorithms
from shop_logs import COLUMNS, READING, save, shop_rows

ROW = {"stock": 2, "profit": 3}


def saved(algorithm, folder):
    path = algorithm.save_to_path(folder)
    algorithm.stop()
    return path


def cloned(folder, **data):
    return saved(algorithms.BC(TINY["BC"] | {"input_config": data, "held_out_fraction": 0}), folder)


def serve(policy, folder, observation, episode):
    with Server(policy, folder, random_actions=0.5) as server:
        step = {"observation": observation, "episode_id": episode, "reward": 1}
        return [server.post("/act", **step, t=t)["action"] for t in range(6)]


@pytest.mark.parametrize(
    ("columns", "observation"),
    [
        ({"obs": ["stock", "profit"], "action": "units"}, ROW),
        ({"obs": ["stock", "profit"], "action": ["price", "units"]}, ROW),
        ({"obs": "seen", "action": "done_then"}, ROW),
        ({"obs": "observation", "action": "actions"}, [2, 3]),
    ],
)
def test_it_is_served_into_the_same_log(tmp_path, columns, observation):
    rows = [
        row
        | {"units": (units := row["stock"] % 3), "price": row["stock"] + 10.5, "actions": units}
        | {"seen": {key: row[key] for key in ROW}, "observation": [row[key] for key in ROW]}
        | {"done_then": {"price": row["stock"] + 0.5, "units": units}}
        for row in shop_rows()
    ]
    reading = READING | {"columns": COLUMNS | columns}
    first = cloned(tmp_path / "first", paths=str(save(tmp_path / "a.parquet", rows)), **reading)
    serve(first, tmp_path / "log", observation, "a")
    second = cloned(tmp_path / "second", paths=str(tmp_path / "log"), **reading)
    serve(second, tmp_path / "log", observation, "b")
    if observation is ROW:
        assert Policy.load(second).columns.fields == Policy.load(first).columns.fields


def test_the_actions_numbers_are_read_by_name(tmp_path):
    rows = [row | {"price": row["stock"] + 10.5} for row in shop_rows()]
    reading = READING | {"columns": COLUMNS | {"action": ["price", "stock"]}}
    path = cloned(tmp_path / "bc", paths=str(save(tmp_path / "a.csv", rows)), **reading)
    answers = serve(path, tmp_path / "log", {"stock": 1, "weather": "sun"}, "a")
    dataset = opened(tmp_path / "log", columns={"action": ["stock", "price"]})
    assert dataset.policies["default_policy"][0].actions[:, ::-1].tolist() == answers[:5]


def test_a_clone_of_a_policy_from_an_env_shares_its_log(tmp_path):
    online = saved(algorithms.PPO({"env": "Pendulum-v1"}), tmp_path / "ppo")
    serve(online, tmp_path / "log", [1, 0, 0], "a")
    serve(cloned(tmp_path / "bc", paths=str(tmp_path / "log")), tmp_path / "log", [1, 0, 0], "b")
    assert opened(tmp_path / "log").policies["default_policy"].summary.lengths.tolist() == [5, 5]
