"""Checks a dataset against Gymnasium spaces, or infers them, and converts its steps to match."""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast.data.episodes import Summary, describe_shapes
from rollcast.data.extremes import Extremes
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.action_spaces import is_nested
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.named_columns import ROLES
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import layout

_TOLERANCE = 1e-4  # the relative tolerance of a bound, such as pi, in data with few digits
_MAX_DISCRETE_ACTIONS = 1000  # larger whole numbers are taken for a Box action


def infer_spaces(
    summary: Summary, actions_are_normalized: bool = False, bounds_actions: bool = True
) -> tuple[Space, Space]:
    """Return the spaces that the files state, or else infer them from the data.

    With `bounds_actions`, an inferred Box of actions has the range of the data.
    """
    seen = summary.action_extremes

    def observations(_: Array, shape: tuple[int, ...]) -> Space:
        if summary.layout.are_pixels:
            return gym_spaces.Box(0, 255, shape, np.uint8)
        return gym_spaces.Box(-np.inf, np.inf, shape)

    def actions(own: Array, shape: tuple[int, ...]) -> Space:
        low, high = seen.low[own], seen.high[own]
        is_whole = len(own) == 1 and not seen.first_fraction(own)
        if is_whole and low[0] >= 0 and high[0] < _MAX_DISCRETE_ACTIONS:
            return gym_spaces.Discrete(int(high[0]) + 1)
        if actions_are_normalized:
            return gym_spaces.Box(-1, 1, shape)
        margin = low == high if bounds_actions else np.inf
        low, high = (b.astype(np.float32).reshape(shape) for b in (low - margin, high + margin))
        return gym_spaces.Box(low, high)

    def whole(role: str, guess: Callable[[Array, tuple[int, ...]], Space]) -> Space:
        texts, parts = summary.categories.get(role, {}), parts_of(summary, role)
        stated = spaces.build(summary.spaces[ROLES.index(role)]) if summary.spaces else None
        if (
            stated is not None
            and not texts
            and _entries(stated) == sum(len(p[0]) for p in parts.values())
        ):
            return stated

        def leaf(keys: tuple[str, ...]) -> Space:
            own, shape = parts[keys]
            if vocabulary := texts.get(own[0]):
                return gym_spaces.Discrete(len(vocabulary))
            known = leaves(stated) if stated is not None and texts else {}
            return known[keys] if keys in known else guess(own, shape or (1,))

        return _nested(list(parts), leaf)

    return whole("obs", observations), whole("action", actions)


def parts_of(summary: Summary, role: str) -> dict[tuple[str, ...], tuple[Array, tuple[int, ...]]]:
    """Return the stored entries and the shape of each part of an inferred space, by its keys.

    Among columns side by side, a category cannot be part of a Box, so each is then a part.
    """
    shapes = summary.layout.observations if role == "obs" else summary.layout.actions
    if role in summary.categories and () in shapes and len(summary.names[role]) > 1:
        shapes = {(name,): (size,) for name, size in summary.names[role]}
    entries = _column_indices({keys: math.prod(shape) for keys, shape in shapes.items()})
    return {keys: (entries[keys], shape) for keys, shape in shapes.items()}


def _entries(space: Space) -> int:
    return sum(math.prod(part.shape or ()) for part in leaves(space).values())


def _nested(
    places: list[tuple[str, ...]], leaf: Callable[[tuple[str, ...]], Space], depth: int = 0
) -> Space:
    """Arrange the spaces at these key paths in Dicts."""
    if ended := [keys for keys in places if len(keys) == depth]:
        return leaf(ended[0])
    groups: dict[str, list[tuple[str, ...]]] = {}
    for keys in places:
        groups.setdefault(keys[depth], []).append(keys)
    return gym_spaces.Dict([(key, _nested(own, leaf, depth + 1)) for key, own in groups.items()])


@dataclasses.dataclass(frozen=True)
class _Part:
    columns: Array
    convert: Callable[[Array], Array]
    is_continuous: bool
    size: int


class ObservationConverter:
    """Converts stored observations to the flat vectors that `flattener` makes of an env's."""

    def __init__(self, summary: Summary, space: Space, notify: Callable[[str], None]) -> None:
        self._summary, self._space, self._notify = summary, space, notify
        flat_size = flattener(space).size  # which also refuses an unsupported space
        wanted: dict[tuple[str, ...], Any] = {
            tuple(map(str, keys)): part for keys, part in leaves(space).items()
        }
        stored = summary.layout.observations
        raw_sizes = {keys: math.prod(part.shape) for keys, part in wanted.items()}
        columns = _column_indices(summary.layout.sizes()[0])
        width = sum(map(len, columns.values()))
        is_flat = False
        if stored.keys() == wanted.keys() and all(len(columns[k]) == raw_sizes[k] for k in wanted):
            shapes = [(_squeezed(shape), _squeezed(wanted[k].shape)) for k, shape in stored.items()]
            if any(len(own) > 1 and own != other for own, other in shapes):
                raise self._shape_error()
        elif () not in stored and () not in wanted:
            raise self._shape_error()
        elif width == sum(raw_sizes.values()):
            columns = _column_indices(raw_sizes)
        elif width == flat_size:  # RLlib records observations after its own flattening
            columns = _column_indices({keys: flattener(part).size for keys, part in wanted.items()})
            is_flat = True
        else:
            raise self._shape_error()
        self._parts = [self._part(k, part, columns[k], is_flat) for k, part in wanted.items()]

    def __call__(self, stored: Array) -> Array:
        parts = [part.convert(stored[:, part.columns]) for part in self._parts]
        return np.concatenate(parts, 1, dtype=np.float32)

    def mean_and_deviation(self) -> tuple[Array, Array]:
        """Return statistics for standardising. One-hot and constant features are not scaled."""
        moments = self._summary.moments
        means, deviations = [], []
        for part in self._parts:
            is_box = part.is_continuous
            means.append(moments.mean[part.columns] if is_box else np.zeros(part.size))
            spread = np.sqrt(moments.variance[part.columns]) if is_box else np.ones(part.size)
            deviations.append(np.where(spread > 1e-7 * np.abs(means[-1]) + 1e-12, spread, 1))
        return np.concatenate(means, dtype=np.float32), np.concatenate(deviations, dtype=np.float32)

    def _part(self, keys: tuple[str, ...], space: Any, columns: Array, is_flat: bool) -> _Part:
        seen = self._summary.observation_extremes
        name = ".".join(("observation", *keys))
        flatten = flattener(space)
        if isinstance(space, gym_spaces.Box):
            if found := seen.outside(columns, *_widened(space.low.ravel(), space.high.ravel())):
                # Not refused: many envs step outside the bounds that they declare.
                self._notify(f"{found[0]}: the {name} holds {found[1]:g}, outside of {space}.")
            return _Part(columns, np.asarray, True, flatten.size)
        if is_flat or isinstance(space, gym_spaces.MultiBinary):
            _require_whole(seen, columns, np.array(0), np.array(1), name, space)
            return _Part(columns, np.asarray, False, flatten.size)
        sizes = space.n if isinstance(space, gym_spaces.Discrete) else space.nvec
        low = np.ravel(space.start)
        _require_whole(seen, columns, low, low + np.ravel(sizes) - 1, name, space)

        def one_hot(values: Array) -> Array:
            return flatten(values.reshape(len(values), *space.shape), (len(values),))

        return _Part(columns, one_hot, False, flatten.size)

    def _shape_error(self) -> InputError:
        return InputError(
            f"{self._summary.first_place}: an observation of shape "
            f"{describe_shapes(self._summary.layout.observations)} does not fit the observation "
            f"space {layout(self._space)}."
        )


class ActionConverter:
    """Checks stored actions against the action space, and encodes them for a network."""

    def __init__(
        self,
        summary: Summary,
        coding: ActionCoding,
        are_normalized: bool,
        clip: bool,
        notify: Callable[[str], None],
    ) -> None:
        seen, self._coding = summary.action_extremes, coding
        self._columns = _action_columns(summary, coding.space, notify)
        self._is_normalized = np.zeros(len(self._columns), bool)
        bounds = np.array([coding.low, coding.high])
        for part in coding.parts:
            name, space = ".".join(map(str, ("action", *part.place))), part.space
            columns, (low, high) = self._columns[part.columns], bounds[:, part.columns]
            if not isinstance(space, gym_spaces.Box):
                _require_whole(seen, columns, low, high, name, space)
                continue
            if are_normalized:  # for a Box of integers, RLlib then stores indices from 0
                self._is_normalized[part.columns] = True
                low, high = coding.to_unit(bounds)[:, part.columns]
            if not part.is_continuous:
                low, high = (low - np.inf, high + np.inf) if clip else (low, high)
                _require_whole(seen, columns, low, high, name, space)
            elif not clip and (found := seen.outside(columns, *_widened(low, high))):
                unit = "[-1, 1], as `actions_in_input_normalized` has it"
                hint = " What RLlib records also needs `actions_in_input_normalized`."
                raise InputError(
                    f"{found[0]}: the {name} holds {found[1]:g}, outside of "
                    f"{unit if are_normalized else space}. If the env clipped such actions, set "
                    f"`clip_actions`.{'' if are_normalized else hint}"
                )
        real = self._columns[coding.is_real]
        is_within_unit = (seen.low[real] >= -1).all() and (seen.high[real] <= 1).all()
        is_scaled = (np.abs(coding.from_unit(np.array([[-1], [1]])))[:, coding.is_real] > 1).any()
        is_stated = summary.spaces and spaces.build(summary.spaces[1]) == coding.space
        if is_within_unit and is_scaled and not (are_normalized or is_stated):
            notify(
                f"All {'' if coding.is_continuous else 'continuous '}actions are in [-1, 1], and "
                f"the action space is {coding.space}. If they were stored scaled to that range, "
                "set `actions_in_input_normalized`."
            )

    def __call__(self, stored: Array) -> Array:
        coding, actions = self._coding, stored.take(self._columns, 1)
        if self._is_normalized.any():
            actions = np.where(self._is_normalized, coding.from_unit(actions), actions)
        return coding.encode(actions[:, 0] if coding.is_discrete else actions)

    def probabilities(self, stored: Array, probs: Array) -> Array:
        """Convert the logged probabilities of stored actions to those of what the env got."""
        coding, real = self._coding, self._coding.is_real
        if not real.any():
            return np.where(probs <= 1 + _TOLERANCE, np.minimum(probs, 1), np.nan)
        actions, bounds = stored.take(self._columns, 1), np.array([coding.low, coding.high])
        low, high = np.where(self._is_normalized, coding.to_unit(bounds), bounds)
        # An entry at a bound counts with the mass beyond it, which has no unit. One that was logged
        # before it was clipped comes with a density, from which that mass cannot be told.
        is_scaled = real & self._is_normalized & (actions > low) & (actions < high)
        low, high = _widened(low, high)
        is_clipped = (real & ((actions < low) | (actions > high))).any(1)
        radius = coding.from_unit(np.array(1)) - coding.from_unit(np.array(0))
        return np.where(is_clipped, np.nan, probs / np.where(is_scaled, radius, 1).prod(1))


def _action_columns(summary: Summary, space: Space, notify: Callable[[str], None]) -> Array:
    """Return the stored column of each entry of a flat action. Parts are matched by their keys."""
    stored = _column_indices(summary.layout.sizes()[1])
    unused = {".".join(keys): columns for keys, columns in stored.items()}
    error = InputError(
        f"{summary.first_place}: an action of shape {describe_shapes(summary.layout.actions)} "
        f"does not fit the action space {space}."
    )

    def find(part: Any, name: str) -> Array:
        if name in unused:
            found = [unused.pop(name)]
            named = [column for column, _ in summary.names.get("action", ())]
            if isinstance(part, gym_spaces.Dict) and list(part) not in (sorted(part), named):
                notify(
                    f"The parts of the action have no names in the data, and are read in the order "
                    f"{', '.join(map(str, part))}. RLlib records them in alphabetical order."
                )
        elif is_nested(part):
            keys = part if isinstance(part, gym_spaces.Dict) else range(len(part))
            found = [find(part[key], f"{name}.{key}" if name else str(key)) for key in keys]
        else:  # one column for each number, as in `amounts.0` or `amounts_0`
            pattern = rf"{re.escape(name)}[._](\d+)" if name else r"(\d+)"
            numbered = {int(m[1]): key for key in unused if (m := re.fullmatch(pattern, key))}
            found = [unused.pop(numbered[number]) for number in sorted(numbered)]
        if sum(map(len, found)) != _entries(part):
            raise error
        return np.concatenate(found)

    columns = find(space, "")
    if unused:
        raise error
    return columns


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _require_whole(
    seen: Extremes, columns: Array, low: Array, high: Array, name: str, space: Space
) -> None:
    if place := seen.first_fraction(columns):
        raise InputError(f"{place}: the {name} is no whole number, so it does not fit {space}.")
    if found := seen.outside(columns, low, high):
        raise InputError(f"{found[0]}: the {name} holds {found[1]:g}, which does not fit {space}.")


def _widened(low: Array, high: Array) -> tuple[Array, Array]:
    low, high = low.astype(np.float64), high.astype(np.float64)
    return low - _TOLERANCE * np.abs(low), high + _TOLERANCE * np.abs(high)


def _column_indices(sizes: dict[tuple[str, ...], int]) -> dict[tuple[str, ...], Array]:
    stops = np.cumsum(list(sizes.values()))
    return dict(zip(sizes, np.split(np.arange(stops[-1]), stops[:-1]), strict=True))
