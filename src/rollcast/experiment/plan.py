"""From an experiment file and overrides to settings with nothing left open."""

import dataclasses
from pathlib import Path
from typing import Any

from rollcast.errors import InputError, suggestion
from rollcast.experiment import registry
from rollcast.settings import overrides as overriding
from rollcast.settings import references, spellings, user_code, yaml_io
from rollcast.settings.experiment import Experiment, InitFrom
from rollcast.settings.on_policy import OnPolicySettings
from rollcast.settings.overrides import Overrides
from rollcast.settings.sections import keys_by_section
from rollcast.storage import trees
from rollcast.storage.formats import POLICY
from rollcast.storage.runs import find_policy


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Experiment
    settings: OnPolicySettings

    @property
    def initial_weights(self) -> Path | None:
        return Path(self.experiment.init_from.path) if self.experiment.init_from else None

    def as_dict(self) -> dict[str, Any]:
        """In the layout of an experiment file."""
        config = self.settings.as_dict()
        values = {**self.experiment.as_dict(), "env": config.pop("env"), "config": config}
        return {**values, "stop": self.experiment.stop.limits()}

    def as_yaml(self) -> str:
        return yaml_io.dumps(self.as_dict())


def load(file: Path, overrides: Overrides) -> Plan:
    """Paths in the file start from its folder, and paths in overrides from the working one."""
    here, there = Path.cwd(), file.resolve().parent
    values = overriding.apply(_anchored(yaml_io.load(file), there), overrides)
    return resolve(_anchored(values, here), [there, here])


def resolve(values: dict[str, Any], folders: list[Path]) -> Plan:
    """Validate, and fill in what the experiment leaves to the run. `folders` may hold its code."""
    if "stop" not in values and values.keys() <= set(Experiment.names()):
        raise InputError("`stop` is required, such as `stop: {env_steps: 100_000}`.")
    experiment = Experiment.parse(values)
    if "env" in experiment.config:
        raise InputError("`env` belongs at the top of the experiment, not under `config`.")
    saved_path = experiment.config.get("python_path")
    saved_path = [str(folder) for folder in saved_path] if isinstance(saved_path, list) else []
    algorithm_path = references.import_folders([experiment.run], folders)
    schema = registry.settings_class(experiment.run, saved_path + algorithm_path)

    config = dict(experiment.config)
    if experiment.env is not None:
        config["env"] = experiment.env
    if experiment.init_from and experiment.init_from.carry:
        config = _with_carried(config, experiment.init_from, schema)
        experiment = experiment.replace(init_from=experiment.init_from.path)
    settings = schema.parse(config, "config").resolved(experiment.stop.env_steps)
    settings = settings.replace(python_path=settings.python_path + algorithm_path)
    return Plan(experiment, user_code.anchored(settings, folders))


def _anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute. What has the wrong type passes, for validation to report."""

    def path(value: Any) -> Any:
        return (
            str((folder / Path(value).expanduser()).resolve()) if isinstance(value, str) else value
        )

    def code(value: Any) -> Any:
        if isinstance(value, dict) and "name" in value:
            return {**value, "name": code(value["name"])}
        return references.anchor(value, folder)

    changes: Overrides = {}
    for keys, anchor in (
        (("env",), code),
        (("run",), code),
        (("init_from",), path),
        (("init_from", "path"), path),
        (("config", "python_path"), path),
        (("config", "wrappers"), code),
        (("config", "evaluation_config", "wrappers"), code),
    ):
        found = overriding.get(values, keys)
        if isinstance(found, str | list):
            changes[keys] = list(map(anchor, found)) if isinstance(found, list) else anchor(found)
    return overriding.apply(values, changes)


def _with_carried(
    config: dict[str, Any], source: InitFrom, schema: type[OnPolicySettings]
) -> dict[str, Any]:
    saved = POLICY.read(find_policy(Path(source.path)))["trained_with"]["settings"]
    groups = {key: [key] for key in schema.names()} | keys_by_section(schema)
    own = {spelling for key in config for spelling in (key, *spellings.other_spellings(key))}
    result = dict(config)
    for name in source.carry:
        if name not in groups:
            sections = ", ".join(keys_by_section(schema))
            raise InputError(
                f"`init_from.carry`: `{name}` is neither a setting nor a section ({sections})."
                f"{suggestion(name, groups)}"
            )
        for key in groups[name]:
            if key not in saved or trees.holds_unsaved(saved[key]):
                if key not in own and (key in saved or key == name):
                    raise InputError(f"`init_from.carry`: {source.path} does not store `{key}`.")
            elif key not in own:
                result[key] = saved[key]
            elif key == "model" and isinstance(config[key], dict):
                result[key] = {**saved[key], **config[key]}
    return result
