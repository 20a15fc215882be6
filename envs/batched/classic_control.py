"""The classic-control envs, with their equations applied to NumPy arrays."""

from typing import Any

import numpy as np

from rollcast.envs.batched.simulations import Simulations
from rollcast.envs.tensor.classic_control import equations_of
from rollcast.preprocessing.spaces import Array


class InNumPy(Simulations):
    def __init__(self, env: Any, count: int, threads: int) -> None:
        self.env, self._equations = env, equations_of(env)
        self.name = type(self._equations).__name__
        self._rows = np.zeros((count, len(self._equations.starts)), order="F")  # read by column
        self.state = {"rows": self._rows}

    def copy_from_env(self, index: int) -> None:
        self._rows[index] = self.env.state

    def step(self, actions: Array) -> tuple[Array, Array, Array]:
        no_random: Any = None
        self._rows[:], rewards, terminated = self._equations.step(self._rows, actions, no_random)
        return self._equations.observe(self._rows), rewards, terminated
