"""Find the settings that name a user's code or policies, to pin them down or to store them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rollcast.settings import data, references
from rollcast.settings.algorithm import AlgorithmSettings
from rollcast.settings.overrides import apply, get

Place = tuple[str, ...]
CODE_PLACES = (("env",), ("before_learn_on_batch",), ("model", "custom_encoder"))
CONSENT_PLACES = (
    ("allow_code",),
    ("encoder", "allow_code"),
    ("curiosity", "encoder", "allow_code"),
)
POLICY_PLACES = (("acting_policy",), ("encoder", "path"), ("curiosity", "encoder", "path"))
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
    for place, path in _at(values, POLICY_PLACES).items():
        get(values, place[:-1])[place[-1]] = data.anchor(path, folders[0])
    return settings.parse(values)


def storable(settings: AlgorithmSettings) -> dict[str, Any]:
    """The settings as data, with each class or function replaced by its name."""
    return _map_references(settings, lambda r: r if isinstance(r, str) else references.name_of(r))


def named_in(settings: AlgorithmSettings) -> list[str]:
    named: list[Any] = []
    _map_references(settings, named.append)
    return [reference for reference in named if isinstance(reference, str)]


def policies_in(settings: AlgorithmSettings) -> list[str]:
    """The paths of the saved policies that the settings build on."""
    return list(_at(settings.as_dict(), POLICY_PLACES).values())


def without_consent(values: dict[str, Any]) -> dict[str, Any]:
    """Stored settings cannot allow, on a new caller's behalf, the code that they name."""
    return apply(
        values, {place: False for place, given in _at(values, CONSENT_PLACES).items() if given}
    )


def _at(values: dict[str, Any], places: Sequence[Place]) -> dict[Place, Any]:
    return {place: found for place in places if (found := get(values, place)) is not None}


def _map_references(settings: AlgorithmSettings, change: Callable[[Any], Any]) -> dict[str, Any]:
    values = settings.as_dict()
    for place, reference in _at(values, CODE_PLACES).items():
        get(values, place[:-1])[place[-1]] = change(reference)
    for wrapper in (*values["wrappers"], *(values["evaluation_config"]["wrappers"] or ())):
        wrapper["name"] = change(wrapper["name"])
    return values
