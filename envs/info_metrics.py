"""Reads numbers from `info`: an episode's for `info_metrics`, and a step's for `info_columns`."""

import functools
import math
import operator
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast.errors import InputError, notices, suggestion
from rollcast.settings.info_metrics import Reduction, key_of

_COMBINE: dict[Reduction, Any] = {
    "sum": operator.add,
    "mean": operator.add,
    "min": np.minimum,  # unlike the built-ins, these keep a NaN wherever it comes
    "max": np.maximum,
}
COLUMNS_KEY = "rollcast/info_columns"  # in `info`: the step's value of each, in their order


def numbers_in(info: Any, names: Iterable[str], env_name: str) -> dict[str, float]:
    """Return the values of those of the keys that `info` has."""
    numbers = {}
    for name in names if isinstance(info, Mapping) else ():
        if name in info:
            value = info[name]
            number = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
            if hasattr(number, "item") and math.prod(np.shape(number)) == 1:
                number = number.item()
            if not isinstance(number, int | float):
                raise InputError(
                    f"`info[{name!r}]` of `{env_name}` should be a number, not "
                    f"{reprlib.repr(value)}."
                )
            numbers[name] = float(number)
    return numbers


def missing_column(name: str, keys: Iterable[Any], env_name: str) -> InputError:
    return InputError(
        f"`{env_name}` took a step without `info[{name!r}]`. The objective's `info_columns` "
        f"need it in every step.{suggestion(name, map(str, keys))}"
    )


class InfoReducer:
    """Reduces the values of one env's episode. A step that lacks a key does not count for it."""

    def __init__(
        self, reductions: Mapping[str, Reduction], env_name: str, columns: Sequence[str] = ()
    ) -> None:
        self.reductions = {name: how for name, how in reductions.items() if how != "last"}
        self.names = list(dict.fromkeys([*self.reductions, *columns]))
        self._env_name, self._columns = env_name, columns
        self.reset()

    def reset(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # and the number of values in each
        self._frames: list[dict[str, float]] = []

    def add_frame(self, info: Any) -> None:
        """Note one of the env's steps under `frame_skip`, which passes on only the last."""
        self._frames.append(numbers_in(info, self.names, self._env_name))

    def add_step(self, info: Any) -> dict[str, Any]:
        """Count a step of the policy. Return the episode's values so far, and its columns."""
        values = self._values_of_step(info)
        reduced: dict[str, Any] = {}
        for name, how in self.reductions.items():
            for value in values[name]:
                total, count = self._totals.get(name, (value, 0))
                self._totals[name] = (_COMBINE[how](total, value) if count else value, count + 1)
            total, count = self._totals.get(name, (0.0, 0))
            if count or how == "sum":
                reduced[key_of(name, how)] = float(total / count if how == "mean" else total)
        for name in self._columns:
            if not values[name]:
                raise missing_column(name, info, self._env_name)
            reduced.setdefault(COLUMNS_KEY, []).append(sum(values[name]))
        return reduced

    def warn_of_missing_keys(self, info: Mapping[Any, Any]) -> None:
        for name in self.reductions.keys() - self._totals.keys():
            warn_of_missing_key(self._env_name, name, suggestion(name, (str(key) for key in info)))

    def _values_of_step(self, info: Any) -> dict[str, list[float]]:
        """Return each key's value in each of the env's steps since the last call."""
        outermost = numbers_in(info, self.names, self._env_name)
        frames, self._frames = self._frames, []
        values = {name: [frame[name] for frame in frames if name in frame] for name in self.names}
        for name, value in outermost.items():
            if not values[name]:
                values[name] = [value]
            elif abs(value - values[name][-1]) > 0:
                raise InputError(
                    f"A wrapper changes `info[{name!r}]`, but under `frame_skip` it sees only some "
                    f"of the steps of `{self._env_name}`. Have it write another key."
                )
        return values


@functools.cache
def warn_of_missing_key(env_name: str, name: str, hint: str = "") -> None:
    notices.warning("No step of an episode of `%s` had `info[%r]`.%s", env_name, name, hint)


class ReducedInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Adds the episode's values so far to each `info`, as `cost/sum` beside the env's `cost`."""

    def __init__(self, env: gym.Env[Any, Any], reducer: InfoReducer) -> None:
        super().__init__(env)
        self._reducer = reducer

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        self._reducer.reset()  # afterwards, since a wrapper's `reset` may take steps
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 5):
            return result  # for `checked_step` to explain
        observation, reward, terminated, truncated, info = result
        info = info if isinstance(info, Mapping) else {}
        reduced = self._reducer.add_step(info)
        if terminated or truncated:
            self._reducer.warn_of_missing_keys(info)
        return observation, reward, terminated, truncated, {**info, **reduced}
