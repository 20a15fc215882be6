"""A user's function in place of a trained policy, such as a rule to compare one with."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError, prefixed
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.named_columns import Columns
from rollcast.preprocessing.random_actions import RandomActions
from rollcast.preprocessing.spaces import Space
from rollcast.settings import references
from rollcast.settings.multi_agent import RANDOM
from rollcast.settings.sections import MaskSource


def load_function(given: Any, python_path: Sequence[str]) -> tuple[Any, str]:
    """Return a function and its name, from itself or its reference. `random` stays as it is."""
    if isinstance(given, str):
        return given if given == RANDOM else references.load(given, python_path), given
    if not callable(given):
        raise InputError(f"{reprlib.repr(given)} is not a path, a `Policy` or a function.")
    return given, getattr(given, "__name__", type(given).__name__)


def mask_in(info: Any) -> Any:
    return info.get(MASK_KEY) if isinstance(info, Mapping) else None


class FunctionCaller:
    """Calls a function for one episode, and checks its actions. A class is built first.

    The function gets `action_mask` and `agent_id` if it has parameters with those names.
    """

    def __init__(
        self,
        function: Any,
        name: str,
        space: Space,
        mask_source: MaskSource,
        agent_id: Any = None,
        columns: Columns | None = None,
        checks_bounds: bool = True,
    ) -> None:
        """With the `columns` of a log's action, the function may answer by name or with a text."""
        self._checks_bounds = checks_bounds
        self._columns = None if isinstance(function, str) else columns
        self.function, self._name, self._space = function, name, space
        if isinstance(function, str):
            self.function = RandomActions(space, mask_source, np.random.randint(2**31))
        elif isinstance(function, type):
            self._check_call("with no arguments")
            self.function = function()
        if not callable(self.function):
            raise InputError(f"`{name}` is neither a function nor a class with `__call__`.")
        parameters = inspect.signature(self.function).parameters
        self._takes_mask = mask_source in ("info", "method") and MASK_KEY in parameters
        takes_id = agent_id is not None and "agent_id" in parameters
        self._agent = {"agent_id": agent_id} if takes_id else {}
        self._check_call("with an observation", None, **self._keywords(None))

    def __call__(self, observation: Any, mask: Any) -> Any:
        action = self.function(observation, **self._keywords(mask))
        if self._columns:
            with prefixed(f"`{self._name}` returned {reprlib.repr(action)}."):
                action = self._columns.to_space(action)
        try:
            return as_member(self._space, action, self._checks_bounds)
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"`{self._name}` returned {reprlib.repr(action)}, which is not in {self._space}."
            ) from None

    def act_on(self, observation: Any, info: Any) -> Any:
        return self(observation, mask_in(info))

    def _keywords(self, mask: Any) -> dict[str, Any]:
        return self._agent | ({MASK_KEY: mask} if self._takes_mask else {})

    def _check_call(self, how: str, *args: Any, **kwargs: Any) -> None:
        try:
            inspect.signature(self.function).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"`{self._name}` cannot be called {how}: {error}.") from None


def as_member(space: Space, action: Any, checks_bounds: bool = True) -> Any:
    """Turn plain numbers and lists into what a policy would give the env, or raise ValueError."""
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise ValueError
        return {
            key: as_member(part, action[key], checks_bounds) for key, part in space.spaces.items()
        }
    if isinstance(space, spaces.Tuple):
        pairs = zip(space.spaces, action, strict=True)
        return tuple(as_member(part, own, checks_bounds) for part, own in pairs)
    given = np.asarray(action)
    if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
        raise ValueError
    array = given.astype(space.dtype)
    if array.size == 1:  # a number will do for a Box of one
        array = array.reshape(space.shape or ())
    is_rounded = array.dtype.kind != "f" and (array != given).any()
    if is_rounded or not (array in space if checks_bounds else array.shape == space.shape):
        raise ValueError
    return int(array) if isinstance(space, spaces.Discrete) else array
