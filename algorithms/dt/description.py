"""What shared code knows about the Decision Transformer."""

from typing import Any

from rollcast import metrics
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.engine.description import DatasetDescription, Lines, space_lines
from rollcast.formatting import number
from rollcast.settings.experiment import Stop


class DTDescription(DatasetDescription):
    def resolve(self, settings: DTSettings, stop: Stop) -> DTSettings:
        from rollcast.algorithms.dt.state import with_defaults_from_data

        super().resolve(settings, stop)
        return with_defaults_from_data(settings)

    def metric_keys(self, settings: DTSettings) -> list[str]:
        own = [f"{metrics.LEARNER}actions_loss"] if settings.loss_coef_actions else []
        return [*super().metric_keys(settings), *own]

    def summarize_policy(self, spec: dict[str, Any]) -> list[Lines]:
        layers = "{num_layers} of width {embed_dim}, over {max_seq_len} steps"
        blocks: list[Lines] = [{}]  # the policies have nothing in common to print
        for policy_id, policy in spec["policies"].items():
            shape = {"layers": layers.format(**policy), "target": number(policy["target_return"])}
            blocks.append({"policy id": policy_id, **space_lines(policy), **shape})
        return blocks

    def rearranged(self, document: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
        from rollcast.algorithms.dt.state import transformers_for

        return transformers_for(document, columns)


DESCRIPTION = DTDescription(
    name="DT",
    settings_class=DTSettings,
    algorithm_class="rollcast.algorithms.dt.algorithm:DT",
    state_class="rollcast.algorithms.dt.state:DTState",
    policy_kind="transformer",
    settings_from_data=("horizon", "target_return", "held_out_fraction"),
    rllib_translation="rollcast.rllib.files.dt:DTTranslation",
)
