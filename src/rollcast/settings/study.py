"""The `methods` and `envs` of a study: named sets of overrides, and how they combine.

Each method on each env is a *cell*, which is an experiment of its own.
"""

import contextlib
import itertools
from typing import Any, NamedTuple

from rollcast.errors import prefixed
from rollcast.settings import arguments, overrides, search
from rollcast.settings.experiment import LABELS
from rollcast.settings.overrides import Overrides

KEYS = ("methods", "envs")
OF_ALL_CELLS: list[tuple[str, ...]] = [
    *((key,) for key in ("format_version", *LABELS)),
    *(("sweep", key) for key in ("pack", "max_concurrent_trials", "time_budget_s")),
]
"""The keys that are about the whole run, which no cell has for itself."""
Values = dict[str, Any]


class Cell(NamedTuple):
    """One method on one env. A name is None where the experiment does not vary that."""

    method: str | None = None
    env_name: str | None = None

    @property
    def label(self) -> str:
        return " on ".join(name for name in self if name is not None)

    def named_in_errors(self) -> contextlib.AbstractContextManager[None]:
        kinds = zip(("method", "env"), self, strict=True)
        place = " on ".join(f"{kind} `{name}`" for kind, name in kinds if name)
        return prefixed(f"In {place}:") if place else contextlib.nullcontext()


def cell_in(values: Values, cell: Cell) -> Cell:
    """A resume can add `methods` or `envs` to a study. The first name is then for what it had."""
    first = (next(iter(values.get(key) or ()), None) for key in KEYS)
    return Cell(*(own or name for own, name in zip(cell, first, strict=True)))


def cells_of(values: Values) -> list[Cell]:
    names = [values.get(key) or [None] for key in KEYS]
    return list(itertools.starmap(Cell, itertools.product(*names)))


def layers(values: Values, cell: Cell) -> list[Values]:
    """Return the base, the env's overrides, the method's, and the method's for that env."""
    env = {} if cell.env_name is None else values.get("envs", {}).get(cell.env_name) or {}
    env = env if cell.env_name is None else {"env": cell.env_name} | env
    method = {} if cell.method is None else values["methods"][cell.method] or {}
    both = (method.get("envs") or {}).get(cell.env_name) or {}
    return [
        {key: value for key, value in layer.items() if key not in KEYS}
        for layer in (values, env, method, both)
    ]


def merged(first: Values, *others: Values) -> Values:
    """Combine experiments key by key. The last that sets a key wins."""
    for other in others:
        first = overrides.apply(first, differences(first, other))
    return first


def differences(old: Values, new: Values, keys: tuple[str, ...] = ()) -> Overrides:
    """Return the values of `new` that go into `old`, each as deep as both have a group of keys."""
    found: Overrides = {}
    for key, value in new.items():
        if is_group(value) and is_group(old.get(key)):
            found |= differences(old[key], value, (*keys, key))
        else:
            found[*keys, key] = value
    return found


def is_group(value: Any) -> bool:
    """Whether it is a mapping of settings, and not one value such as a space or a schedule."""
    if not isinstance(value, dict) or search.is_space(value) or arguments.variable_of(value):
        return False
    names_code = "name" in value and value.keys() <= {"name", "kwargs", "is_object"}
    return not (names_code or "schedule" in value or any(str(k).startswith("$") for k in value))
