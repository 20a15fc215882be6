"""What shared code knows about the Decision Transformer."""

from typing import Any

from rollcast import metrics
from rollcast.algorithms.description import AlgorithmDescription, Lines, Metric, space_lines
from rollcast.algorithms.dt.settings import DTSettings
from rollcast.errors import InputError
from rollcast.formatting import number
from rollcast.settings.experiment import Experiment, Stop

_HELD_OUT = Metric(metrics.HELD_OUT_LOSS, "held-out loss", "a `config.held_out_fraction` above 0")


class DTDescription(AlgorithmDescription):
    def resolve(self, settings: DTSettings, stop: Stop) -> DTSettings:
        from rollcast.algorithms.dt.model import with_defaults_from_data

        if stop.training_return is not None:
            raise InputError(
                "`stop.training_return` would never be reached: DT plays no episodes to learn."
            )
        if stop.episode_return is not None and not settings.evaluation_interval:
            raise InputError(
                "`stop.episode_return` needs an `env` and `config.evaluation_interval`."
            )
        return with_defaults_from_data(settings)

    def metric_keys(self, settings: DTSettings) -> list[str]:
        keys = [_HELD_OUT.key] if settings.held_out_fraction else []
        if settings.loss_coef_actions:
            keys.append(f"{metrics.LEARNER}actions_loss")
        return keys

    def default_metric(self, has_env: bool) -> str | None:
        return None if has_env else _HELD_OUT.key

    def learning_curve(self, experiment: Experiment) -> Metric:
        if experiment.config.get("evaluation_interval"):
            return Metric(metrics.EVALUATION_RETURN, "evaluation return")
        if experiment.config.get("held_out_fraction"):
            return _HELD_OUT
        return Metric(f"{metrics.LEARNER}total_loss", "training loss")

    def summarize_policy(self, spec: dict[str, Any]) -> list[Lines]:
        layers = "{num_layers} of width {embed_dim}, over {max_seq_len} steps"
        blocks: list[Lines] = [{}]  # the policies have nothing in common to print
        for policy_id, policy in spec["policies"].items():
            shape = {"layers": layers.format(**policy), "target": number(policy["target_return"])}
            blocks.append({"policy id": policy_id, **space_lines(policy), **shape})
        return blocks


DESCRIPTION = DTDescription(
    name="DT",
    settings_class=DTSettings,
    algorithm_class="rollcast.algorithms.dt.algorithm:DT",
    model_class="rollcast.algorithms.dt.model:DTModel",
    source="dataset",
    policy_kind="transformer",
    policy_class="rollcast.algorithms.dt.policy:DTPolicy",
    evaluation_envs=32,
    error_metrics=(_HELD_OUT,),
    settings_from_data=("horizon", "target_return", "held_out_fraction"),
    rllib_translation="rollcast.algorithms.dt.settings:DTTranslation",
)
