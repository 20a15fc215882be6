"""The description that every on-policy algorithm starts from."""

import dataclasses
from typing import Any

from rollcast import metrics
from rollcast.engine.description import Metric, ObjectiveDescription
from rollcast.settings.experiment import Experiment, Stop


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyDescription(ObjectiveDescription):
    state_class: str = "rollcast.algorithms.on_policy.state:build_state"
    pack_class: str | None = "rollcast.algorithms.on_policy.pack:OnPolicyPack"

    def metric_keys(self, settings: Any) -> list[str]:
        own = [f"{metrics.LEARNER}vf_explained_var"]
        if settings.self_play:
            own += [f"evaluation/env_runners/{name}" for name in metrics.MATCH_RATES]
            own += [metrics.ELO, *(f"{metrics.SELF_PLAY}/{name}" for name in metrics.MATCH_RATES)]
        return [*super().metric_keys(settings), *own]

    def may_report(self, key: str) -> bool:
        return super().may_report(key) or metrics.is_by_agent(key)

    def resolve(self, settings: Any, stop: Stop) -> Any:
        if not any(policy.init_from for policy in settings.policies.values()):
            return settings
        from rollcast.engine.saved_networks import with_saved_architectures

        return with_saved_architectures(settings)

    def learning_curve(self, experiment: Experiment) -> Metric:
        if experiment.config.get("self_play"):
            return Metric(metrics.EVALUATION_RETURN, "return against the evaluation opponent")
        return super().learning_curve(experiment)
