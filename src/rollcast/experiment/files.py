"""Read an experiment file, apply the overrides, and make its paths absolute."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollcast import registry
from rollcast.errors import InputError, suggestion
from rollcast.rllib.files.translation import Translation, entry_of
from rollcast.settings import data, references, search, shipped, spellings, user_code, yaml_io
from rollcast.settings import overrides as overriding
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.default_run import DEFAULT_RUN
from rollcast.settings.experiment import InitFrom
from rollcast.settings.overrides import Overrides
from rollcast.settings.sections import keys_by_section
from rollcast.storage import checkpoints, trees
from rollcast.storage.formats import RUN
from rollcast.storage.locations import Location
from rollcast.storage.relocation import Relocation
from rollcast.storage.runs import find_policy


def read(file: Location, overrides: Overrides) -> dict[str, Any]:
    """Paths in the file start from its folder, and paths in overrides from the working one."""
    values, folder = yaml_io.load(file.path, str(file), notify=True), file.path.resolve().parent
    if RUN.is_in(folder):  # a run's own `experiment.yaml` or `best.yaml`
        values = Relocation(folder).settings(values)
    return read_values(values, folder, overrides)


def read_values(values: dict[str, Any], folder: Path, overrides: Overrides) -> dict[str, Any]:
    """Like `read`, for what a file in `folder` would hold."""
    overrides = {_data_path(path, value): value for path, value in overrides.items()}
    overrides.pop(("config", "input"), None)
    if (entry := entry_of(values)) is not None:
        try:
            entry_values = anchored(entry, folder)
            values = _translation_for(entry, overrides).translate(entry_values, overrides)
        except InputError as error:
            env = overrides.get(("env",), entry.get("env"))
            raise InputError("\n".join([*_env_id_errors(env), str(error)])) from None
    else:
        values = overriding.apply(anchored(values, folder), overrides)
    return anchored(values, Path.cwd())


def _translation_for(entry: dict[str, Any], overrides: Overrides) -> Translation:
    run = overrides.get(("run",), entry.get("run", entry.get("run_or_experiment", DEFAULT_RUN)))
    is_own = run in list(registry.BUILT_IN)
    description = registry.describe(run) if is_own else registry.describe_stock()
    if not description.rllib_translation:
        raise InputError(f"RLlib has no `run: {run}`. Write the file in Rollcast's layout.")
    translation: Translation = pkgutil.resolve_name(description.rllib_translation)()
    return translation


def _data_path(path: tuple[str, ...], value: object) -> tuple[str, ...]:
    """Return an override's path, with RLlib's names for the dataset turned into `data`."""
    if path[:2] == ("config", "input_config"):
        return ("data", *path[2:])
    if len(path) == 2 and path[0] == "config" and path[1] in spellings.INPUT_KEYS:
        return ("config", "input") if value in ("dataset", "sampler") else ("data", "paths")
    return path


def _with_data(values: dict[str, Any]) -> dict[str, Any]:
    """Move the dataset's settings to `data`, as a mapping, from wherever they are written."""
    values, config = dict(values), values.get("config")
    if isinstance(config, dict) and config.get("input") != "sampler":
        config = values["config"] = spellings.with_one_input(config)
        if (named := config.pop("input_config", None)) is not None:
            if values.get("data") is not None:
                raise InputError("Give the dataset in `data` or in `config`, not in both.")
            values["data"] = named
    if isinstance(values.get("data"), str | list) or search.is_space(values.get("data")):
        values["data"] = {"paths": values["data"]}
    return values


def _env_id_errors(env: object) -> list[str]:
    """Check the env id too: an old RLlib file's is often retired, and all errors show at once."""
    from rollcast.envs import families
    from rollcast.envs.sources import registered

    if not isinstance(env, str) or families.is_known(env) or "NoFrameskip" in env:
        return []  # these ids exist only once their package has been imported
    try:
        if not references.split(env)[0]:
            registered(env)
    except InputError as error:
        return [str(error)]
    return []


def anchor_tune_parts(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make absolute the files of Tune's classes, which are in `folder` or the working one."""

    def code(name: str) -> str:
        source = references.split(name)[0]
        is_here = not (folder / source).is_file() and Path(source).is_file()
        return str(references.anchor(name, Path.cwd() if is_here else folder))

    keys = ("searcher", "scheduler", "stopper", "callbacks")
    found = (pair for key in keys for pair in overriding.find(values, ("sweep", key)).items())
    return overriding.apply(values, {place: _anchor_names(part, code) for place, part in found})


def anchored(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the values with the dataset under `data`, and with paths that start from `folder`."""
    values = _with_data(values)

    def path(text: str) -> str:
        return data.anchor(text, folder)

    def code(text: str) -> str:
        return str(references.anchor(text, folder))

    def encoder(text: str) -> str:
        return text if text == "random" else path(text)

    anchors: list[tuple[tuple[str, ...], Callable[[str], str]]] = [
        (("env",), code),
        (("run",), code),
        (("init_from",), path),
        (("data", "paths"), path),
        (("wandb", "api_key_file"), path),
        (("config", "python_path"), path),
        (("config", "wrappers"), code),
        (("config", "evaluation_config", "wrappers"), code),
        (("config", "policies", "*"), code),  # a function's short form
        (("config", "multiagent", "policy_mapping_fn"), code),
    ]
    # Which algorithm it is may not be known yet, so the keys of all of them are looked at.
    for schema in (description.settings_class for description in registry.descriptions()):
        anchors += [(("config", *keys), code) for keys in schema.code_keys]
        for keys in schema.policy_keys:
            is_in_group = keys[-1] == "path"  # such a group may be written as its path alone
            anchors.append(
                (("config", *keys[:-1]), encoder) if is_in_group else (("config", *keys), path)
            )
    changes: Overrides = {}
    for keys, anchor in anchors:
        for place, found in overriding.find(values, keys).items():
            changes[place] = _anchor_names(found, anchor)
    return overriding.apply(values, changes)


def _anchor_names(value: Any, anchor: Callable[[str], str]) -> Any:
    """Anchor every name in `value`. Values of a wrong type are left for validation to report."""
    if isinstance(value, list):
        return [_anchor_names(item, anchor) for item in value]
    if isinstance(value, dict):
        named = ("name", "path", *search.LISTED)
        return {k: _anchor_names(v, anchor) if k in named else v for k, v in value.items()}
    return anchor(value) if isinstance(value, str) else value


def with_carried(
    config: dict[str, Any], source: InitFrom, schema: type[AlgorithmSettings]
) -> dict[str, Any]:
    """Fill in `config` with the settings that `init_from.carry` takes from the earlier run."""
    saved = checkpoints.read_policy(find_policy(shipped.local_path(source.path)))["trained_with"][
        "settings"
    ]
    saved = user_code.without_consent(saved, schema)
    groups = {key: [key] for key in schema.names()} | keys_by_section(schema)
    given_keys = set(map(schema.own_spelling, config))
    result = dict(config)
    for name in source.carry:
        if name not in groups:
            sections = ", ".join(keys_by_section(schema))
            raise InputError(
                f"`init_from.carry`: `{name}` is neither a setting nor a section ({sections})."
                f"{suggestion(name, groups)}"
            )
        for key in groups[name]:
            is_network = key in groups["model"] and isinstance(saved.get(key), dict)
            if is_network and key in given_keys and isinstance(config[key], dict):
                result[key] = (
                    config[key] if search.is_space(config[key]) else saved[key] | config[key]
                )
            elif key in given_keys or (key not in saved and key != name):
                continue
            elif key not in saved or trees.holds_unsaved(saved[key]):
                raise InputError(f"`init_from.carry`: {source.path} does not store `{key}`.")
            else:
                result[key] = saved[key]
    place = ("model", "custom_encoder")
    own_class = getattr(schema, "encoder_class", None)
    trusted = (overriding.get(config, place), own_class and references.name_of(own_class))
    if (named := overriding.get(result, place)) and named not in trusted:
        raise InputError(
            f"`init_from.carry` would import the encoder `{named}`. If you trust it, name it in "
            "`config.model.custom_encoder`."
        )
    return result
