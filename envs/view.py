"""Shows a user's code the separate envs behind a runner, as a Gymnasium vector env."""

from collections.abc import Callable
from typing import Any, NoReturn

import gymnasium as gym
from gymnasium.vector.utils import batch_space

from rollcast.envs.groups import EnvGroup, InProcessEnvs
from rollcast.envs.recipe import Env
from rollcast.envs.replayable import SeededEnv
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Space


class VectorEnvView(gym.vector.VectorEnv[Any, Any, Any]):
    """Has the `envs`, `call`, `get_attr` and `set_attr` of Gymnasium's `SyncVectorEnv`."""

    def __init__(self, envs: list[Env] | EnvGroup, observations: Space, actions: Space) -> None:
        self._source = envs
        self.num_envs = len(envs) if isinstance(envs, list) else envs.num_envs
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)

    @property
    def envs(self) -> list[Env]:
        if isinstance(self._source, list):
            return self._source
        if isinstance(self._source, InProcessEnvs):
            return [each.env for each in self._source.envs]
        raise InputError(
            "With `gym_env_vectorize_mode: async` the envs are in other processes. Use `call`, "
            "`get_attr` or `set_attr`."
        )

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._map(_call, [(name, args, kwargs)] * self.num_envs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each env. Anything else is the value for all."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(f"`set_attr` got {len(values)} values for {self.num_envs} envs.")
        self._map(_set, [(name, value) for value in values])

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def step(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("Only the env runner steps and resets its envs. Call its `sample()`.")

    reset = step

    def _map(self, function: Callable[..., Any], arguments: list[Any]) -> tuple[Any, ...]:
        if isinstance(self._source, list):
            return tuple(function(env, *own) for env, own in zip(self.envs, arguments, strict=True))
        answers = self._source.call(_attempt, [function] * self.num_envs, arguments)
        for error, _ in answers:
            if error:
                raise error
        return tuple(result for _, result in answers)


def _attempt(env: SeededEnv, function: Callable[..., Any], arguments: Any) -> tuple[Any, Any]:
    """Return the error or the result, since raising would end an env's subprocess."""
    try:
        return None, env.apply(function, *arguments)
    except Exception as error:
        return error, None


def _call(env: Env, name: str, args: Any, kwargs: Any) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def _set(env: Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)
