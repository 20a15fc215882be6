"""Wrap Rollcast's networks as RLlib `RLModule`s."""

from collections.abc import Callable
from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rollcast.algorithms.base import ray_private
from rollcast.preprocessing.spec import PolicySpec
from rollcast.training.trainer import TrainerSpec

ray_private.skip_module_config_warning()


class NetworkModule(TorchRLModule):
    """Holds one of Rollcast's networks as `network`. A subclass says how RLlib calls it."""

    @classmethod
    def spec(cls, spaces: PolicySpec | TrainerSpec, build: Callable[[], nn.Module]) -> RLModuleSpec:
        return RLModuleSpec(
            cls, spaces.observation_space, spaces.action_space, model_config={"build": build}
        )

    @classmethod
    def around(cls, network: nn.Module, spaces: TrainerSpec) -> TorchRLModule:
        """Wrap a network that exists already, for inference."""
        module: Any = cls.spec(spaces, lambda: network).build()
        return cast(TorchRLModule, module.eval())

    def setup(self) -> None:
        self.network: Any = cast(dict[str, Any], self.model_config)["build"]()


class ActorCriticModule(NetworkModule, ValueFunctionAPI):
    """Takes observations after the policy's preprocessing, as any RLModule does."""

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs, state = self.network.act(batch[Columns.OBS])
        result = {Columns.ACTION_DIST_INPUTS: self.network.head.distribution(outputs).inputs()}
        return result if state is None else result | {Columns.STATE_OUT: state}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        values: Tensor = self.network.values(batch[Columns.OBS])
        return values
