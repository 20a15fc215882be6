"""What is particular to training IQL."""

import numpy as np
import pytest

from helpers import ENVS
from mixed_actions import ORDERS
from recordings import dial, pick, save_npz
from rollcast.algorithms import IQL
from rollcast.api.policies import collect, export

DIAL = f"{ENVS}:Dial"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_iql_at_its_defaults_clones_a_switch_beside_a_constant(tmp_path, request, seed):
    level = np.linspace(0, 1, 500)[:, None]
    columns = {"obs": level, "action": np.c_[50.5 * (level > 0.5), np.full(500, -2.5)]}
    columns |= {"reward": np.ones(500), "terminated": np.ones(500, bool)}
    values = {"train_batch_size_per_learner": 64, "min_train_timesteps_per_iteration": 64 * 2000}
    algorithm = IQL(values | {"input_": str(save_npz(tmp_path / "a.npz", columns)), "seed": seed})
    request.addfinalizer(algorithm.stop)
    algorithm.train()
    found = np.array([algorithm.compute_single_action([x]) for x in (0.1, 0.9)])
    assert found == pytest.approx(np.array([[0, -2.5], [50.5, -2.5]]), abs=2)


@pytest.mark.parametrize("box", [False, True])
def test_iql_prefers_the_better_actions_where_bc_takes_the_usual_ones(small, tmp_path, box):
    columns = dial(box)
    rows = np.r_[np.arange(len(columns["t"])), np.tile(np.arange(4), 8)]  # the worst is the usual
    columns = pick(columns, rows, without=["episode_id"])
    values = {"env": DIAL, "env_config": {"box": box}, "evaluation_duration": 1, "gamma": 0.5}
    values |= {"input_": str(save_npz(tmp_path / "log.npz", columns))}
    values |= {"train_batch_size_per_learner": 64, "min_train_timesteps_per_iteration": 64 * 120}
    rates = dict.fromkeys(("actor_lr", "critic_lr", "value_lr"), 0.02)
    returns = []
    for algorithm in (small("BC", lr=0.02, **values), small("IQL", tau=0.2, **rates, **values)):
        algorithm.train()
        returns.append(algorithm.evaluate()["env_runners"]["episode_return_mean"])
    assert returns[0] <= 4 < 6.5 < returns[1]


@pytest.mark.slow
def test_iql_learns_every_part_of_a_nested_action_from_random_ones(small, tmp_path):
    collect("random", logs := tmp_path / "random.parquet", 300, seed=0, env=ORDERS)
    values = {"env": ORDERS, "input_": str(logs), "gamma": 0.1, "evaluation_duration": 5}
    values |= {"train_batch_size_per_learner": 128, "min_train_timesteps_per_iteration": 128 * 400}
    values |= {key: {"fcnet_hiddens": [32, 32]} for key in ("model", "q_model_config")}
    values |= dict.fromkeys(("actor_lr", "critic_lr", "value_lr"), 0.005) | {"tau": 0.2}
    algorithm, resumed = small("IQL", **values), small("IQL", **values)
    algorithm.train()
    # Random actions earn 1.5 a step, and a miss in any one part costs 0.5 or more of the 4.
    assert algorithm.evaluate()["env_runners"]["episode_return_mean"] > 7 * 3.6
    resumed.restore_from_path(saved := algorithm.save_to_path(tmp_path / "iql"))
    for each in algorithm, resumed:
        each.train()
    np.testing.assert_equal(resumed.get_weights(), algorithm.get_weights())
    export(str(saved), tmp_path / "iql.onnx", None, False)  # which compares it with the policy
