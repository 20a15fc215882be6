"""The dynamics model as an RLModule."""

from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rollcast.algorithms.base import ray_private
from rollcast.algorithms.dynamics.network import DynamicsNetwork
from rollcast.algorithms.dynamics.spec import DynamicsSpec

ray_private.skip_module_config_warning()


class DynamicsModule(TorchRLModule):
    """Takes embedded observations and coded actions, [time, sequence, ...], and a hidden state."""

    def setup(self) -> None:
        self.network = DynamicsNetwork(cast(dict[str, Any], self.model_config)["spec"])

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        inputs = (batch[name] for name in (Columns.OBS, Columns.ACTIONS, Columns.STATE_IN))
        *distributions, hidden = self.network(*inputs)
        names = (Columns.NEXT_OBS, "next_actions", Columns.REWARDS)
        return dict(zip(names, distributions, strict=True)) | {Columns.STATE_OUT: hidden}


def module_spec(spec: DynamicsSpec) -> RLModuleSpec:
    spaces = (spec.reading.observation_space, spec.action_space)
    return RLModuleSpec(DynamicsModule, *spaces, model_config={"spec": spec})
