"""The actor-critic as an RLModule."""

from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from rollcast import seeding
from rollcast.algorithms.base import ray_private
from rollcast.nn.actor_critic import ActorCritic
from rollcast.preprocessing.spec import PolicySpec

ray_private.skip_module_config_warning()


class ActorCriticModule(TorchRLModule, ValueFunctionAPI):
    """Takes observations after the policy's preprocessing, as any RLModule does."""

    def setup(self) -> None:
        config = cast(dict[str, Any], self.model_config)
        self.spec: PolicySpec = config["spec"]
        self.network = ActorCritic(self.spec, config["seed"])

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        outputs, state = self.network.act(batch[Columns.OBS])
        result = {Columns.ACTION_DIST_INPUTS: self.network.head.distribution(outputs).inputs()}
        return result if state is None else result | {Columns.STATE_OUT: state}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        return self.network.values(batch[Columns.OBS])


def module_spec(spec: PolicySpec, run_seed: int) -> RLModuleSpec:
    seed = seeding.draw_seed(seeding.generator(run_seed, seeding.Stream.WEIGHTS))
    return RLModuleSpec(
        ActorCriticModule,
        spec.observation_space,
        spec.action_space,
        model_config={"spec": spec, "seed": seed},
    )
