"""DQN as an RLlib `Algorithm`. Its loss is in `objective.py`."""

from typing import Any

from rollcast.algorithms.dqn.description import DESCRIPTION
from rollcast.algorithms.dqn.objective import DQNObjective
from rollcast.algorithms.off_policy.algorithm import OffPolicyAlgorithm
from rollcast.algorithms.off_policy.config import OffPolicyConfig


class DQNConfig(OffPolicyConfig):
    def __init__(self, algo_class: "type[DQN] | None" = None) -> None:
        super().__init__(algo_class or DQN)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "hiddens":
            self._set(model={"head_fcnet_hiddens": value})
        else:
            super().__setattr__(name, value)


class DQN(OffPolicyAlgorithm):
    description = DESCRIPTION
    config_class = DQNConfig
    objective_class = DQNObjective
