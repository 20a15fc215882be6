"""The vector env around batched simulations: it adds seeds, the time limit and resets."""

from typing import Any

import numpy as np

from rollcast.envs.batched.simulations import Simulations
from rollcast.envs.replayable import EpisodeEnd
from rollcast.envs.vector import Step, Streams, VectorEnv
from rollcast.envs.watchdog import watched
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.spaces import Array
from rollcast.seeding import draw_seed


class BatchedEnvs(VectorEnv):
    """Its episodes have the seeds of `SeparateEnvs`, and are also reset in the step that ends them.

    A snapshot holds the simulations' state, so a restore replays nothing.
    """

    kind = "batched"

    def __init__(self, simulations: Simulations, num_envs: int, time_limit: int | None) -> None:
        self._simulations, self.num_envs = simulations, num_envs
        self._time_limit = time_limit or np.inf
        self._steps = np.zeros(num_envs, np.int64)
        self._all_valid = np.ones(num_envs, bool)

    @watched
    def start(self, streams: Streams) -> Features:
        self._seeds = [streams(index) for index in range(self.num_envs)]
        self._observations = np.array([self._reset(i) for i in range(self.num_envs)], np.float32)
        return {VECTOR: self._observations}

    @watched
    def step(self, actions: Array) -> Step:
        raw, rewards, terminated = self._simulations.step(actions)
        observations = self._observations = raw.astype(np.float32, order="C")
        self._steps += 1
        truncated = self._steps >= self._time_limit
        endings = []
        for index in (terminated | truncated).nonzero()[0].tolist():
            endings.append(EpisodeEnd({VECTOR: observations[index].copy()}, None, {}))
            observations[index] = self._reset(index)
        features = {VECTOR: observations}
        return Step(features, rewards, terminated, truncated, self._all_valid, endings)

    def _reset(self, index: int) -> Any:
        observation, _ = self._simulations.env.reset(seed=draw_seed(self._seeds[index]))
        self._simulations.copy_from_env(index)
        self._steps[index] = 0
        return observation

    def _arrays(self) -> dict[str, Array]:
        return {**self._simulations.state, "steps": self._steps, "observations": self._observations}

    def snapshot(self) -> Any:
        return {
            "env": type(self._simulations).__name__,
            "arrays": {name: array.copy() for name, array in self._arrays().items()},
            "seeds": [rng.bit_generator.state for rng in self._seeds],
        }

    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        arrays, saved = self._arrays(), snapshot["arrays"]
        # Another version of MuJoCo may keep another state.
        fits = snapshot["env"] == type(self._simulations).__name__ and all(
            array.shape == saved[name].shape for name, array in arrays.items()
        )
        if fits:
            for name, array in arrays.items():
                array[:] = saved[name]
            for rng, state in zip(self._seeds, snapshot["seeds"], strict=True):
                rng.bit_generator.state = state
        return {VECTOR: self._observations}, np.full(self.num_envs, fits)

    def close(self) -> None:
        self._simulations.env.close()
