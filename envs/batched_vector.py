"""The vector env around batched simulations: it adds seeds, the time limit and resets."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from rollcast.envs.batched.simulations import MANY_ENVS, Simulations
from rollcast.envs.vector import Endings, Step, Streams, VectorEnv
from rollcast.envs.watchdog import watched
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.spaces import Array
from rollcast.random_streams import Random, draw_key, fold_in
from rollcast.seeding import draw_seed


class BatchedEnvs(VectorEnv):
    """Episodes are reset in the step that ends them. A snapshot holds the simulations' state.

    A few envs get the seeds of `SeparateEnvs`, and so Gymnasium's very episodes. Many envs draw
    their starts from the same distribution, in one call for all that end in a step.
    """

    kind = "batched"

    def __init__(self, simulations: Simulations, num_envs: int, time_limit: int | None) -> None:
        self.simulations, self.num_envs = simulations, num_envs
        self._time_limit: float | Array = time_limit or np.inf
        self._steps = np.zeros(num_envs, np.int64)
        self._all_valid = np.ones(num_envs, bool)

    @classmethod
    @contextlib.contextmanager
    def side_by_side(cls, parts: Sequence[Self]) -> Iterator[Self]:
        """Yield the envs of all these as one, and afterwards give each its state back.

        They are equally many copies of the same env, which draws a seed for each episode.
        """
        first, count = parts[0].simulations, sum(part.num_envs for part in parts)
        whole = cls(type(first)(first.env, count, 1), count, None)
        whole._time_limit = np.repeat([part._time_limit for part in parts], parts[0].num_envs)
        whole._seeds = [rng for part in parts for rng in part._seeds]
        whole.observations = np.empty((count, *parts[0].observations.shape[1:]), np.float32)
        own = [part._arrays() for part in parts]
        for name, array in whole._arrays().items():
            np.concatenate([each[name] for each in own], out=array)
        yield whole
        for name, array in whole._arrays().items():
            for each, rows in zip(own, np.split(array, len(parts)), strict=True):
                each[name][:] = rows

    @watched
    def start(self, streams: Streams) -> Features:
        indices, is_wide = np.arange(self.num_envs), self.num_envs >= MANY_ENVS
        self._seeds: list[np.random.Generator] = []
        if is_wide and self.simulations.resets_many:
            self._keys = fold_in(draw_key(streams(0)), indices)
        else:
            self._seeds = list(map(streams, range(self.num_envs)))
        space: Any = self.simulations.env.observation_space
        self.observations = np.empty((self.num_envs, *space.shape), np.float32)
        self._reset(indices, self.observations)
        return {VECTOR: self.observations}

    @watched
    def step(self, actions: Array) -> Step:
        raw, rewards, terminated = self.simulations.step(actions)
        observations = self.observations = raw.astype(np.float32, order="C")
        self._steps += 1
        truncated = self._steps >= self._time_limit
        endings = None
        if len(ended := (terminated | truncated).nonzero()[0]):
            endings = Endings({VECTOR: observations.take(ended, 0)})
            self._reset(ended, observations)
        features = {VECTOR: observations}
        return Step(features, rewards, terminated, truncated, self._all_valid, endings)

    def _reset(self, indices: Array, observations: Array) -> None:
        """Begin episodes in these envs, and write their first observations."""
        simulations = self.simulations
        if self._seeds:
            for index in indices.tolist():
                observations[index] = simulations.env.reset(seed=draw_seed(self._seeds[index]))[0]
                simulations.copy_from_env(index)
                self._steps[index] = 0
        else:
            self._keys[indices] = keys = fold_in(self._keys[indices], 0)
            observations[indices] = simulations.reset(indices, Random(keys))
            self._steps[indices] = 0

    def _arrays(self) -> dict[str, Array]:
        return {**self.simulations.state, "steps": self._steps, "observations": self.observations}

    def snapshot(self) -> Any:
        return {
            "env": self.simulations.name,
            "arrays": {name: array.copy() for name, array in self._arrays().items()},
            "seeds": [rng.bit_generator.state for rng in self._seeds],
            "keys": None if self._seeds else self._keys.copy(),
        }

    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        arrays, saved = self._arrays(), snapshot["arrays"]
        # Another version of MuJoCo may keep another state.
        fits = snapshot["env"] == self.simulations.name and all(
            array.shape == saved[name].shape for name, array in arrays.items()
        )
        if fits:
            for name, array in arrays.items():
                array[:] = saved[name]
            self._seeds = [np.random.default_rng(0) for _ in snapshot["seeds"]]
            for rng, state in zip(self._seeds, snapshot["seeds"], strict=True):
                rng.bit_generator.state = state
            if not self._seeds:
                self._keys = snapshot["keys"].copy()
        return {VECTOR: self.observations}, np.full(self.num_envs, fits)

    def close(self) -> None:
        self.simulations.env.close()
