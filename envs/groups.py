"""A runner's separate envs, which take the same calls in this process and in subprocesses."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from rollcast.envs.generators import restoring_globals
from rollcast.envs.replayable import SeededEnv

BuildEnv = Callable[[int], SeededEnv]  # from the env's index


class EnvGroup(Protocol):
    num_envs: int

    def call(self, method: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        """Call a method of the envs' class on every env, as `map` would."""

    def call_one(self, index: int, method: Callable[..., Any], *arguments: Any) -> Any: ...

    def close(self) -> None: ...


class InProcessEnvs(EnvGroup):
    def __init__(self, build: BuildEnv, num_envs: int) -> None:
        self.num_envs = num_envs
        with restoring_globals():
            self.envs = [build(index) for index in range(num_envs)]

    def call(self, method: Callable[..., Any], *arguments: Iterable[Any]) -> list[Any]:
        with restoring_globals() if self.envs[0].swaps_generators else contextlib.nullcontext():
            return [method(*row) for row in zip(self.envs, *arguments, strict=True)]

    def call_one(self, index: int, method: Callable[..., Any], *arguments: Any) -> Any:
        with restoring_globals():
            return method(self.envs[index], *arguments)

    def close(self) -> None:
        self.call(SeededEnv.close)
