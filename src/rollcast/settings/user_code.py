"""Find the settings that name a user's code, to pin them down or to store them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rollcast.settings import data, references
from rollcast.settings.algorithm import AlgorithmSettings

CODE_KEYS = ("env", "before_learn_on_batch")
SettingsT = TypeVar("SettingsT", bound=AlgorithmSettings)


def anchored(settings: SettingsT, folders: Sequence[Path]) -> SettingsT:
    """Make the settings hold in any process. Relative paths start from the first of `folders`."""
    named: list[Any] = []

    def anchor(reference: Any) -> Any:
        named.append(reference)
        return references.anchor(reference, folders[0])

    values = _map_references(settings, anchor)
    given = [str((folders[0] / folder).resolve()) for folder in settings.python_path]
    values["python_path"] = list(dict.fromkeys(given + references.import_folders(named, folders)))
    if paths := values.get("input_config", {}).get("paths"):
        values["input_config"]["paths"] = [data.anchor(path, folders[0]) for path in paths]
    return settings.parse(values)


def storable(settings: AlgorithmSettings) -> dict[str, Any]:
    """The settings as data, with each class or function replaced by its name."""
    return _map_references(settings, lambda r: r if isinstance(r, str) else references.name_of(r))


def named_in(settings: AlgorithmSettings) -> list[str]:
    named: list[Any] = []
    _map_references(settings, named.append)
    return [reference for reference in named if isinstance(reference, str)]


def _map_references(settings: AlgorithmSettings, change: Callable[[Any], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    for key in CODE_KEYS:
        if values.get(key) is not None:
            values[key] = change(values[key])
    for wrapper in (*values["wrappers"], *(values["evaluation_config"]["wrappers"] or ())):
        wrapper["name"] = change(wrapper["name"])
    return values
