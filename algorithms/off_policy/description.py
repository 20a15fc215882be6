"""The descriptions that off-policy algorithms start from."""

import dataclasses
from typing import Any, Literal

from rollcast import metrics
from rollcast.algorithms.description import DatasetDescription, Metric, ObjectiveDescription
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.experiment import Stop


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Description(ObjectiveDescription):
    learner_metrics: tuple[str, ...] = ()
    """What its loss returns and logs."""

    def metric_keys(self, settings: Any) -> list[str]:
        own = [metrics.LEARNER + name for name in self.learner_metrics]
        return [*super().metric_keys(settings), *own]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyDescription(_Description):
    model_class: str = "rollcast.algorithms.off_policy.model:OffPolicyModel"
    source: Literal["env", "dataset", "both"] = "both"


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineDescription(_Description, DatasetDescription):
    model_class: str = "rollcast.algorithms.off_policy.offline_model:OfflineModel"
    source: Literal["env", "dataset", "both"] = "dataset"
    error_metrics: tuple[Metric, ...] = DatasetDescription.error_metrics
    settings_from_data: tuple[str, ...] = ("held_out_fraction",)

    def resolve(self, settings: Any, stop: Stop) -> AlgorithmSettings:
        from rollcast.algorithms.off_policy.offline_model import with_held_out_fraction

        super().resolve(settings, stop)
        return with_held_out_fraction(settings)
