"""The wrapper behind `info_metrics`, which reduces a key of `info` over an episode's steps."""

import functools
import math
import operator
import reprlib
from collections.abc import Mapping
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


class InfoReducer:
    """Reduces the values of one env's episode. A step that lacks a key does not count for it."""

    def __init__(self, reductions: Mapping[str, Reduction], env_name: str) -> None:
        self.reductions = {name: how for name, how in reductions.items() if how != "last"}
        self._env_name = env_name
        self.reset()

    def reset(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}  # and the number of values in each
        self._frames: list[dict[str, float]] = []

    def add_frame(self, info: Any) -> None:
        """Note one of the env's steps under `frame_skip`, which passes on only the last."""
        self._frames.append(self._numbers(info))

    def add_step(self, info: Any) -> dict[str, float]:
        """Count a step of the policy, and return the episode's values so far."""
        outermost, frames, self._frames = self._numbers(info), self._frames, []
        for name, how in self.reductions.items():
            values = [frame[name] for frame in frames if name in frame]
            if name in outermost and not values:
                values = [outermost[name]]
            elif name in outermost and abs(outermost[name] - values[-1]) > 0:
                raise InputError(
                    f"A wrapper changes `info[{name!r}]`, but under `frame_skip` it sees only some "
                    f"of the steps of `{self._env_name}`. Have it write another key."
                )
            for value in values:
                total, count = self._totals.get(name, (value, 0))
                self._totals[name] = (_COMBINE[how](total, value) if count else value, count + 1)
        reduced = {}
        for name, how in self.reductions.items():
            total, count = self._totals.get(name, (0.0, 0))
            if count or how == "sum":
                reduced[key_of(name, how)] = float(total / count if how == "mean" else total)
        return reduced

    def warn_of_missing_keys(self, info: Mapping[Any, Any]) -> None:
        for name in self.reductions.keys() - self._totals.keys():
            _warn_once(self._env_name, name, suggestion(name, (str(key) for key in info)))

    def _numbers(self, info: Any) -> dict[str, float]:
        names = [name for name in self.reductions if isinstance(info, Mapping) and name in info]
        return {name: self._number(name, info[name]) for name in names}

    def _number(self, name: str, value: Any) -> float:
        is_array = hasattr(value, "item") and math.prod(np.shape(value)) == 1
        number = value.item() if is_array else value
        if not isinstance(number, int | float):
            raise InputError(
                f"`info[{name!r}]` of `{self._env_name}` should be a number, not "
                f"{reprlib.repr(value)}."
            )
        return float(number)


@functools.cache
def _warn_once(env_name: str, name: str, hint: str) -> None:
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
