"""Reads other logs as a saved policy's own were read, with its columns and its categories."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet, choose_spaces, column_names
from rollcast.errors import InputError, notices
from rollcast.policy.documents import network_in
from rollcast.preprocessing import spaces
from rollcast.preprocessing.named_columns import COLUMNS, Field, listed, plain_name, saved_fields
from rollcast.settings import overrides as overriding
from rollcast.settings import shipped
from rollcast.settings.data import DataSettings
from rollcast.settings.overrides import Overrides
from rollcast.settings.sections import OfflineDataSettings
from rollcast.storage.formats import POLICY
from rollcast.storage.runs import find_policy

_ABOUT_ACTIONS = ("actions_in_input_normalized", "clip_actions")
# These say nothing of other files, or are saved in full with the policy's columns.
_NOT_CARRIED = ("paths", "format", "log_positions", "categories")


def logs_for(
    document: dict[str, Any],
    paths: str | Sequence[str],
    overrides: Overrides | None = None,
    policy_id: str | None = None,
    scales_actions: bool = False,
) -> TrainingSet:
    """Return all episodes of some logs, in the spaces of the policy that `document` holds.

    `overrides` may change the keys of `data`, and how the logs' actions are scaled and clipped.
    """
    for keys in overrides or ():
        if keys[0] != "data" and keys not in [("config", name) for name in _ABOUT_ACTIONS]:
            raise InputError(
                f"`{'.'.join(keys)}` does not say how to read logs. Override `data.` keys, or "
                f"under `config.`: {', '.join(_ABOUT_ACTIONS)}."
            )
    saved = document["trained_with"]["settings"]
    values = {
        "data": reading_of(document, paths, policy_id),
        "config": {key: saved[key] for key in _ABOUT_ACTIONS if key in saved},
    }
    values = overriding.apply(values, overrides or {})
    settings = OfflineDataSettings.parse(values["config"] | {"input_config": values["data"]})
    spec = document["spec"]
    by_id = spec.get("policies")
    if by_id and policy_id is None and len(by_id) == 1:
        (policy_id,) = by_id
    own = (
        by_id[policy_id]
        if by_id and policy_id in by_id
        else network_in(document, policy_id)["spec"]
    )
    if "observation_space" not in own:
        raise InputError(f"Choose one of the policies {', '.join(by_id)} with `policy_id`.")
    known = (spaces.build(own["observation_space"]), spaces.build(own["action_space"]))
    dataset = open_like(saved_fields(document, policy_id), settings.input_config, known, policy_id)
    (chosen,), (episodes,) = (
        choose_spaces(dataset, settings, known).values(),
        dataset.policies.values(),
    )
    return TrainingSet(episodes, settings, chosen, notices.warning, scales_actions)


def reading_of(
    document: dict[str, Any], paths: str | Sequence[str], policy_id: str | None
) -> dict[str, Any]:
    """Return the `data` with which a saved policy's logs were read, for other `paths`."""
    saved = document["trained_with"]["settings"].get("input_config", {})
    data = {key: value for key, value in saved.items() if key not in _NOT_CARRIED}
    # It may have learned from a served log, which names its columns by itself.
    named = {
        role: [field.name for field in fields]
        for role, fields in saved_fields(document, policy_id).items()
        if not (data.get("columns", {}).get(role) or any(map(_is_usual, fields)))
    }
    return data | {"paths": paths, "columns": data.get("columns", {}) | named}


def open_like(
    saved: Mapping[str, list[Field]], data: DataSettings, known: Spaces, policy_id: str | None
) -> Dataset:
    """Open one policy's rows, with the `saved` columns in their order and their categories."""
    data = data.replace(categories=data.categories | categories_in(saved))
    dataset = _only(Dataset.open(data), policy_id)
    ((name, episodes),) = dataset.policies.items()
    for column, (text, place) in episodes.summary.unlisted.items():
        texts = {plain_name(k): v for k, v in data.categories.items()}.get(plain_name(column))
        had = f"Its categories are {listed(texts)}" if texts else "It had numbers there"
        raise InputError(f"{place}: `{column}` is {text!r}, which the policy never saw. {had}.")
    moved = {}
    for role, fields in column_names(episodes.summary, known).items():
        by_name = {plain_name(field.name): field.name for field in fields}
        wanted = [plain_name(field.name) for field in saved.get(role, ())]
        if wanted != list(by_name) and sorted(wanted) == sorted(by_name):
            moved[role] = [by_name[each] for each in wanted]
        elif wanted != list(by_name) and len(wanted) > 1 and len(fields) > 1:
            notices.warning(
                f"The policy's `{role}` was read from {listed([f.name for f in saved[role]])}, and "
                f"here it is from {listed(list(by_name.values()))}. They are matched in order."
            )
    if moved:
        data = data.replace(columns=data.columns.replace(**moved))
        return _only(Dataset.open(data, quietly=True), name)
    return dataset


def with_saved_categories(data: dict[str, Any], path: str) -> dict[str, Any]:
    """Return `data` with the categories that a saved policy knows, which the new logs may lack."""
    try:
        saved = saved_fields(POLICY.read(find_policy(shipped.local_path(path)), COLUMNS), None)
    except InputError:
        return data  # loading its weights says what is wrong with it
    if not categories_in(saved):
        return data
    own = DataSettings.parse({k: data[k] for k in ("columns", "categories") if k in data}, "data")
    categories, spelt = dict(own.categories), {plain_name(name): name for name in own.categories}
    for role, fields in saved.items():
        named = getattr(own.columns, role) or []
        read = set(map(plain_name, [named] if isinstance(named, str) else named))
        kept = [f for f in fields if f.is_key or not read or plain_name(f.name) in read]
        for column, texts in categories_in({role: kept}).items():
            name = spelt.get(plain_name(column), column)
            categories[name] = list(dict.fromkeys([*categories.get(name, ()), *texts]))
    return data | {"categories": own.replace(categories=categories).categories}


def categories_in(saved: Mapping[str, list[Field]]) -> dict[str, list[str]]:
    """Return the vocabularies of a saved policy's columns, as `data.categories` takes them."""
    return {
        f.column(role): f.categories for role, own in saved.items() for f in own if f.categories
    }


def _only(dataset: Dataset, policy_id: str | None) -> Dataset:
    names = list(dataset.policies)
    if len(names) > 1 and policy_id not in names:
        raise InputError(
            f"The logs have the policies {', '.join(names)}. Choose one with `policy_id`, or set "
            "`data.columns.policy_id` to false."
        )
    name = policy_id if policy_id in names else names[0]
    return Dataset({name: dataset.policies[name]}, dataset.formats, dataset.files)


def _is_usual(field: Field) -> bool:
    from rollcast.data.columns import is_usual  # only here, so that trainers import without pyarrow

    return field.is_key or is_usual(field.name)
