"""The `AlgorithmConfig` of an algorithm on the on-policy loop."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.from_config import NotProvided

from rollcast.algorithms.base.config import RollcastConfig
from rollcast.algorithms.base.env_runner import ColumnEnvRunner
from rollcast.algorithms.on_policy.learner import OnPolicyLearner
from rollcast.algorithms.on_policy.settings import OnPolicySettings

if TYPE_CHECKING:
    from rollcast.algorithms.on_policy.algorithm import OnPolicyAlgorithm

# Its other defaults stand for "none", or are Rollcast's too.
_STOCK_VALUES_THAT_HOLD = ("fcnet_hiddens", "vf_share_layers", "free_log_std")


class OnPolicyConfig(RollcastConfig[OnPolicySettings]):
    def __init__(self, algo_class: type["OnPolicyAlgorithm"]) -> None:
        super().__init__(algo_class)
        self.__dict__["env_runner_cls"] = ColumnEnvRunner

    def rl_module(self, *, model_config: Any = NotProvided, **others: Any) -> Self:
        if isinstance(model_config, DefaultModelConfig):
            stock = dataclasses.asdict(DefaultModelConfig())
            model_config = {
                key: value
                for key, value in dataclasses.asdict(model_config).items()
                if value != stock[key] or key in _STOCK_VALUES_THAT_HOLD
            }
        return super().rl_module(model_config=model_config, **others)

    @property
    def total_train_batch_size(self) -> int:
        settings = self.settings()
        return settings.train_batch_size_per_learner * max(settings.num_learners, 1)

    def get_default_learner_class(self) -> type[OnPolicyLearner]:
        return OnPolicyLearner

    def get_rollout_fragment_length(self, worker_index: int = 0) -> int:
        return self.settings().steps_per_env
