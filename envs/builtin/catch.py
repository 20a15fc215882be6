"""A pixel task that is learned in about a minute."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envs.options import one_of

_CELLS, _CELL_PIXELS = 8, 6
_BALL, _PADDLE = (255, 220, 60), (60, 140, 255)


class Catch(gym.Env[Any, Any]):
    """Move a paddle left or right, or not, under a falling ball: 1 for a catch, -1 for a miss."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = one_of("render_mode", render_mode, None, "rgb_array")
        side = _CELLS * _CELL_PIXELS
        self.observation_space = spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = 0
        self._column, self._paddle = self.np_random.integers(_CELLS, size=2)
        return self._picture(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action), 0), _CELLS - 1)
        self._row += 1
        has_landed = self._row == _CELLS - 1
        reward = has_landed * (1.0 if self._paddle == self._column else -1.0)
        return self._picture(), reward, has_landed, False, {}

    def render(self) -> Any:
        return self._picture() if self.render_mode else None

    def _picture(self) -> Any:
        cells = np.zeros((_CELLS, _CELLS, 3), np.uint8)
        cells[-1, self._paddle] = _PADDLE
        cells[self._row, self._column] = _BALL
        return cells.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)
