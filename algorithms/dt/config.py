"""`DTConfig`, which takes the calls that RLlib's took."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym

from rollcast.algorithms.common.config import RollcastConfig
from rollcast.algorithms.dt.learner import DTLearner
from rollcast.errors import notices
from rollcast.policy import spaces
from rollcast.settings import rllib_keys, spellings
from rollcast.settings.offline import DTSettings

if TYPE_CHECKING:
    from rollcast.algorithms.dt.algorithm import DT


class DTConfig(RollcastConfig[DTSettings]):
    def __init__(self, algo_class: "type[DT] | None" = None) -> None:
        from rollcast.algorithms.dt.algorithm import DT

        super().__init__(algo_class or DT)

    rollouts = experimental = exploration = RollcastConfig._set

    def build(self, *args: Any, **kwargs: Any) -> Any:
        return self.build_algo(*args, **kwargs)

    @classmethod
    def overrides(cls, **settings: Any) -> dict[str, Any]:
        """For `evaluation_config`, which checks them."""
        return settings

    def __setattr__(self, name: str, value: Any) -> None:
        if "_guarded" not in self.__dict__:
            super().__setattr__(name, value)
        elif name == "num_gpus":
            super().__setattr__("num_gpus_per_learner", value)
        elif name in rllib_keys.DT_WORKERS | rllib_keys.EXECUTION_ONLY - {"framework"}:
            if value:
                notices.warning("`%s` is left out, as it only steers RLlib's execution.", name)
        elif name in spellings.INPUT_KEYS:
            given = spellings.with_one_input({name: value}).get("input_config", {})
            self._set(input_config=given)
        else:
            is_space = isinstance(value, gym.Space)  # described, so that a checkpoint can hold it
            super().__setattr__(name, spaces.describe(value) if is_space else value)

    @property
    def total_train_batch_size(self) -> int:
        return self.settings().train_batch_size

    def get_default_learner_class(self) -> type[DTLearner]:
        return DTLearner
