"""A function from an observation to one of the legal actions, each equally often."""

import copy
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.preprocessing.masks import MASK_KEY, MaskReader
from rollcast.preprocessing.spaces import Array, Space
from rollcast.settings.sections import MaskSource


class RandomActions:
    def __init__(self, space: Space, mask_source: MaskSource, seed: int) -> None:
        self._space, self._source = copy.deepcopy(space), mask_source
        self._masks = None if mask_source == "none" else MaskReader(space, "action mask")
        self._rng = np.random.default_rng(seed)
        self._space.seed(seeding.draw_seed(self._rng))

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        action = self._space.sample()
        if self._masks is None:
            return action
        legal = self._masks(self._mask_in(observation, action_mask))
        self._masks.require_a_legal_action(legal)
        return self._masks.draw(legal, self._rng, action)

    def legal(self, observation: Any, action_mask: Any = None) -> Array | None:
        """Return the concatenated mask that it obeys, if there is one."""
        masks = self._masks
        return masks(self._mask_in(observation, action_mask))[masks.logits] if masks else None

    def _mask_in(self, observation: Any, action_mask: Any) -> Any:
        return observation[MASK_KEY] if self._source == "observation" else action_mask
