"""`reset` and `step`, with a clear error when an env does not follow Gymnasium's API."""

import reprlib
from typing import Any

import numpy as np

from rollcast.envs.recipe import Env
from rollcast.errors import InputError
from rollcast.policy.observations import Flattener, flattener


def observation_flattener(env: Env, name: str) -> Flattener:
    return flattener(env.observation_space, f"observation from `{name}`")


def checked_reset(env: Env, seed: int | None, name: str) -> Any:
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(
            f"`reset` of `{name}` should return (observation, info), not {reprlib.repr(result)}."
        )
    return result[0]


def checked_step(env: Env, action: Any, name: str) -> tuple[Any, float, bool, bool]:
    result = env.step(action)
    try:
        observation, reward, terminated, truncated, _ = result
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        return observation, number, bool(terminated), bool(truncated)
    except (TypeError, ValueError):
        raise InputError(
            f"`step` of `{name}` should return (observation, reward, terminated, truncated, info) "
            f"with one number as the reward, not {reprlib.repr(result)}."
        ) from None
