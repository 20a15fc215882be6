"""The wrappers behind `frame_skip`, `noop_max`, `render_observations` and `tasks`."""

from collections.abc import Callable
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
import numpy as np

from rollcast.envs.watchdog import watched
from rollcast.errors import InputError, missing_extra
from rollcast.preprocessing.masks import MASK_KEY
from rollcast.preprocessing.spec import layout

Env: TypeAlias = gym.Env[Any, Any]
_StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
_MAX_RESET_ATTEMPTS = 100


class FrameSkip(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(
        self, env: Env, repeats: int, on_info: Callable[[Any], None] | None = None
    ) -> None:
        """`on_info` is called with the `info` of every step, the skipped ones too."""
        super().__init__(env)
        self._repeats, self._on_info = repeats, on_info

    def step(self, action: Any) -> _StepResult:
        total: Any = 0.0
        for _ in range(self._repeats):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if self._on_info:
                self._on_info(info)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class NoopReset(gym.Wrapper[Any, Any, Any, Any]):
    """Starts each episode with up to `noop_max` steps of the first action, or of a Box's zeros."""

    def __init__(self, env: Env, noop_max: int) -> None:
        super().__init__(env)
        self._limit = noop_max
        space = env.action_space
        self._noop = np.zeros(space.shape or (), space.dtype) + getattr(space, "start", 0)
        if isinstance(space, gym.spaces.Box):
            self._noop = self._noop.clip(space.low, space.high)
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # not the env's own stream
        for attempt in range(_MAX_RESET_ATTEMPTS):
            observation, info = self.env.reset(seed=None if attempt else seed, options=options)
            for _ in range(self._rng.integers(self._limit + 1)):
                observation, _, terminated, truncated, info = self.env.step(self._noop.copy()[()])
                if terminated or truncated:
                    break
            else:
                return observation, info
        raise InputError(f"`noop_max: {self._limit}` is too long: episodes end during the no-ops.")


class RenderedObservation(gym.ObservationWrapper[Any, Any, Any]):
    """Replaces the observation with the rendered frame, and keeps its action mask if it has one."""

    def __init__(self, env: Env, name: str) -> None:
        super().__init__(env)
        self._name = name
        own = env.observation_space
        self._has_mask = isinstance(own, gym.spaces.Dict) and MASK_KEY in own.spaces
        env.reset(seed=0)  # nothing else tells the picture's size
        self.observation_space = gym.spaces.Box(0, 255, render_frame(env, name).shape, np.uint8)
        if isinstance(own, gym.spaces.Dict) and self._has_mask:
            parts = {"pixels": self.observation_space, MASK_KEY: own[MASK_KEY]}
            self.observation_space = gym.spaces.Dict(parts)

    def observation(self, observation: Any) -> Any:
        picture = render_frame(self.env, self._name)
        return {"pixels": picture, MASK_KEY: observation[MASK_KEY]} if self._has_mask else picture


@watched
def render_frame(env: Env, name: str) -> Any:
    try:
        frame: Any = env.render()
    except NotImplementedError:
        frame = None
    except gym.error.DependencyNotInstalled as error:
        if "pygame" in str(error):
            raise missing_extra(f"Drawing `{name}`", "video") from None
        raise InputError(f"`{name}` cannot be drawn: {error}") from None
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim == 3):
        raise InputError(f"`render` of `{name}` should return a uint8 picture, [height, width, 3].")
    return frame


class TaskSwitch(gym.Wrapper[Any, Any, Any, Any]):
    """Holds one env for each task, built when first needed, and passes calls to the current one."""

    def __init__(self, build: Callable[[int], Env], names: list[str]) -> None:
        super().__init__(build(0))
        self._build, self.names = build, names
        self._envs = {0: self.env}

    def switch_to(self, task: int) -> None:
        if task not in self._envs:
            self._envs[task] = self._build(task)
            for space in ("observation_space", "action_space"):
                expected, found = getattr(self._envs[0], space), getattr(self._envs[task], space)
                if space == "observation_space":  # only actions are scaled to their bounds
                    expected, found = layout(expected), layout(found)
                if expected != found:
                    raise InputError(
                        f"The task `{self.names[task]}` has the `{space}` {found}, but "
                        f"`{self.names[0]}` has {expected}."
                    )
        self.env = self._envs[task]

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def close(self) -> None:
        for env in self._envs.values():
            env.close()


def check_tasks(env: Env) -> None:
    """Build every task's env, to check that all have the same spaces."""
    if isinstance(env, TaskSwitch):
        for task in range(len(env.names)):
            env.switch_to(task)


def begin_task(env: Env, task: int) -> None:
    """Choose the task for the next reset. This does nothing to an env without tasks."""
    if isinstance(env, TaskSwitch):
        env.switch_to(task)
