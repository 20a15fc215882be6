"""Gives the categories of a saved policy the numbers of an env, in which it is to play."""

from typing import Any

from rollcast import registry
from rollcast.errors import InputError, suggestion
from rollcast.preprocessing.named_columns import (
    COLUMNS,
    Field,
    as_text,
    listed,
    plain_name,
    saved_fields,
)
from rollcast.settings import overrides as overriding
from rollcast.settings.data import DataSettings
from rollcast.settings.overrides import Overrides


def renumbered(documents: list[dict[str, Any]], overrides: Overrides) -> list[dict[str, Any]]:
    """Return saved policies as if they had learned with the `data.categories` in `overrides`."""
    for keys in overrides:
        if keys[:2] != ("data", "categories"):
            raise InputError(f"`{'.'.join(keys)}` says how to read logs, and there is no --data.")
    given = DataSettings.parse(overriding.apply({}, overrides)["data"], "data").categories
    stated = {plain_name(name): list(map(as_text, texts)) for name, texts in given.items()}
    known: list[str] = []

    def restated(field: Field, role: str) -> Field:
        if not field.categories:
            return field
        known.append(name := field.column(role))
        if (texts := stated.get(plain_name(name))) is None:
            return field
        if sorted(texts) != sorted(field.categories):
            raise InputError(
                f"`data.categories.{name}` should list each of the policy's categories once, in "
                f"the env's order. They are {listed(field.categories)}."
            )
        return field._replace(categories=texts, is_unlisted=False)

    def one(document: dict[str, Any]) -> dict[str, Any]:
        saved = {name: saved_fields(document, name) for name in document.get(COLUMNS, ())}
        columns = {
            name: {role: [restated(each, role) for each in fields] for role, fields in own.items()}
            for name, own in saved.items()
        }
        kind = document["spec"]["kind"]
        if columns == saved or not (description := registry.describe_policy(kind)).has_policy:
            return document
        return description.rearranged(document, columns) | {COLUMNS: columns}

    documents = list(map(one, documents))
    if unknown := [name for name in given if plain_name(name) not in map(plain_name, known)]:
        raise InputError(
            f"`data.categories` names `{unknown[0]}`, in which no policy that is given by its path "
            f"has categories.{suggestion(unknown[0], known)}"
        )
    return documents
