"""PPO as an RLlib algorithm."""

from rollcast.algorithms.on_policy.algorithm import OnPolicyAlgorithm
from rollcast.algorithms.on_policy.config import OnPolicyConfig
from rollcast.algorithms.ppo.objective import PPOObjective
from rollcast.algorithms.ppo.settings import PPOSettings


class PPO(OnPolicyAlgorithm):
    objective_class = PPOObjective
    settings_class = PPOSettings

    @classmethod
    def get_default_config(cls) -> "PPOConfig":
        return PPOConfig(cls)


class PPOConfig(OnPolicyConfig):
    def __init__(self, algo_class: type[OnPolicyAlgorithm] = PPO) -> None:
        super().__init__(algo_class)
