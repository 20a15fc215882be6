"""The parts of an action space, and the flat rows that stand for Dict and Tuple actions.

A flat action holds the env's own values of all parts, side by side in the order of the space. It
is float64, which is exact for every part. Rollouts, vector envs and snapshots carry those rows.
"""

import math
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.observations import KeyPath, flattener, leaves, part_at
from rollcast.preprocessing.spaces import Array, Space

MAX_BOX_VALUES = 10_000  # each value of an integer Box is an output of the network


class ActionPart(NamedTuple):
    place: KeyPath
    space: Any
    columns: slice  # of the flat action
    sizes: list[int]
    """How many values each entry can take, if the part is categorical, and otherwise empty."""
    starts: Array  # the lowest value of each entry of a categorical part, and otherwise zeros

    @property
    def width(self) -> int:
        return len(self.starts)

    @property
    def is_continuous(self) -> bool:
        return is_float_box(self.space)


def is_nested(space: Space) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def is_float_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def is_categorical(space: Space) -> bool:
    is_integer_box = isinstance(space, spaces.Box) and not is_float_box(space)
    return is_integer_box or isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def action_parts(space: Space) -> list[ActionPart]:
    """Return the leaves of an action space in order, or refuse a space that is unsupported."""
    parts, stop = [], 0
    for place, leaf in (leaves(space) or {(): space}).items():
        name = f"The action space {space}"
        if place:
            name = f"The part {''.join(f'[{key!r}]' for key in place)} of the action, {leaf},"
        if not (isinstance(leaf, spaces.Box | spaces.MultiBinary) or is_categorical(leaf)):
            raise InputError(
                f"{name} is unsupported. Actions can be Discrete, MultiDiscrete, MultiBinary, Box, "
                "or a Dict or Tuple of those."
            )
        width = math.prod(leaf.shape or ())
        sizes, starts = _choices(leaf, name) if is_categorical(leaf) else ([], np.zeros(width))
        columns = slice(stop, stop := stop + width)
        parts.append(ActionPart(place, leaf, columns, sizes, np.ravel(starts).astype(np.int64)))
    return parts


def _choices(space: Any, name: str) -> tuple[list[int], Array]:
    if not isinstance(space, spaces.Box):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return np.ravel(sizes).tolist(), space.start
    counts = space.high.ravel().astype(np.float64) - space.low.ravel() + 1
    if (counts > MAX_BOX_VALUES).any():
        raise InputError(
            f"{name} has too many values: an entry of an integer Box can have {MAX_BOX_VALUES:,}. "
            "Narrow its bounds, or make it a Box of floats and round it in the env."
        )
    return counts.astype(int).tolist(), space.low


def nest(space: Space, values: Iterable[Any]) -> Any:
    """Arrange one value for each leaf of a space in the space's dicts and tuples."""
    values = iter(values)
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space.spaces)
    return next(values)


def unflatten_action(space: Space, flat: Array) -> Any:
    """Turn a flat action into what `env.step` takes. Any axes in front stay in each part."""
    values, stop = [], 0
    for leaf in leaves(space).values():
        shape = leaf.shape or ()
        columns = flat[..., stop : (stop := stop + math.prod(shape))]
        value = columns.astype(leaf.dtype).reshape(flat.shape[:-1] + shape)
        is_one_choice = flat.ndim == 1 and isinstance(leaf, spaces.Discrete)
        values.append(value.item() if is_one_choice else value)
    return nest(space, values)


def flatten_action(
    space: Space, action: Any, name: str = "action", batch: tuple[int, ...] = ()
) -> Array:
    """Return the flat form of an action, or refuse one that does not fit the space."""
    flattener(space, name)(action, batch)
    flat = flat_actions(space, action, batch)
    for part in action_parts(space):
        if part.sizes and isinstance(part.space, spaces.Box):
            index = flat[..., part.columns] - part.starts
            if not ((index >= 0) & (index < part.sizes) & (index == np.floor(index))).all():
                found = reprlib.repr(part_at(action, part.place))
                raise InputError(f"The {name} holds {found}, which is not in {part.space}.")
    return flat


def flat_actions(space: Space, actions: Any, batch: tuple[int, ...] = (-1,)) -> Array:
    """Like `flatten_action`, with no check, and by default for an array of each part."""
    parts = [
        np.reshape(part_at(actions, place), (*batch, math.prod(leaf.shape or ())))
        for place, leaf in leaves(space).items()
    ]
    return np.concatenate(parts, axis=-1, dtype=np.float64)


def as_env_action(space: Space, row: Array) -> Any:
    """Turn one row of a batch of actions into what `env.step` takes."""
    if isinstance(space, spaces.Discrete):
        return row.item()
    return unflatten_action(space, row) if is_nested(space) else np.asarray(row)
