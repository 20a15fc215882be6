"""Which section each of an algorithm's keys belongs to."""

from rollcast.settings import sections
from rollcast.settings.base import Settings
from rollcast.settings.tasks import TaskMixSettings

_SECTIONS: list[tuple[str, type[Settings]]] = [
    ("environment", sections.EnvironmentSettings),
    ("curriculum", TaskMixSettings),
    ("offline_data", sections.OfflineDataSettings),
    ("preprocessing", sections.ObservationSettings),
    ("preprocessing", sections.PreprocessingSettings),
    ("env_runners", sections.RunnerSettings),
    ("learners", sections.LearnerSettings),
    ("resources", sections.ResourceSettings),
    ("evaluation", sections.EvaluationSettings),
    ("reporting", sections.ReportingSettings),
    ("debugging", sections.DebuggingSettings),
    ("model", sections.NetworkSettings),
]


def keys_by_section(schema: type[Settings]) -> dict[str, list[str]]:
    """Group an algorithm's keys. What no shared section holds belongs to `training`."""
    shared = {name: group.names() for name, group in _SECTIONS if issubclass(schema, group)}
    for name, keys in getattr(schema, "own_sections", {}).items():
        shared[name] = shared.get(name, []) + keys
    taken = {key for keys in shared.values() for key in keys}
    return {**shared, "training": [key for key in schema.names() if key not in taken]}


def keys_that_can_change(schema: type[Settings]) -> list[str]:
    """Return the keys that can change mid-run: they affect no network, env, dataset or worker."""
    return [*keys_by_section(schema)["training"], "reward_scale", "clip_rewards"]
