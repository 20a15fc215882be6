"""One trial's experiment, with nothing left open."""

import dataclasses
from pathlib import Path
from typing import Any

from rollcast.errors import InputError
from rollcast.experiment import registry
from rollcast.settings import overrides as overriding
from rollcast.settings import references, spellings, user_code
from rollcast.settings.experiment import Experiment
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.sections import keys_that_can_change


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    phases: list[tuple[int, OnPolicySettings]]
    """The settings from each env step on. Without `changes` there is one phase."""

    @classmethod
    def resolve(cls, values: dict[str, Any], folders: list[Path]) -> "Plan":
        """Validate, and fill in what is left to the run. `folders` may hold the user's code."""
        experiment = Experiment.parse(values)
        schema, algorithm_path = schema_of(experiment, folders)
        config = {**experiment.config, "env": experiment.env}
        length = experiment.stop.env_steps
        settings = schema.parse(config, "config").resolved(length)
        settings = settings.replace(python_path=settings.python_path + algorithm_path)
        phases = [(0, user_code.anchored(settings, folders))]

        changes = []
        for index, change in enumerate(experiment.changes):
            where, before = f"changes.{index}.config", phases[-1][1]
            for key in change.config:
                check_can_change(key, schema, f"{where}.{key}")
            given: overriding.Overrides = {("config", k): v for k, v in change.config.items()}
            config = overriding.apply({"config": before.as_dict()}, given)["config"]
            phases.append((change.env_steps, schema.parse(config, where).resolved(length)))
            after = phases[-1][1].as_dict()
            resolved = {own: after[own] for own in map(spellings.own_spelling, change.config)}
            changes.append(change.replace(config=resolved))
        return cls(experiment.model_copy(update={"changes": changes}), phases)

    @property
    def settings(self) -> OnPolicySettings:
        return self.phases[0][1]

    def settings_at(self, env_steps: int) -> OnPolicySettings:
        return next(settings for start, settings in reversed(self.phases) if start <= env_steps)

    @property
    def initial_weights(self) -> Path | None:
        return Path(self.experiment.init_from.path) if self.experiment.init_from else None

    def as_dict(self) -> dict[str, Any]:
        """In the layout of an experiment file."""
        config = self.settings.as_dict()
        values = {**self.experiment.as_dict(), "env": config.pop("env"), "config": config}
        values = {key: value for key, value in values.items() if value not in (None, [])}
        return {**values, "stop": self.experiment.stop.limits()}


def schema_of(
    experiment: Experiment, folders: list[Path]
) -> tuple[type[OnPolicySettings], list[str]]:
    """The settings class of the experiment's algorithm, and the folders its module needs."""
    given = experiment.config.get("python_path")
    given = [str(folder) for folder in given] if isinstance(given, list) else []
    found = references.import_folders([experiment.run], folders)
    return registry.settings_class(experiment.run, given + found), found


def check_can_change(key: str, schema: type[OnPolicySettings], name: str) -> None:
    key = spellings.own_spelling(key)
    if key in schema.names() and key not in keys_that_can_change(schema):
        raise InputError(
            f"`{name}` cannot change in the middle of a run. Only the `training` settings, "
            "`reward_scale` and `clip_rewards` can."
        )
