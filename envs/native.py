"""Adapts a native vector env: a Gymnasium `vector_entry_point`, which steps all copies at once."""

import reprlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from rollcast.envs import atari
from rollcast.envs.info_metrics import missing_column
from rollcast.envs.recipe import EnvRecipe
from rollcast.envs.vector import Endings, Step, Streams, VectorEnv
from rollcast.envs.watchdog import watched
from rollcast.errors import InputError
from rollcast.preprocessing.features import Features, index_features
from rollcast.preprocessing.observation_reader import ObservationReader
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import PolicySpec
from rollcast.seeding import draw_seed

# The attributes that hold all of an env's state, beside its generator. The copies share that
# generator, so one episode cannot be replayed alone.
_STATE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    CartPoleVectorEnv: ("state", "steps", "prev_done"),
}


class NativeEnvs(VectorEnv):
    """A native vector env resets on the step after an episode ends, and ignores that action."""

    family = "native"  # how every `kind` of it begins

    def __init__(
        self, env: gym.vector.VectorEnv[Any, Any, Any], recipe: EnvRecipe, spec: PolicySpec
    ) -> None:
        self.env = env
        self.num_envs, self.info_columns, self._name = (
            env.num_envs,
            recipe.info_columns,
            recipe.name,
        )
        self.kind = f"{self.family} {type(env).__name__}"
        self._read = ObservationReader(spec, f" from `{recipe.name}`")
        self._is_atari = recipe.settings.is_atari
        self._attributes = _STATE_ATTRIBUTES.get(type(env))

    @watched
    def start(self, streams: Streams) -> Features:
        seed = draw_seed(streams(0))
        raw, _ = self.env.reset(seed=seed % atari.SEEDS if self._is_atari else seed)
        self._ended = np.zeros(self.num_envs, bool)
        return self._read_batch(raw)

    @watched
    def step(self, actions: Array) -> Step:
        return self._result(*self.env.step(actions), valid=~self._ended)

    def _result(
        self, raw: Any, rewards: Array, terminated: Array, truncated: Array, info: Any, valid: Array
    ) -> Step:
        observations = self._read_batch(raw)
        ended = self._ended = np.logical_or(terminated, truncated)
        endings = Endings(index_features(observations, ended)) if ended.any() else None
        columns = self._columns_in(info, valid) if self.info_columns else ()
        return Step(observations, rewards, terminated, truncated, valid, endings, columns)

    def _read_batch(self, raw: Any) -> Features:
        self._observations = self._read(raw, batch=(self.num_envs,), copies_images=False)
        return self._observations

    def _columns_in(self, info: dict[str, Any], valid: Array) -> Array:
        """In Gymnasium's form, `info["_cost"]` tells which envs have an `info["cost"]`."""
        columns = np.zeros((self.num_envs, len(self.info_columns)))
        for index, name in enumerate(self.info_columns if valid.any() else ()):
            if name not in info or (f"_{name}" in info and not info[f"_{name}"][valid].all()):
                raise missing_column(name, info.keys() - {name}, self._name)
            values = np.asarray(info[name])
            if values.shape != valid.shape or values.dtype.kind not in "biuf":
                raise InputError(
                    f"`info[{name!r}]` of `{self._name}` should have one number for each env, not "
                    f"{reprlib.repr(info[name])}."
                )
            columns[valid, index] = values[valid]
        return columns

    def snapshot(self) -> Any:
        if self._attributes is None:
            return None
        return {
            "attributes": {name: getattr(self.env, name).copy() for name in self._attributes},
            "generator": self.env.np_random.bit_generator.state,
            "ended": self._ended,
            "observations": self._observations,
        }

    def restore(self, snapshot: Any) -> tuple[Features, Array]:
        for name in self._attributes or ():
            setattr(self.env, name, snapshot["attributes"][name].copy())
        self.env.np_random.bit_generator.state = snapshot["generator"]
        self._ended, self._observations = snapshot["ended"], snapshot["observations"]
        return self._observations, np.ones(self.num_envs, bool)

    def close(self) -> None:
        self.env.close()
