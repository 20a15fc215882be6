"""Checks a dataset against Gymnasium spaces, or infers them, and converts its steps to match."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rollcast.data.episodes import Summary
from rollcast.data.extremes import Extremes
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.actions import ActionCoding
from rollcast.preprocessing.observations import flattener, leaves
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import layout

_TOLERANCE = 1e-4  # the relative tolerance of a bound, such as pi, in data with few digits
_MAX_DISCRETE_ACTIONS = 1000  # larger whole numbers are taken for a Box action


def infer_spaces(summary: Summary, actions_are_normalized: bool = False) -> tuple[Space, Space]:
    """Return the spaces that the files state, or else infer them from the data."""
    if summary.spaces:
        return spaces.build(summary.spaces[0]), spaces.build(summary.spaces[1])
    observations = _observation_space(summary.layout.observations, summary.layout.are_pixels)
    return observations, _action_space(summary, actions_are_normalized)


def _observation_space(shapes: dict[tuple[str, ...], tuple[int, ...]], are_pixels: bool) -> Space:
    if () in shapes and are_pixels:
        return gym_spaces.Box(0, 255, shapes[()], np.uint8)
    if () in shapes:
        return gym_spaces.Box(-np.inf, np.inf, shapes[()] or (1,))
    parts: dict[str, Any] = {}
    for keys, shape in shapes.items():
        parts.setdefault(keys[0], {})[keys[1:]] = shape
    return gym_spaces.Dict([(key, _observation_space(parts[key], are_pixels)) for key in parts])


def _action_space(summary: Summary, are_normalized: bool) -> Space:
    seen = summary.action_extremes
    shape = summary.layout.action or (1,)
    is_whole = seen.fraction_at == [None]
    if is_whole and seen.low[0] >= 0 and seen.high[0] < _MAX_DISCRETE_ACTIONS:
        return gym_spaces.Discrete(int(seen.high[0]) + 1)
    if are_normalized:
        return gym_spaces.Box(-1, 1, shape)
    margin = seen.low == seen.high
    low = (seen.low - margin).astype(np.float32).reshape(shape)
    high = (seen.high + margin).astype(np.float32).reshape(shape)
    return gym_spaces.Box(low, high)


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
            if any(len(s) > 1 and s != wanted[k].shape for k, s in stored.items()):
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
            f"{self._summary.layout.describe_observations()} does not fit the observation space "
            f"{layout(self._space)}."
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
        space, seen = coding.space, summary.action_extremes
        self._coding = coding
        self._are_normalized = are_normalized and not coding.is_discrete
        columns = np.arange(math.prod(summary.layout.action))
        if len(columns) != math.prod(space.shape or ()):
            raise InputError(
                f"{summary.first_place}: an action of shape {summary.layout.action} does not fit "
                f"the action space {space}."
            )
        if coding.is_discrete:
            _require_whole(seen, columns, coding.low, coding.high, "action", space)
            return
        bounds = (coding.low, coding.high)
        if are_normalized:
            bounds = (coding.to_unit(coding.low), coding.to_unit(coding.high))
        if not clip and (found := seen.outside(columns, *_widened(*bounds))):
            limits = "[-1, 1], as `actions_in_input_normalized` has it" if are_normalized else space
            hint = " What RLlib records also needs `actions_in_input_normalized`."
            raise InputError(
                f"{found[0]}: the action holds {found[1]:g}, outside of {limits}. If the env "
                f"clipped such actions, set `clip_actions`.{'' if are_normalized else hint}"
            )
        is_within_unit = seen.low.min() >= -1 and seen.high.max() <= 1
        is_scaled = np.abs(coding.from_unit(np.array([[-1], [1]]))).max() > 1
        is_stated = summary.spaces and spaces.build(summary.spaces[1]) == space
        if is_within_unit and is_scaled and not (are_normalized or is_stated):
            notify(
                f"All actions are in [-1, 1], and the action space is {space}. If they were stored "
                "scaled to that range, set `actions_in_input_normalized`."
            )

    def __call__(self, stored: Array) -> Array:
        coding = self._coding
        actions = coding.from_unit(stored) if self._are_normalized else stored
        return coding.encode(actions[:, 0] if coding.is_discrete else actions)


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
