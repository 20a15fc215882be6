"""`DTConfig`, which takes the calls that RLlib's took."""

from typing import TYPE_CHECKING, Any

from rollcast.algorithms.base.config import DatasetConfig
from rollcast.algorithms.dt.learner import DTLearner
from rollcast.algorithms.dt.rllib_files import DT_WORKERS
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.errors import notices
from rollcast.settings import rllib_keys

if TYPE_CHECKING:
    from rollcast.algorithms.dt.algorithm import DT


class DTConfig(DatasetConfig[DTSettings]):
    def __init__(self, algo_class: "type[DT] | None" = None) -> None:
        from rollcast.algorithms.dt.algorithm import DT

        super().__init__(algo_class or DT)

    rollouts = experimental = exploration = DatasetConfig._set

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
        elif name in DT_WORKERS | rllib_keys.EXECUTION_ONLY - {"framework"}:
            if value:
                notices.warning("`%s` is left out, as it only steers RLlib's execution.", name)
        else:
            super().__setattr__(name, value)

    @property
    def total_train_batch_size(self) -> int:
        return self.settings().train_batch_size

    def get_default_learner_class(self) -> type[DTLearner]:
        return DTLearner
