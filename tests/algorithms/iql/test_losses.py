"""IQL's loss on hand-worked numbers."""

import math

import pytest
import torch
from gymnasium import spaces

from hand_worked import batch, give, losses, objective_for
from rollcast.algorithms.iql.objective import IQLObjective
from rollcast.algorithms.iql.settings import IQLSettings


def test_iql():
    values = {"expectile": 0.8, "beta": 2, "max_weight": 10}
    objective = objective_for(IQLObjective, IQLSettings, spaces.Discrete(2), **values)
    give(objective.value_network.output, [2])
    give(objective.critics.output, [[0, 0], [1, 4]])
    give(objective.target_critics.output, [[1, 9], [3, 5]])  # so the advantages are -1 and 3
    assert losses(objective, batch([0, 1])) == pytest.approx(
        {
            "qf_loss": 0.5 * (4 + 4 + 1 + 4) / 2,  # both targets are 2
            "vf_loss": (0.2 * 1 + 0.8 * 9) / 2,
            "policy_loss": math.log(2) * (math.exp(-2) + 10) / 2,
        }
    )


def test_the_critics_take_each_choice_of_a_nested_action_one_hot():
    choices = spaces.MultiDiscrete([2, 3], start=[5, 1])
    space = spaces.Tuple([choices, spaces.MultiBinary(1), spaces.Box(-1, 1)])
    critics = objective_for(IQLObjective, IQLSettings, space, twin_q=False).critics
    critics.output.weight.data[0, 1:, 0] = torch.tensor([1.0, 2, 10, 20, 30, 100, 1000])
    rows = batch([[0, 2, 1, 0.5], [1, 0, 0, -1]])
    assert critics(rows["obs"], rows["actions"]).tolist() == [[1 + 30 + 100 + 500, 2 + 10 - 1000]]
