"""What shared code knows about ForwardDynamics."""

from typing import Any

from rollcast import metrics
from rollcast.algorithms.dynamics.settings import ForwardDynamicsSettings
from rollcast.engine.description import AlgorithmDescription, Lines, Metric, space_lines
from rollcast.errors import InputError
from rollcast.settings.experiment import Experiment, Stop
from rollcast.settings.overrides import Overrides

_ONE_STEP = Metric("one_step_mse", "one-step error", log_scale=True)
_K_STEP = Metric("k_step_mse", "k-step error")


class ForwardDynamicsDescription(AlgorithmDescription):
    def resolve(self, settings: ForwardDynamicsSettings, stop: Stop) -> ForwardDynamicsSettings:
        for name in stop.limits().keys() & {"episode_return", "training_return"}:
            raise InputError(f"`stop.{name}` would never be reached: a model earns no return.")
        return settings

    def why_no_update(self, settings: ForwardDynamicsSettings, env_steps: int) -> str | None:
        # The buffer also has a row for each episode's last observation.
        most = {"minimum_new_data_count": env_steps, "minimum_dataset_size": 2 * env_steps}
        unmet = (name for name, count in most.items() if getattr(settings, name) > count)
        return next((f"`{name}` is {getattr(settings, name):,}." for name in unmet), None)

    def metric_keys(self, settings: ForwardDynamicsSettings) -> list[str]:
        losses = [f"{metrics.LEARNER}{name}_loss" for name in ("obs", "action", "reward")]
        return [_ONE_STEP.key, _K_STEP.key, *losses]

    def default_metric(self, has_env: bool) -> str:
        return _ONE_STEP.key

    def learning_curve(self, experiment: Experiment) -> Metric:
        return _ONE_STEP

    def summarize_policy(self, spec: dict[str, Any]) -> list[Lines]:
        layers = "{fcnet_hiddens} around a GRU of {cell_size}".format(**spec["model"])
        encoder = "yes" if spec["has_encoder"] else "no"
        return [{"layers": layers, "encoder": encoder, **space_lines(spec["reading"] | spec)}]

    def evaluate_on_data(
        self,
        document: dict[str, Any],
        paths: list[str],
        overrides: Overrides,
        policy_id: str | None,
    ) -> dict[str, Any]:
        from rollcast.algorithms.dynamics.state import errors_on_dataset

        return errors_on_dataset(document, paths, overrides, policy_id)


DESCRIPTION = ForwardDynamicsDescription(
    name="ForwardDynamics",
    settings_class=ForwardDynamicsSettings,
    algorithm_class="rollcast.algorithms.dynamics.algorithm:ForwardDynamics",
    state_class="rollcast.algorithms.dynamics.state:ForwardDynamicsState",
    source="both",
    policy_kind="dynamics",
    error_metrics=(_ONE_STEP, _K_STEP),
)
