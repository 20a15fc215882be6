"""Turns a batch of decisions and feedback into the log's tables."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces as gym_spaces

from rollcast.data import served_log
from rollcast.data.writers import arrow_column
from rollcast.errors import InputError, notices
from rollcast.preprocessing import spaces
from rollcast.preprocessing.action_spaces import flat_actions, nest
from rollcast.preprocessing.images import is_image
from rollcast.preprocessing.named_columns import Columns
from rollcast.preprocessing.observations import leaves, part_at
from rollcast.preprocessing.spaces import Space
from rollcast.serving.events import Decision, Feedback, Source

Entry = tuple[int, str | None, Decision | Feedback]  # with its time and its decision's id
_TIME = pa.timestamp("us", "UTC")


def entry_bytes(policies: dict[str, Any]) -> int:
    """Estimate the most memory that an entry takes, with its numbers as Python's objects."""
    sizes = []
    for stated in policies.values():
        both = (spaces.build(stated[name]) for name in ("observation_space", "action_space"))
        parts = [part for space in both for part in leaves(space).values()]
        if any(isinstance(part, gym_spaces.Graph) for part in parts):
            raise InputError("--log: a dataset cannot hold the Graph observations of this policy.")
        sizes.append(sum(400 + 40 * math.prod(part.shape or ()) for part in parts))
    return 1000 + max(sizes)


def tables_of(entries: Sequence[Entry]) -> tuple[dict[str, pa.Table], list[int]]:
    """Return a table for each folder of the log, and the times of the entries that fit none."""
    groups = collections.defaultdict[tuple[Source, bool], list[Entry]](list)
    for entry in entries:
        groups[entry[2].source, type(entry[2]) is Decision].append(entry)
    tables, unfit = collections.defaultdict[str, list[pa.Table]](list), list[int]()
    for (source, are_decisions), own in groups.items():
        kind = served_log.DECISIONS if are_decisions else served_log.FEEDBACK
        for table in _fitting(source, own, unfit):
            tables[served_log.series_of(kind, source.policy_id)].append(table)
    return {folder: pa.concat_tables(own) for folder, own in tables.items()}, unfit


def table_of_gaps(gaps: Sequence[served_log.Gap]) -> pa.Table:
    since, until = (pa.array(each, _TIME) for each in zip(*gaps, strict=True))
    return pa.table({"since": since, "until": until})


def _fitting(source: Source, entries: Sequence[Entry], unfit: list[int]) -> list[pa.Table]:
    """A policy does not check what it does not read. Such a request must not cost the others."""
    try:
        with np.errstate(all="ignore"):
            return [_table(source, entries)]
    except (ValueError, TypeError, LookupError, OverflowError, pa.ArrowException) as error:
        if half := len(entries) // 2:
            return _fitting(source, entries[:half], unfit) + _fitting(source, entries[half:], unfit)
        if not unfit:
            notices.warning(
                "A request does not fit the policy's spaces, and is not logged: %s", error
            )
        unfit.append(entries[0][0])
        return []


def _table(source: Source, entries: Sequence[Entry]) -> pa.Table:
    times, names, events = zip(*entries, strict=True)
    by_field = events[0]._make(zip(*events, strict=True))
    columns = {
        "time": pa.array(times, _TIME),
        "decision_id": pa.array(names, pa.string()),
        "episode_id": _texts(by_field.episode_id),
        "agent_id": _texts(by_field.agent_id),
        "t": pa.array(by_field.t, pa.int64()),
    }
    own = _of_decisions if isinstance(by_field, Decision) else _of_feedback
    return pa.table(columns | own(source, by_field))


def _of_decisions(source: Source, by_field: Any) -> dict[str, Any]:
    space, count = source.action_space, len(by_field.action)
    taken = _stacked(space, by_field.action)
    actions = flat_actions(space, taken)
    chosen = flat_actions(space, _stacked(space, by_field.chosen)) if source.share else actions
    probabilities, explores = np.empty(count), np.array(by_field.explore)
    for explore in np.unique(explores).tolist():
        rows = np.flatnonzero(explores == explore)
        outputs = None
        if explore or source.share:
            outputs = np.concatenate([by_field.outputs[row] for row in rows.tolist()])
        probabilities[rows] = source.probabilities(outputs, chosen[rows], actions[rows], explore)
    return {
        "obs": _observations(source, by_field.observation),
        "action": _actions(source, by_field.action),
        "action_prob": pa.array(probabilities, from_pandas=True),
        "checkpoint": pa.repeat(source.checkpoint, count),
        "prev_reward": pa.array(by_field.prev_reward, pa.float64()),
        "prev_action": _with_blanks(_actions, source, by_field.prev_action),
    }


def _of_feedback(source: Source, by_field: Any) -> dict[str, Any]:
    return {
        "reward": pa.array(by_field.reward, pa.float64()),
        "terminated": pa.array(by_field.terminated, pa.bool_()),
        "truncated": pa.array(by_field.truncated, pa.bool_()),
        "action": _with_blanks(_actions, source, by_field.action),
        "next_obs": _with_blanks(_observations, source, by_field.next_observation),
    }


def _observations(source: Source, values: Sequence[Any]) -> pa.Array:
    space, columns = source.observation_space, source.logged_columns.obs
    if columns:
        return _column(_by_name(columns, space, _stacked(space, values, lambda _: np.float64)))
    return _column(_stacked(space, values, _observed_type))


def _observed_type(leaf: Any) -> Any:
    """A policy takes any numbers for a Box of integers, so they must not be rounded."""
    is_numbers = isinstance(leaf, gym_spaces.Box) and not is_image(leaf)
    return np.promote_types(leaf.dtype, np.float32) if is_numbers else leaf.dtype


def _actions(source: Source, values: Sequence[Any]) -> pa.Array:
    space, columns = source.action_space, source.logged_columns.action
    stacked = _stacked(space, values)
    return _column(_by_name(columns, space, stacked) if columns else stacked)


def _by_name(columns: Columns, space: Space, stacked: Any) -> dict[str, Any]:
    """Return the columns as the policy's own logs had them, with their texts."""
    named: dict[str, Any] = {}
    table = columns.table(flat_actions(space, stacked))
    for field in columns.fields:
        *outer, key = field.name.split(".") if field.is_key else [field.name]
        functools.reduce(lambda own, name: own.setdefault(name, {}), outer, named)[key] = table[
            field.name
        ]
    return named


def _column(stacked: Any) -> pa.Array:
    """Older versions of Arrow cannot read a blank cell among lists of a fixed size."""

    def of_any_size(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([(field.name, of_any_size(field.type)) for field in kind])
        return pa.list_(of_any_size(kind.value_type)) if pa.types.is_nested(kind) else kind

    column = arrow_column(stacked)
    return column.cast(of_any_size(column.type))


def _stacked(
    space: Space, values: Sequence[Any], type_of: Callable[[Space], Any] = lambda leaf: leaf.dtype
) -> Any:
    """Return an array for each part of the space, in its dicts and tuples."""
    arrays = []
    for place, leaf in leaves(space).items():
        parts = [part_at(value, place) for value in values] if place else values
        arrays.append(np.array(parts, type_of(leaf)).reshape(len(values), *leaf.shape or ()))
    return nest(space, arrays)


def _with_blanks(
    column: Callable[[Source, Sequence[Any]], pa.Array], source: Source, values: Sequence[Any]
) -> pa.Array:
    is_blank = np.array([value is None for value in values])
    filled = column(source, [value for value in values if value is not None])
    return filled.take(pa.array(np.cumsum(~is_blank) - 1, mask=is_blank))


def _texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in values], pa.string())
