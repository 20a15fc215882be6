"""A policy that learned texts plays in an env only by the env's numbers for them."""

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rollcast
from agent_envs import Nim
from replaying import TINY
from rollcast import InputError, Policy, algorithms
from shop_logs import COLUMNS, ORDER_FOR, READING, save, shop_rows

WEATHERS, ORDERS = ["sun", "fog", "rain"], ["none", "small", "large"]
NUMBERS = {"data.categories": {"weather": WEATHERS, "order": ORDERS}}
CONFIGS = {
    "BC": TINY["BC"] | {"lr": 0.03, "min_train_timesteps_per_iteration": 800},
    "DT": {"embed_dim": 8, "num_layers": 1, "num_heads": 1, "model": {"max_seq_len": 2}},
}


class Shop(gymnasium.Env):
    """Pays 1 for the order that the logs have for the weather."""

    observation_space = spaces.Dict(
        [("stock", spaces.Box(-np.inf, np.inf, (1,))), ("weather", spaces.Discrete(3))]
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self._seen(), {}

    def _seen(self):
        return {"stock": np.float32([4]), "weather": self.day % 3}

    def step(self, action):
        reward = float(ORDERS[action] == ORDER_FOR[WEATHERS[self.day % 3]])
        self.day += 1
        return self._seen(), reward, self.day == 3, False, {}


def trained(folder, name="BC", config=(), **reading):
    data = READING | {"paths": str(save(folder / "shop.csv", shop_rows()))} | reading
    algorithm = getattr(algorithms, name)(CONFIGS[name] | {"input_config": data} | dict(config))
    algorithm.train()
    path = algorithm.save_to_path(folder / name)
    algorithm.stop()
    return str(path)


def test_it_is_refused_until_the_envs_order_is_given(tmp_path):
    path = trained(tmp_path)
    for policy in (path, Policy.load(path)):
        with pytest.raises(InputError, match="`weather`, `order` alphabetically"):
            rollcast.evaluate(policy, Shop)
    assert rollcast.evaluate(path, Shop, episodes=1, overrides=NUMBERS)["return_mean"] == 3
    for categories, message in [
        ({"order": ORDERS}, "categories of `weather` alphabetically"),
        ({"order": ORDERS[:2]}, "each of the policy's categories once"),
        ({"ordre": ORDERS}, "names `ordre`.* Did you mean `order`"),
    ]:
        with pytest.raises(InputError, match=message):
            rollcast.evaluate(path, Shop, overrides={"data.categories": categories})


def test_an_order_that_was_listed_in_training_needs_no_repeating(tmp_path):
    path = trained(tmp_path, categories=NUMBERS["data.categories"])
    assert rollcast.evaluate(Policy.load(path), Shop, episodes=1)["return_mean"] == 3


def test_categories_that_a_box_holds_cannot_be_renumbered(tmp_path):
    box = {"observation_space": spaces.Box(0, 9, (2,))}
    with pytest.raises(InputError, match="holds them as quantities"):
        rollcast.evaluate(trained(tmp_path, config=box), Shop, overrides=NUMBERS)


def test_collect_records_a_transformers_choices_by_the_envs_numbers(cli, tmp_path):
    path = trained(tmp_path, "DT")
    command = [
        "collect",
        path,
        "--env",
        f"{__file__}:Shop",
        "--episodes",
        "1",
        "--out",
        "a.parquet",
    ]
    assert "alphabetically" in cli(*command).err
    lists = [f"data.categories.{key}={own}" for key, own in NUMBERS["data.categories"].items()]
    assert cli(*command, *lists, "--explore").status == 0
    policy, state, last = Policy.load(path), None, {}
    for row in pq.read_table(tmp_path / "a.parquet").to_pylist():
        seen, order = {"stock": 4, "weather": WEATHERS[row["t"]]}, ORDERS[row["action"]]
        _, state, extra = policy.compute_single_action(seen, state, **last)
        odds = np.exp(extra["action_dist_inputs"])
        own = odds[policy.columns.action.categories["order"].index(order)] / odds.sum()
        assert row["action_prob"] == pytest.approx(own, rel=1e-5)
        last = {"prev_action": order, "prev_reward": row["reward"]}


def test_each_of_several_policies_is_renumbered(tmp_path):
    path = trained(tmp_path, columns=COLUMNS | {"policy_id": "shop"})
    for name in ("North", "South"):
        played = rollcast.evaluate(path, Shop, episodes=1, policy_id=name, overrides=NUMBERS)
        assert played["return_mean"] == 3


def test_it_does_not_act_for_a_dynamics_model_either(tmp_path):
    with pytest.raises(InputError, match="`acting_policy`: .* alphabetically"):
        algorithms.ForwardDynamics({"env": Shop, "acting_policy": trained(tmp_path)})


def test_it_does_not_start_one_of_several_agents_either(tmp_path):
    several = algorithms.PPO({"env": Nim})
    with pytest.raises(InputError, match="alphabetically"):
        several.init_from(trained(tmp_path))
    several.stop()
