"""Calls `reset` and `step`, with a clear error when an env does not follow Gymnasium's API."""

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.envs.info_metrics import numbers_in
from rollcast.envs.recipe import Env
from rollcast.envs.watchdog import watched
from rollcast.errors import InputError, notices, suggestion
from rollcast.preprocessing.action_spaces import is_nested, unflatten_action
from rollcast.preprocessing.features import MASK, Features
from rollcast.preprocessing.masks import MASK_KEY, MASK_METHOD
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec

_FLAT = np.dtype(np.float64)


@watched
def checked_reset(env: Env, seed: int | None, name: str) -> tuple[Any, Any]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if not re.search(
            r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)
        ):
            raise
        raise InputError(
            f"`reset` of `{name}` follows the old Gym API. Gymnasium's is "
            "`reset(self, *, seed=None, options=None)`, which returns (observation, info)."
        ) from None
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(
            f"`reset` of `{name}` should return (observation, info), not {reprlib.repr(result)}."
        )
    return result


@watched
def checked_step(env: Env, action: Any, name: str) -> tuple[Any, float, bool, bool, Any]:
    """`action` is what the env takes, or the flat form of a Dict or Tuple action."""
    # The space is looked at last, since asking for it through every wrapper is slow.
    is_row = type(action) is np.ndarray and action.dtype == _FLAT and action.ndim == 1
    if is_row and is_nested(space := env.action_space):
        action = unflatten_action(space, action)
    result = env.step(action)
    try:
        observation, reward, terminated, truncated, info = result
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        return observation, number, bool(terminated), bool(truncated), info
    except (TypeError, ValueError):
        raise InputError(
            f"`step` of `{name}` should return (observation, reward, terminated, truncated, info) "
            f"with one number as the reward, not {reprlib.repr(result)}."
        ) from None


def info_numbers(info: Any, keys: Sequence[str], name: str) -> dict[str, float]:
    """Return the values of the `info_metrics` keys in the `info` of an episode's last step."""
    info = info if isinstance(info, Mapping) else {}
    for key in keys:
        if key not in info:
            _warn_once_of_missing_key(key, name, suggestion(key, map(str, info)))
    return numbers_in(info, keys, name)


@functools.cache
def _warn_once_of_missing_key(key: str, name: str, hint: str) -> None:
    message = "An episode of `%s` ended without `info[%r]`. Its mean leaves such episodes out.%s"
    notices.warning(message, name, key, hint)


class EnvReader:
    """Preprocesses one env's observations, and adds the action mask from wherever it is."""

    def __init__(self, env: Env, spec: PolicySpec, name: str) -> None:
        self._env, self._name = env, name
        self._source = spec.action_mask_source
        self._read = ObservationReader(spec, f" from `{name}`")

    def __call__(self, observation: Any, info: Any, step: int, is_last: bool = False) -> Features:
        masks = self._read.masks
        if not masks:
            return self._read(observation)
        # Nothing is chosen after the last step, so an env need not have a mask for it.
        mask = np.ones(masks.size, bool) if is_last else self.separate_mask(info, step)
        features = self._read(observation, mask)
        if not is_last:
            masks.require_a_legal_action(features[MASK], f" at step {step} of an episode")
        return features

    def for_acting(self, observation: Any, info: Any, step: int, is_last: bool) -> Features:
        """Read only the actor's keys, since an evaluation env need not have the critic's."""
        return self(self._read.for_acting(observation), info, step, is_last)

    def allows(self, features: Features, action: Any) -> bool:
        return not self._read.masks or self._read.masks.allows(features[MASK], action)

    def legal(self, observation: Any, info: Any, step: int) -> Array | None:
        """Return the concatenated mask that `random_action` obeys, if there is one."""
        masks = self._read.masks
        return (
            self.for_acting(observation, info, step, False)[MASK][masks.logits] if masks else None
        )

    def random_action(self, features: Features, rng: np.random.Generator) -> Any:
        masks, sample = self._read.masks, self._env.action_space.sample()
        return masks.draw(features[MASK], rng, sample) if masks else sample

    @watched
    def separate_mask(self, info: Any, step: int) -> Any:
        """Return the mask from `info` or `action_masks()`, or None if the policy uses neither."""
        if self._source == "method":
            if not self._env.has_wrapper_attr(MASK_METHOD):
                raise InputError(
                    f"`{self._name}` has no `{MASK_METHOD}()`, which the policy needs."
                )
            return self._env.get_wrapper_attr(MASK_METHOD)()
        if self._source != "info":
            return None
        if not (isinstance(info, Mapping) and MASK_KEY in info):
            raise InputError(
                f"`{self._name}` gave no `info[{MASK_KEY!r}]` at step {step} of an episode."
            )
        return info[MASK_KEY]
