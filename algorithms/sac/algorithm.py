"""SAC as an RLlib `Algorithm`. Its losses are in `objective.py`."""

from typing import Any

from rollcast.algorithms.off_policy.algorithm import OffPolicyAlgorithm
from rollcast.algorithms.off_policy.config import OffPolicyConfig
from rollcast.algorithms.sac.description import DESCRIPTION
from rollcast.algorithms.sac.objective import SACObjective
from rollcast.algorithms.sac.rllib_files import own_keys


class SACConfig(OffPolicyConfig):
    def __init__(self, algo_class: "type[SAC] | None" = None) -> None:
        super().__init__(algo_class or SAC)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_guarded" in self.__dict__ and (own := own_keys(name, value)) is not None:
            self._set(**own)
        else:
            super().__setattr__(name, value)


class SAC(OffPolicyAlgorithm):
    description = DESCRIPTION
    config_class = SACConfig
    objective_class = SACObjective
