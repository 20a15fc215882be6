"""The descriptions that off-policy algorithms start from."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, Literal

from rollcast import metrics
from rollcast.engine.description import (
    DatasetDescription,
    MakeRecipe,
    Metric,
    ObjectiveDescription,
)
from rollcast.errors import notices
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.experiment import Experiment, Stop

if TYPE_CHECKING:
    from rollcast.engine.state import DriverState


@functools.cache
def _tell_nothing_is_scored() -> None:
    notices.warning(
        "With `offline_fraction: 1` the env is never stepped, so no policy gets a score. "
        "`config.evaluation_interval` plays episodes in it."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Description(ObjectiveDescription):
    learner_metrics: tuple[str, ...] = ()
    """What its loss returns and logs."""
    pack_class: str | None = "rollcast.algorithms.off_policy.pack:OffPolicyPack"

    def metric_keys(self, settings: Any) -> list[str]:
        own = [metrics.LEARNER + name for name in self.learner_metrics]
        return [*super().metric_keys(settings), *own]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyDescription(_Description):
    state_class: str = "rollcast.algorithms.off_policy.state:OffPolicyState"
    source: Literal["env", "dataset", "both"] = "both"
    settings_from_data: tuple[str, ...] = (
        *("min_sample_timesteps_per_iteration", "num_steps_sampled_before_learning_starts"),
        *("target_network_update_freq", "rollout_fragment_length", "updates_per_env_step"),
        *("epsilon", "replay_buffer_config"),
    )
    """Their defaults follow the number of envs, which a sweep may search."""

    def why_no_update(self, settings: Any, env_steps: int) -> str | None:
        if settings.updates_after(env_steps):
            return None
        start = settings.num_steps_sampled_before_learning_starts
        if env_steps <= start:
            return f"`num_steps_sampled_before_learning_starts` is {start:,}."
        if env_steps <= settings.num_envs:
            return f"Each of the {settings.num_envs:,} envs first takes a step."
        return f"`updates_per_env_step` is {settings.updates_per_env_step:g}."

    def _from_data_alone(self) -> "OfflineDescription":
        """Describe the same loss as it learns with `offline_fraction: 1`."""
        names = ("name", "settings_class", "algorithm_class", "objective_class", "learner_metrics")
        return OfflineDescription(**{name: getattr(self, name) for name in names})

    def build_state(self, settings: Any, make_recipe: MakeRecipe) -> "DriverState":
        if settings.samples:
            return super().build_state(settings, make_recipe)
        return self._from_data_alone().build_state(settings, make_recipe)

    def resolve(self, settings: Any, stop: Stop) -> AlgorithmSettings:
        if settings.samples:
            return super().resolve(settings, stop)
        if not settings.evaluates:
            _tell_nothing_is_scored()
        return self._from_data_alone().resolve(settings, stop)

    def learning_curve(self, experiment: Experiment) -> Metric:
        if experiment.config.get("offline_fraction") == 1:
            return self._from_data_alone().learning_curve(experiment)
        return super().learning_curve(experiment)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineDescription(_Description, DatasetDescription):
    state_class: str = "rollcast.algorithms.off_policy.offline_state:OfflineState"
    source: Literal["env", "dataset", "both"] = "dataset"
    error_metrics: tuple[Metric, ...] = DatasetDescription.error_metrics
    settings_from_data: tuple[str, ...] = ("held_out_fraction",)

    def resolve(self, settings: Any, stop: Stop) -> AlgorithmSettings:
        from rollcast.algorithms.off_policy.offline_state import with_held_out_fraction

        super().resolve(settings, stop)
        return with_held_out_fraction(settings)
