"""Read a study's `methods` and `envs`, and apply the command line's overrides to them."""

from pathlib import Path
from typing import Any

from rollcast import registry
from rollcast.errors import InputError, notices, prefixed
from rollcast.experiment import files
from rollcast.settings import overrides as overriding
from rollcast.settings import references, search, study
from rollcast.settings.default_run import DEFAULT_RUN
from rollcast.settings.experiment import STUDY_VERSION, Experiment
from rollcast.settings.overrides import Overrides
from rollcast.settings.study import Values

_WHOLE_STUDY = [*study.OF_ALL_CELLS, ("methods",), ("sweep", "callbacks")]


def read(
    values: Values, folder: Path, overrides: Overrides, is_resumed: bool = False
) -> Values | None:
    """Return the study with each entry laid out like an experiment, or None if it is no study.

    `values` are from a file in `folder`, and have had all overrides but those of the entries.
    """
    named = {keys: value for keys, value in overrides.items() if keys[0] in study.KEYS}
    if not named and all(values.get(key) is None for key in study.KEYS):
        return None
    base = files.anchor_tune_parts({k: v for k, v in values.items() if k not in study.KEYS}, folder)
    groups = {key: _entries(key, values.get(key), folder) for key in study.KEYS}
    for keys in overrides.keys() - named.keys():
        _take_out(groups, keys)
    if not groups["envs"] and search.is_space(base.get("env")):
        groups["envs"] = _entries("envs", next(search.find(base.pop("env"))).extremes(), folder)
    for keys, value in named.items():
        key = keys[0]
        if key == "envs" and not groups[key] and (env := base.pop("env", None)) and is_resumed:
            groups[key] = {env: {}}  # the trials so far get a name
        if key == "methods" and not groups[key] and is_resumed:
            groups[key] = {references.split(base.get("run", DEFAULT_RUN))[1]: {}}
        groups[key] = _overridden(key, groups[key], keys[1:], value)
    if groups["envs"] and base.get("env") is not None:
        raise InputError(
            "`envs` takes the place of `env`, so give only one. For variants of one env, name it "
            "in each: `envs: {easy: {env: ..., config.env_config.size: 4}}`."
        )
    for name, entry in groups["methods"].items():
        if name in registry.BUILT_IN and base.get("run", DEFAULT_RUN) in list(registry.BUILT_IN):
            entry.setdefault("run", name)  # or `DQN: {}` would train PPO under that name
        for env in entry.get("envs", ()):
            if env not in groups["envs"]:
                raise InputError(f"Method `{name}` has overrides for `{env}`, which `envs` lacks.")
    groups = {key: entries for key, entries in groups.items() if entries}
    if not groups:
        return None
    base["stop"] = {} if base.get("stop") is None else base["stop"]  # the entries may bring it
    Experiment.parse(base | {"env": None})
    return {"format_version": STUDY_VERSION, **groups} | base | {"format_version": STUDY_VERSION}


def _entries(key: str, given: Any, folder: Path, is_inner: bool = False) -> dict[str, Values]:
    """`is_inner` is for the `envs` of a method, which only add to the study's."""
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        given = dict.fromkeys(given)
    if not isinstance(given, dict | None):
        raise InputError(f"`{key}` should map names to overrides, or list names, not {given!r}.")
    entries = {}
    for name, entry in (given or {}).items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InputError(f"`{key}`: a name is one line of text, not {name!r}. Add quotes.")
        with prefixed(f"In `{name}` under `{key}`:"):
            entries[name] = own = _entry(key, entry, folder)
        if key == "envs" and not is_inner and (env := references.anchor(name, folder)) != name:
            own.setdefault("env", env)
    return entries


def _entry(key: str, given: Any, folder: Path) -> Values:
    if not isinstance(given, dict | None):
        example = "run" if key == "methods" else "env"
        raise InputError(f"give overrides, such as `{{{example}: ...}}`, and not {given!r}.")
    entry: Values = {}
    for keys, value in _by_keys(given or {}).items():
        if keys[0] == "envs" and key == "methods":
            entry["envs"] = _overridden("envs", entry.get("envs", {}), keys[1:], value, folder)
        else:
            entry = study.merged(entry, overriding.apply({}, {keys: value}))
    for keys in _WHOLE_STUDY + [("envs",)] * (key == "envs"):
        if overriding.get(entry, keys) is not None:
            raise InputError(f"`{'.'.join(keys)}` is for the whole study. Put it at the top.")
    for name in entry:
        Experiment.check_has([name])
    if search.is_space(entry.get("env")):
        raise InputError("`env` cannot be searched here. List the envs under `envs`.")
    if (seed := overriding.get(entry, ("config", "seed"))) is not None and "seeds" not in entry:
        entry["seeds"] = [seed]
        del entry["config"]["seed"]
    return files.anchor_tune_parts(files.anchored(entry, folder), folder)


def _by_keys(entry: Values) -> Overrides:
    """Split the dotted keys of an entry and of its sections. Deeper ones may be the user's own."""
    found: Overrides = {}
    for key, value in entry.items():
        keys = tuple(str(key).split("."))
        if keys in (("config",), ("sweep",), ("stop",), ("checkpoint",)) and value is None:
            continue  # an empty heading
        if keys in (("config",), ("sweep",)) and study.is_group(value):
            found |= {(*keys, *str(name).split(".")): own for name, own in value.items()}
        else:
            found[keys] = value
    return found


def _overridden(
    key: str,
    entries: dict[str, Values],
    keys: tuple[str, ...],
    value: Any,
    of_method: Path | None = None,
) -> dict[str, Values]:
    """Apply the override of `key.keys`. For a method's own `envs`, give its file's folder."""
    folder = of_method or Path.cwd()
    if not keys:
        return _entries(key, value, folder, is_inner=bool(of_method))
    name, inner = _split_name(keys, entries)
    if value is None and not inner and name in entries:
        return {other: entry for other, entry in entries.items() if other != name}
    given = {".".join(inner): value} if inner else value
    new = _entries(key, {name: given}, folder, is_inner=bool(of_method))[name]
    if name in entries and inner[:1] not in ((), ("env",)):
        new.pop("env", None)  # its name starts from the file's folder, and not from this one
    return entries | {name: study.merged(entries.get(name, {}), new)}


def _split_name(keys: tuple[str, ...], entries: dict[str, Values]) -> tuple[str, tuple[str, ...]]:
    """A name may hold dots. A new one ends where one of an experiment's keys begins."""
    ends = range(1, len(keys) + 1)
    known = [end for end in ends if ".".join(keys[:end]) in entries]
    natural = [end for end in ends if end == len(keys) or keys[end] in Experiment.names()]
    # After `lr0` has been named, `lr0.5` is still a new name, but `lr0.confg.lr` is a typo.
    mistyped = [end for end in known if end < len(keys) and keys[end].isidentifier()]
    end = next((each for each in reversed(known) if each in natural), [*mistyped, *natural][0])
    return ".".join(keys[:end]), keys[end:]


def _take_out(groups: dict[str, dict[str, Values]], keys: tuple[str, ...]) -> None:
    """Let an override of the whole study win over the entries that set its key."""
    keys = keys[:-1] if keys[-1] in search.KINDS else keys
    names = []
    for name, entry in (pair for entries in groups.values() for pair in entries.items()):
        for own in (entry, *entry.get("envs", {}).values()):
            parent = overriding.get(own, keys[:-1])
            if study.is_group(parent) and keys[-1] in parent:
                del parent[keys[-1]]
                names.append(f"`{name}`")
    if names:
        listed = ", ".join(dict.fromkeys(names))
        notices.warning("The override of `%s` replaces that of %s.", ".".join(keys), listed)
