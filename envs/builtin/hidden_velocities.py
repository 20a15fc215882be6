"""Classic control with positions only, so that a policy must remember to know how things move."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleEnv
from gymnasium.envs.classic_control.pendulum import PendulumEnv


class _PositionsOnly(gym.Env[Any, Any]):
    _positions: slice

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        super().__init__(render_mode=render_mode, **options)  # type: ignore[call-arg]
        whole: Any = self.observation_space
        self.observation_space = spaces.Box(whole.low[self._positions], whole.high[self._positions])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[self._positions], info

    def step(self, action: Any) -> Any:
        observation, *others = super().step(action)
        return observation[self._positions], *others


class CartPoleNoVelocity(_PositionsOnly, CartPoleEnv):
    metadata = CartPoleEnv.metadata
    _positions = slice(0, 4, 2)


class PendulumNoVelocity(_PositionsOnly, PendulumEnv):
    metadata = PendulumEnv.metadata
    _positions = slice(0, 2)
