"""An env that needs both a recurrent policy and action masks."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.envs.options import whole_number


class CueRecall(gym.Env[Any, Any]):
    """See one of `cues` signs, act for `delay` more steps with nothing to see, and then name it.

    At each step a random half of the actions is legal. The right answer earns 1, and a wrong one
    0. An illegal action ends the episode with -1.
    """

    def __init__(self, cues: int = 6, delay: int = 6) -> None:
        self._cues, self._delay = whole_number("cues", cues, 4), whole_number("delay", delay, 0)
        self._blank, self._question = cues, cues + 1
        self.action_space = spaces.Discrete(cues)
        self.observation_space = spaces.Dict(
            sign=spaces.Discrete(cues + 2), action_mask=spaces.MultiBinary(cues)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(self._cues))
        self._steps = 0
        return self._show(self._cue), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        is_illegal = action not in self._legal
        is_answer = self._steps > self._delay
        is_right = is_answer and bool(action == self._cue)
        self._steps += 1
        observation = self._show(self._question if self._steps > self._delay else self._blank)
        info = {"success": is_right, "illegal": is_illegal}
        return observation, float(is_right - is_illegal), is_answer or is_illegal, False, info

    def _show(self, sign: int) -> dict[str, Any]:
        self._legal = self.np_random.permutation(self._cues)[: self._cues // 2]
        if sign == self._question and self._cue not in self._legal:
            self._legal[0] = self._cue
        mask = np.zeros(self._cues, np.int8)
        mask[self._legal] = 1
        return {"sign": sign, "action_mask": mask}
