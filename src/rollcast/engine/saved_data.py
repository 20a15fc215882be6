"""Reads other logs as a saved policy's own were read, with its columns and its categories."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rollcast.data.dataset import Dataset
from rollcast.data.training_set import Spaces, TrainingSet, choose_spaces, column_names
from rollcast.errors import InputError, notices
from rollcast.policy.policy import Policy
from rollcast.preprocessing.named_columns import COLUMNS, Field, listed, plain_name, saved_fields
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.settings import overrides as overriding
from rollcast.settings import shipped
from rollcast.settings.data import DataSettings
from rollcast.settings.overrides import Overrides
from rollcast.settings.sections import OfflineDataSettings
from rollcast.storage.formats import POLICY
from rollcast.storage.runs import find_policy

_ABOUT_ACTIONS = ("actions_in_input_normalized", "clip_actions")
_SPACES = ("observation_space", "action_space")
# These say nothing of other files, or are saved in full with the policy's columns.
_NOT_CARRIED = ("paths", "format", "log_positions", "categories", "kept_categories")


def logs_for(
    policy: Policy,
    trained_with: Mapping[str, Any],
    paths: Sequence[str],
    overrides: Overrides,
    policy_id: str | None = None,
    other_ids: Collection[str] = (),
) -> TrainingSet:
    """Return all episodes of some logs, in the spaces of a policy that was trained with these
    settings. `overrides` may change the keys of `data`, and how the logs' actions are scaled.

    `policy_id` is the logs', the policy's, or one of the `other_ids` of policies beside it.
    """
    fields = policy.columns.fields
    config = {key: trained_with[key] for key in _ABOUT_ACTIONS if key in trained_with}
    values = {"data": reading_of(trained_with, fields, paths), "config": config}
    settings = _settings(values, overrides, _ABOUT_ACTIONS)
    known = (policy.actor.spec.observation_space, policy.action_space)
    dataset = open_like(fields, settings.input_config, known, policy_id or policy.policy_ids[0])
    _check_id(policy_id, [*policy.policy_ids, *dataset.policies, *other_ids])
    return _whole(dataset, settings, choose_spaces(dataset, settings, known))


def plain_logs(
    paths: Sequence[str], overrides: Overrides, policy_id: str | None, bounds_actions: bool
) -> TrainingSet:
    """Return all episodes of some logs, in the spaces that they or the `overrides` give."""
    settings = _settings({"data": {"paths": paths}}, overrides, (*_ABOUT_ACTIONS, *_SPACES))
    dataset = _only(Dataset.open(settings.input_config), policy_id)
    _check_id(policy_id, dataset.policies)
    return _whole(dataset, settings, choose_spaces(dataset, settings, None, bounds_actions))


def _settings(
    values: dict[str, Any], overrides: Overrides, under_config: Sequence[str]
) -> OfflineDataSettings:
    for keys in overrides:
        if keys[0] != "data" and keys[:2] not in [("config", name) for name in under_config]:
            raise InputError(
                f"`{'.'.join(keys)}` does not say how to read logs. Override `data.` keys, or "
                f"under `config.`: {', '.join(under_config)}."
            )
    values = overriding.apply(values, overrides)
    return OfflineDataSettings.parse(values.get("config", {}) | {"input_config": values["data"]})


def _whole(
    dataset: Dataset, settings: OfflineDataSettings, known: dict[str, Spaces]
) -> TrainingSet:
    ((name, episodes),) = dataset.policies.items()
    return TrainingSet(episodes, settings, known[name], notices.warning, scales_actions=False)


def reading_of(
    trained_with: Mapping[str, Any], saved: Mapping[str, list[Field]], paths: Sequence[str]
) -> dict[str, Any]:
    """Return the `data` with which a policy's logs were read, for other `paths`."""
    data = {k: v for k, v in trained_with.get("input_config", {}).items() if k not in _NOT_CARRIED}
    # It may have learned from a served log, which names its columns by itself.
    named = {
        role: [field.name for field in fields]
        for role, fields in saved.items()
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


def with_saved_categories(data: dict[str, Any], path: str, has_env: bool) -> dict[str, Any]:
    """Return `data` with the categories that a saved policy knows, which the new logs may lack.

    Only those that somebody has listed count as listed, since an env will be trusted to have them.
    """
    try:
        saved = saved_fields(POLICY.read(find_policy(shipped.local_path(path)), COLUMNS), None)
    except InputError:
        return data  # loading its weights says what is wrong with it
    if not categories_in(saved):
        return data
    own = DataSettings.parse({k: data[k] for k in ("columns", "categories") if k in data}, "data")
    categories, spelt = dict(own.categories), {plain_name(name): name for name in own.categories}
    kept: dict[str, list[str]] = {}
    for role, fields in saved.items():
        named = getattr(own.columns, role) or []
        read = set(map(plain_name, [named] if isinstance(named, str) else named))
        for field in (f for f in fields if f.is_key or not read or plain_name(f.name) in read):
            name = spelt.get(plain_name(field.column(role)), field.column(role))
            if field.categories and not field.is_unlisted:
                categories[name] = [*dict.fromkeys([*categories.get(name, ()), *field.categories])]
            elif field.categories and not has_env:
                kept[name] = field.categories
    own = own.replace(categories=categories, kept_categories=kept)
    return data | {"categories": own.categories, "kept_categories": own.kept_categories}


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


def _check_id(policy_id: str | None, known: Collection[str]) -> None:
    if policy_id not in (None, DEFAULT_POLICY, *known):
        raise InputError(f"There is no policy `{policy_id}`, but {listed(sorted({*known}))}.")


def _is_usual(field: Field) -> bool:
    from rollcast.data.column_names import is_usual  # only here: trainers import no pyarrow

    return field.is_key or is_usual(field.name)
