"""Converts between a row of a log, with its names and texts, and what a space holds."""

import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError, suggestion
from rollcast.preprocessing.action_spaces import nest
from rollcast.preprocessing.observations import flattener, leaves, part_at
from rollcast.preprocessing.spaces import Array, Space, as_array

COLUMNS = "columns"  # in a saved policy: by policy id, the `Field`s of `obs` and of `action`
ROLES = ("obs", "action")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "faux", "falso"), 0),
}
_MOST_SHOWN = 12


class Field(NamedTuple):
    """One column of an observation or an action."""

    name: str
    size: int
    """How many entries of the space it fills."""
    categories: list[str] | None = None
    """Its texts. The space holds an index into them."""
    is_key: bool = False
    """Whether the name is a key inside a column, as `stock` is in `obs.stock`."""
    is_unlisted: bool = False
    """Whether nobody has listed its categories, so that an env may number them otherwise."""

    def column(self, role: str) -> str:
        """Return its name in `data.categories`."""
        return f"{role}.{self.name}" if self.is_key else self.name


class Columns:
    """The columns of one role, in the order of its space's entries.

    Without any it is false, and converts nothing.
    """

    def __init__(self, role: str, space: Space, fields: Iterable[Sequence[Any]] = ()) -> None:
        self._noun, self.space = "observation" if role == "obs" else role, space
        self.fields = [Field(*each) for each in fields]
        self._leaves = leaves(space)
        sizes = [math.prod(leaf.shape or ()) for leaf in self._leaves.values()]
        if sum(sizes) != sum(field.size for field in self.fields):
            self.fields = []  # the data held the entries one-hot encoded
        self._stops = np.cumsum(sizes).tolist()
        self.names = [field.name for field in self.fields]
        self.categories = {f.name: f.categories for f in self.fields if f.categories}
        self._indices = {
            name: {text: index for index, text in enumerate(texts)}
            for name, texts in self.categories.items()
        }
        self._unread: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.fields)

    def within(self, part: Space) -> "Columns":
        """Return the columns of some keys of a Dict. The others may be given, and are not read."""
        own = leaves(part)
        if not self or own.keys() == self._leaves.keys():
            return self
        by_name = dict(zip(self.names, self.fields, strict=True))
        names = [".".join(map(str, place)) for place in own]
        columns = Columns("obs", part, [by_name[name] for name in names if name in by_name])
        columns._unread = by_name.keys() - names
        return columns

    def to_space(self, value: Any) -> Any:
        """Take a dict by name, a list in order, or one column's text. Others stay as they are."""
        if not self.fields or value is None:
            return value
        if isinstance(value, Mapping):
            if (cells := self._by_name(value)) is None:
                return value
        elif not self.categories:
            return value
        elif len(self.fields) == 1:
            cells = [value]
        elif isinstance(value, list | tuple | np.ndarray) and len(value) == len(self.fields):
            cells = list(value)
        else:
            raise InputError(
                f"The {self._noun} should have the columns {listed(self.names)}, by name or as a "
                f"list, and not be {reprlib.repr(value)}."
            )
        flat = np.array(
            [n for pair in zip(self.fields, cells, strict=True) for n in self._read(*pair)]
        )
        parts = zip(self._leaves.values(), [0, *self._stops], self._stops, strict=False)
        return nest(self.space, (flat[a:b].reshape(leaf.shape or ()) for leaf, a, b in parts))

    def from_space(self, value: Any) -> Any:
        """Give a value with categories as its text, or a dict by name. Others stay as they are."""
        if not self.categories:
            return value
        row = self.row(value)
        return row if len(row) > 1 or self.fields[0].is_key else row[self.names[0]]

    def row(self, value: Any) -> dict[str, Any]:
        """Return a value of the space by column, as plain numbers, lists and texts."""
        flat = np.concatenate([np.ravel(part_at(value, place)) for place in self._leaves])
        return {name: column.tolist()[0] for name, column in self.table(flat[None]).items()}

    def table(self, flat: Array) -> dict[str, Array]:
        """Split rows that have a number for each entry of the space into their columns."""
        is_whole = np.repeat(
            [np.dtype(leaf.dtype).kind != "f" for leaf in self._leaves.values()],
            np.diff([0, *self._stops]),
        )
        table, stop = {}, 0
        for name, size, texts, *_ in self.fields:
            own = slice(stop, stop := stop + size)
            column = flat[:, own].astype(np.int64) if texts or is_whole[own].all() else flat[:, own]
            column = column[:, 0] if size == 1 else column
            table[name] = np.array(texts, object)[column] if texts else column
        return table

    def rows(self, features: Array) -> list[dict[str, Any]]:
        """Return flattened observations, in which choices are one-hot, as dicts by name."""
        entries, stop = [], 0
        leaf: Any
        for leaf in self._leaves.values():
            own = features[:, stop : (stop := stop + flattener(leaf).size)]
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                sizes = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
                chosen = [each.argmax(1) for each in np.split(own, np.cumsum(sizes)[:-1], 1)]
                own = np.stack(chosen, 1) + np.ravel(leaf.start)
            entries.append(own)
        columns = [column.tolist() for column in self.table(np.concatenate(entries, 1)).values()]
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def is_batch(self, value: Any) -> bool:
        """Whether a value from JSON is a list of what `to_space` takes."""
        depth = 0
        while isinstance(value, list) and value:
            depth, value = depth + 1, value[0]
        if isinstance(value, Mapping) and not isinstance(self.space, spaces.Tuple):
            return depth == 1
        if self.categories:
            return depth == 1 + (len(self.fields) > 1) + (self.fields[0].size > 1)
        return depth == 1 + depth_of(self.space)

    def _by_name(self, row: Mapping[Any, Any]) -> list[Any] | None:
        """Return the cells in order, or None for a Dict whose keys are not the columns' names."""
        given = _dotted(row)
        missing = [name for name in self.names if name not in given]
        if not missing and len(given) == len(self.names):
            return [given[name] for name in self.names]
        is_native = isinstance(self.space, spaces.Dict) and row.keys() == self.space.keys()
        if is_native and missing and row.keys() != set(self.names):
            return None
        # As in `data.columns`, a name may be in another case.
        spelt = {plain_name(name): name for name in missing}
        given = {spelt.pop(plain_name(name), name): cell for name, cell in given.items()}
        missing = [name for name in missing if name not in given]
        if unknown := [name for name in given if name not in (*self.names, *self._unread)]:
            hint = suggestion(unknown[0], missing)
            raise InputError(
                f"`{unknown[0]}` is no column of the {self._noun}, which has "
                f"{listed(self.names)}.{hint}"
            )
        if missing:
            raise InputError(
                f"The {self._noun} lacks {listed(missing)}. Its columns are {listed(self.names)}."
            )
        return [given[name] for name in self.names]

    def _read(self, field: Field, cell: Any) -> list[float]:
        if field.categories:
            return [self._index(field.name, cell)]
        if type(cell) in (int, float) and field.size == 1 and abs(cell) < 3e38:
            return [float(cell)]
        truth = parse_bool(cell) if isinstance(cell, str) else None
        array = as_array(cell if truth is None else truth)
        if (
            array.dtype.kind not in "biuf"
            or array.size != field.size
            or not np.isfinite(array).all()
        ):
            wanted = "a finite number" if field.size == 1 else f"{field.size} finite numbers"
            raise InputError(
                f"`{field.name}` in the {self._noun} should be {wanted}, not {reprlib.repr(cell)}."
            )
        return list(array.astype(float).ravel())

    def _index(self, name: str, cell: Any) -> int:
        indices, texts = self._indices[name], self.categories[name]
        if isinstance(cell, np.ndarray | np.generic) and cell.size == 1:
            cell = cell.item()
        if (index := indices.get(text := as_text(cell))) is not None:
            return index
        if type(cell) is int and 0 <= cell < len(texts) and takes_indices(texts):
            return cell
        hint = suggestion(text, texts) or suggestion(text.lower(), texts)
        raise InputError(
            f"`{name}` in the {self._noun} is {reprlib.repr(cell)}, which the policy's logs never "
            f"showed. Its categories are {listed(texts)}.{hint}"
        )


class PolicyColumns(NamedTuple):
    """What a policy knows of the logs that it learned from."""

    obs: Columns
    action: Columns

    @classmethod
    def of(cls, fields: Mapping[str, Any], observations: Space, actions: Space) -> "PolicyColumns":
        """`fields` are by role."""
        pairs = zip(ROLES, (observations, actions), strict=True)
        return cls(*(Columns(role, space, fields.get(role, ())) for role, space in pairs))

    @property
    def fields(self) -> dict[str, list[Field]]:
        """By role."""
        return {role: own.fields for role, own in zip(ROLES, self, strict=True) if own}

    def describe(self) -> dict[str, Any]:
        """Return the names and categories as JSON under `columns`, or nothing without any."""
        return describe_fields(self.fields)


def describe_fields(by_role: Mapping[str, list[Field]]) -> dict[str, Any]:
    described = {
        role: [{k: v for k, v in f._asdict().items() if v and k != "is_unlisted"} for f in fields]
        for role, fields in by_role.items()
        if fields
    }
    return {COLUMNS: described} if described else {}


def require_listed(
    by_role: Mapping[str, list[Field]],
    advice: str = "Train it again, or on with `init_from`, with their texts in the env's order",
) -> None:
    """Refuse a policy for an env, unless somebody has said how the env numbers its categories."""
    unlisted = {f.column(role): f for role, own in by_role.items() for f in own if f.is_unlisted}
    if unlisted:
        example = {name: field.categories for name, field in unlisted.items()}
        raise InputError(
            f"The saved policy numbers the categories of {listed([*unlisted])} alphabetically, "
            f"which the env need not do. {advice}. Now they are "
            f"`data.categories={json.dumps(example, ensure_ascii=False)}`."
        )


def saved_fields(document: Mapping[str, Any], policy_id: str | None) -> dict[str, list[Field]]:
    """Return the columns of a saved policy by role: those of this policy id, or its first."""
    if by_policy := document.get(COLUMNS):
        own = by_policy.get(policy_id, next(iter(by_policy.values())))
        return {role: [Field(*each) for each in fields] for role, fields in own.items()}
    # Before they were saved with a policy, only its settings could list them.
    settings = document.get("trained_with", {}).get("settings", {})
    named = settings.get("input_config", {}).get("columns", {})
    lists = {role: named[role] for role in ROLES if isinstance(named.get(role), list)}
    return {role: [Field(name, 1) for name in names] for role, names in lists.items()}


def as_text(cell: Any) -> str:
    """Return a category or an id in the one form in which it is compared. A blank is empty."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell) if cell.is_integer() else cell)
    return "" if cell is None else unicodedata.normalize("NFC", str(cell).strip())


def takes_indices(categories: Sequence[str]) -> bool:
    """Whether a whole number can only be an index into these, since none of them is a number."""
    return bool(categories) and not any(text.isdecimal() for text in categories)


def parse_bool(text: str) -> int | None:
    return _BOOLEANS.get(text.strip().lower())


def plain_name(name: str) -> str:
    """Return a column's name without its case and punctuation."""
    return re.sub(r"[\W_]+", "_", name.lower())


def listed(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _MOST_SHOWN:,} more" if len(texts) > _MOST_SHOWN else ""
    return ", ".join(f"`{text}`" if text else "a blank" for text in texts[:_MOST_SHOWN]) + more


def depth_of(space: Space) -> int:
    """Return how many lists lie around the first number of a space's value in JSON."""
    if isinstance(space, spaces.Tuple):
        return 1 + depth_of(space.spaces[0])
    return len(space.shape or ())


def _dotted(row: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for key, cell in row.items():
        if isinstance(cell, dict):
            cells |= _dotted(cell, f"{prefix}{key}.")
        else:
            cells[f"{prefix}{key}"] = cell
    return cells
