"""Which section each of an algorithm's keys belongs to."""

from rollcast.algorithms.dt.settings import TransformerSettings
from rollcast.algorithms.dynamics.model_settings import DynamicsModelSettings
from rollcast.algorithms.dynamics.settings import DynamicsSourceSettings
from rollcast.settings import sections
from rollcast.settings.base import Settings
from rollcast.settings.tasks import TaskMixSettings

_SECTIONS: list[tuple[str, type[Settings]]] = [
    ("environment", sections.EnvironmentSettings),
    ("curriculum", TaskMixSettings),
    ("offline_data", sections.OfflineDataSettings),
    ("source", DynamicsSourceSettings),
    ("preprocessing", sections.ObservationSettings),
    ("preprocessing", sections.PreprocessingSettings),
    ("env_runners", sections.RunnerSettings),
    ("learners", sections.LearnerSettings),
    ("resources", sections.ResourceSettings),
    ("evaluation", sections.EvaluationSettings),
    ("reporting", sections.ReportingSettings),
    ("debugging", sections.DebuggingSettings),
    ("model", sections.NetworkSettings),
    ("model", TransformerSettings),
    ("model", DynamicsModelSettings),
]


def keys_by_section(schema: type[Settings]) -> dict[str, list[str]]:
    """Group an algorithm's keys. What no shared section holds belongs to `training`."""
    shared = {name: group.names() for name, group in _SECTIONS if issubclass(schema, group)}
    if "target_return" in schema.names():
        shared["evaluation"].append("target_return")
    taken = {key for keys in shared.values() for key in keys}
    return {**shared, "training": [key for key in schema.names() if key not in taken]}


def keys_that_can_change(schema: type[Settings]) -> list[str]:
    """Those that leave the weights, the envs, the data and the workers as they are."""
    return [*keys_by_section(schema)["training"], "reward_scale", "clip_rewards"]
