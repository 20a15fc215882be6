"""PPO as an RLlib `Algorithm`. Its loss is in `objective.py`."""

from rollcast.algorithms.base.config import SamplingConfig
from rollcast.algorithms.on_policy.algorithm import OnPolicyAlgorithm
from rollcast.algorithms.ppo.description import DESCRIPTION
from rollcast.algorithms.ppo.objective import PPOObjective


class PPOConfig(SamplingConfig):
    def __init__(self, algo_class: type[OnPolicyAlgorithm] | None = None) -> None:
        super().__init__(algo_class or PPO)


class PPO(OnPolicyAlgorithm):
    description = DESCRIPTION
    config_class = PPOConfig
    objective_class = PPOObjective
