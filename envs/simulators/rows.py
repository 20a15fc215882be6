"""Shows a simulator's envs as single Gymnasium envs, to evaluate in or to look at."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch.utils._pytree import tree_map

from rollcast.envs.simulators.conventions import attribute
from rollcast.envs.simulators.simulator import Simulator
from rollcast.envs.simulators.steps import Stepped
from rollcast.errors import InputError
from rollcast.preprocessing.masks import MASK_KEY, MASK_METHOD
from rollcast.preprocessing.observations import leaves, part_at


class Rows:
    """Steps a simulator, and keeps on the host what its first `count` envs gave."""

    def __init__(self, simulator: Simulator, count: int) -> None:
        self.simulator, self.count = simulator, count
        self.results: dict[int, tuple[Any, ...]] = {}
        """What `step` of each env is to return, by its place."""
        self._read_present()

    def reset(self, seed: int) -> None:
        self.simulator.reset(seed)
        self._read_present()

    def step(self, chosen: Mapping[int, Any]) -> None:
        """Take these actions, by the places of their envs. The other envs idle."""
        simulator, before = self.simulator, self.observations
        actions, places = simulator.idle_actions(), list(chosen)
        for path in leaves(simulator.action_space):
            batch = part_at(actions, path).numpy()
            own = [part_at(action, path) for action in chosen.values()]
            batch[places] = np.reshape(own, (len(places), *batch.shape[1:]))
        step = simulator.step(actions)
        self._read_present()
        final = self.observations
        if not simulator.resets_in_next_step:
            final = before if (given := step.final_observations()) is None else self._on_host(given)
        rewards, terminated, truncated = self._on_host(
            (step.rewards, step.terminated, step.truncated)
        )
        numbers = self._numbers(step)
        for place in places:
            seen = final if terminated[place] or truncated[place] else self.observations
            info = {name: row[place] for name, (row, has) in numbers.items() if has[place]}
            ending = (rewards[place], terminated[place], truncated[place])
            self.results[place] = (_row(seen, place), *ending, info | self.mask_info(place))

    def mask_info(self, place: int) -> dict[str, Any]:
        return {MASK_KEY: _row(self.masks["info"], place)} if "info" in self.masks else {}

    def _read_present(self) -> None:
        self.observations = self._on_host(self.simulator.observations)
        masks = {source: self.simulator.mask(source) for source in ("info", "method")}
        self.masks = {k: self._on_host(mask) for k, mask in masks.items() if mask is not None}

    def _numbers(self, step: Stepped) -> dict[str, Any]:
        numbers = {}
        for name in step.info_names():
            with contextlib.suppress(InputError):  # `info` may hold anything
                numbers[name] = self._on_host(step.info_values(name))
        return numbers

    def _on_host(self, batch: Any) -> Any:
        def copied(part: torch.Tensor) -> Any:
            own = part[: self.count]
            return (own.float() if own.dtype == torch.bfloat16 else own).numpy(force=True).copy()

        return tree_map(copied, batch)


def _row(batch: Any, place: int) -> Any:
    return tree_map(lambda part: part[place], batch)


class SimulatedEnv(gym.Env[Any, Any]):
    """One of a simulator's envs. It reports what `rows` was last made to do, and does nothing."""

    def __init__(self, rows: Rows, place: int = 0) -> None:
        self.rows, self.place, simulator = rows, place, rows.simulator
        self.observation_space = simulator.observation_space
        self.action_space = copy.deepcopy(simulator.action_space)  # it has a generator
        self.metadata = dict(attribute(simulator.env, "metadata") or {})
        if "method" in rows.masks:
            setattr(self, MASK_METHOD, lambda: _row(rows.masks["method"], place))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return _row(self.rows.observations, self.place), self.rows.mask_info(self.place)

    def step(self, action: Any) -> Any:
        if self.place not in self.rows.results:
            name = self.rows.simulator.name
            raise InputError(f"`{name}` is a batched simulator, and this needs a single env.")
        return self.rows.results.pop(self.place)

    def render(self) -> Any:
        return self.rows.simulator.render()
