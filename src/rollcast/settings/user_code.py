"""Find the settings that name a user's code, to pin them down or to store them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rollcast.settings import references
from rollcast.settings.on_policy import OnPolicySettings

SettingsT = TypeVar("SettingsT", bound=OnPolicySettings)


def anchored(settings: SettingsT, folders: Sequence[Path]) -> SettingsT:
    """Make the settings hold in any process. Relative paths start from the first of `folders`."""
    named: list[Any] = []

    def anchor(reference: Any) -> Any:
        named.append(reference)
        return references.anchor(reference, folders[0])

    values = _map_references(settings, anchor)
    given = [str((folders[0] / folder).resolve()) for folder in settings.python_path]
    values["python_path"] = list(dict.fromkeys(given + references.import_folders(named, folders)))
    return settings.parse(values)


def storable(settings: OnPolicySettings) -> dict[str, Any]:
    """The settings as data, with each class or function replaced by its name."""
    return _map_references(settings, lambda r: r if isinstance(r, str) else references.name_of(r))


def _map_references(settings: OnPolicySettings, change: Callable[[Any], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    values["env"] = change(values["env"])
    for wrapper in (*values["wrappers"], *(values["evaluation_config"]["wrappers"] or ())):
        wrapper["name"] = change(wrapper["name"])
    return values
