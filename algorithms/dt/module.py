"""The Decision Transformer as an RLModule."""

from typing import Any, cast

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rollcast import seeding
from rollcast.algorithms.base import ray_private
from rollcast.algorithms.dt.network import DecisionTransformer, DropoutRates
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.algorithms.dt.spec import DTSpec

ray_private.skip_module_config_warning()


class DTModule(TorchRLModule):
    """Takes a batch as `SegmentationBuffer` gives it."""

    def setup(self) -> None:
        self.network = DecisionTransformer(**cast(dict[str, Any], self.model_config))

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTION_DIST_INPUTS: self.network(batch)["actions"]}


def module_specs(specs: dict[str, DTSpec], settings: DTSettings) -> MultiRLModuleSpec:
    rates = DropoutRates(settings.embed_pdrop, settings.resid_pdrop, settings.attn_pdrop)
    rng = seeding.generator(settings.run_seed, seeding.Stream.WEIGHTS)
    modules = {
        policy_id: RLModuleSpec(
            DTModule,
            spec.observation_space,
            spec.action_space,
            model_config={"spec": spec, "seed": seeding.draw_seed(rng), "rates": rates},
        )
        for policy_id, spec in specs.items()
    }
    return MultiRLModuleSpec(rl_module_specs=modules)
