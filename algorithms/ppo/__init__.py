"""PPO as an RLlib algorithm. Its loss is in `rollcast.learning.ppo`, which needs no Ray."""

from rollcast.algorithms.on_policy.algorithm import OnPolicyAlgorithm
from rollcast.algorithms.on_policy.config import OnPolicyConfig
from rollcast.learning.ppo import PPOObjective
from rollcast.settings.on_policy import PPOSettings


class PPO(OnPolicyAlgorithm):
    objective_class = PPOObjective
    settings_class = PPOSettings

    @classmethod
    def get_default_config(cls) -> "PPOConfig":
        return PPOConfig(cls)


class PPOConfig(OnPolicyConfig):
    def __init__(self, algo_class: type[OnPolicyAlgorithm] = PPO) -> None:
        super().__init__(algo_class)
