"""A user's function in place of a trained policy, such as a rule to compare one with."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast import seeding
from rollcast.envs.factory import probe
from rollcast.envs.recipe import EnvRecipe
from rollcast.errors import InputError
from rollcast.policy.policy import Episode, Policy
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.memory import State
from rollcast.preprocessing.spaces import Space
from rollcast.preprocessing.spec import DEFAULT_POLICY, PolicySpec
from rollcast.settings.sampling import SamplingSettings


class _SpacesOnly:
    """The actor of a function, which has the env's spaces and masks but no network."""

    target_return = None

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = self.reader_spec = spec

    def initial_state(self, episodes: int, target_return: float | None = None) -> State:
        if target_return is not None:
            raise InputError("Only a return-conditioned policy takes a `target_return`.")
        return {}


class FunctionPolicy(Policy):
    """Acts with `function(observation)`. A class is built anew for each episode, and then called.

    It acts only through `start_episode`. The function has its own state of `random` and
    `np.random`, so that what it draws does not change what the env draws.
    """

    acts_in_batches = False

    def __init__(
        self, function: Callable[..., Any], name: str, recipe: EnvRecipe, rng: np.random.Generator
    ) -> None:
        self.function, self.name = function, name
        self.generators = seeding.GlobalGenerators(rng)
        with self.generators.active():
            spec = probe(recipe, SamplingSettings.parse({}))
        super().__init__({DEFAULT_POLICY: _SpacesOnly(spec)}, rng)  # type: ignore[dict-item]
        self.has_separate_mask = spec.action_mask_source in ("info", "method")

    def start_episode(
        self, target_return: float | None = None, *, policy_id: str | None = None
    ) -> Episode:
        return _FunctionEpisode(self.only(policy_id), target_return)

    def _step(self, *_: Any) -> Any:
        raise NotImplementedError

    _extra = _step  # type: ignore[assignment]


class _FunctionEpisode(Episode):
    def __init__(self, policy: FunctionPolicy, target_return: float | None) -> None:
        super().__init__(policy, target_return)
        self._name, self._generators = policy.name, policy.generators
        self._space, self._function = policy.action_space, policy.function
        if isinstance(self._function, type):
            self._check_call("with no arguments")
            with self._generators.active():
                self._function = self._function()
        if not callable(self._function):
            raise InputError(f"`{self._name}` is neither a function nor a class with `__call__`.")
        parameters = inspect.signature(self._function).parameters
        self._takes_mask = policy.has_separate_mask and MASK_KEY in parameters
        self._check_call("with an observation", None, **self._keywords(None))

    def _keywords(self, mask: Any) -> dict[str, Any]:
        return {MASK_KEY: mask} if self._takes_mask else {}

    def _check_call(self, how: str, *args: Any, **kwargs: Any) -> None:
        try:
            inspect.signature(self._function).bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"`{self._name}` cannot be called {how}: {error}.") from None

    def act(
        self, observation: Any, reward: float | None = None, *, action_mask: Any = None, **_: Any
    ) -> Any:
        with self._generators.active():
            action = self._function(observation, **self._keywords(action_mask))
        try:
            return _as_member(self._space, action)
        except (TypeError, ValueError, OverflowError):
            raise InputError(
                f"`{self._name}` returned {reprlib.repr(action)}, which is not in {self._space}."
            ) from None


def _as_member(space: Space, action: Any) -> Any:
    """Turn plain numbers and lists into what a policy would give the env, or raise ValueError."""
    if isinstance(space, spaces.Dict):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise ValueError
        return {key: _as_member(part, action[key]) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_member(*pair) for pair in zip(space.spaces, action, strict=True))
    given = np.asarray(action)
    if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
        raise ValueError
    array = given.astype(space.dtype)
    if array.size == 1:  # a number will do for a Box of one
        array = array.reshape(space.shape or ())
    is_rounded = array.dtype.kind != "f" and (array != given).any()
    if is_rounded or array not in space:
        raise ValueError
    return int(array) if isinstance(space, spaces.Discrete) else array
