"""Atari through ale-py's vector env, which also does the standard preprocessing.

A single game is a vector of one, so that evaluation sees the very frames that training saw.
"""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollcast.envs.options import one_of, whole_number
from rollcast.errors import InputError, suggestion
from rollcast.settings.sections import EnvironmentSettings

SEEDS = 2**30  # ALE takes 31 bits, and adds each env's index
_WHOLE_GAMES = "reported returns are those of whole games"
_RESERVED_KEYS = {
    "frameskip": "use `frame_skip`",
    "noop_max": "use `noop_max`, beside `env_config`",
    "reward_clipping": "use `clip_rewards`, which leaves reported returns unclipped",
    "episodic_life": _WHOLE_GAMES,
    "life_loss_info": _WHOLE_GAMES,
    **dict.fromkeys(("num_envs", "batch_size", "autoreset_mode"), "Rollcast sets it"),
}


def make_vector_env(spec: EnvSpec, settings: EnvironmentSettings, count: int, threads: int) -> Any:
    from ale_py.vector_env import AtariVectorEnv

    known = inspect.signature(AtariVectorEnv).parameters
    for key in settings.env_config:
        if key in _RESERVED_KEYS or key not in known:
            hint = f": {_RESERVED_KEYS[key]}." if key in known else f".{suggestion(key, known)}"
            raise InputError(f"`{spec.id}` takes no `env_config.{key}`{hint}")
        _check_value(key, settings.env_config[key], known[key].default)
    own = {
        "frameskip": settings.frame_skip or 4,
        "noop_max": 30 if settings.noop_max is None else settings.noop_max,
        "reward_clipping": False,
        "num_threads": min(threads, count),  # by default ALE takes every core of the machine
    }
    return AtariVectorEnv(num_envs=count, **{**spec.kwargs, **own, **settings.env_config})


def _check_value(key: str, value: Any, default: Any) -> None:
    """Check a value against the type of its default. ALE hangs on some, like `stack_num: 0`."""
    if isinstance(default, bool):
        one_of(key, value, False, True)
    elif isinstance(default, int):
        whole_number(key, value, min(default, 1))
    elif isinstance(default, float) and not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InputError(f"`env_config.{key}` should be from 0 to 1, not {value!r}.")


class SingleAtariEnv(gym.Env[Any, Any]):
    def __init__(self, spec: EnvSpec, settings: EnvironmentSettings, render_mode: Any) -> None:
        if render_mode == "human":
            raise InputError("Atari cannot be shown in a window. Record it with --video.")
        self._envs = make_vector_env(spec, settings, 1, 1)
        self.render_mode = render_mode
        self.metadata = {"render_fps": 60 / (settings.frame_skip or 4)}
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        (self._frames,), info = self._envs.reset(seed=int(self.np_random.integers(SEEDS)))
        return self._frames, {key: values[0] for key, values in info.items()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        *columns, info = self._envs.step(np.array([action], self.action_space.dtype))
        self._frames, reward, terminated, truncated = (column[0] for column in columns)
        return self._frames, reward, terminated, truncated, {k: v[0] for k, v in info.items()}

    def render(self) -> Any:
        """Return the newest preprocessed frame, since the vector env gives no raw one."""
        frame = self._frames[-1]
        return frame if frame.ndim == 3 else np.stack([frame] * 3, -1)
