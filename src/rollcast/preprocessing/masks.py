"""Action masks, which say which of the discrete actions are legal."""

import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array, Space

MASK_KEY = "action_mask"
ILLEGAL = -1e9  # the logit of an illegal action. With -inf, entropy and KL would be NaN.


def can_be_masked(space: Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def check_mask_argument(mask: Any, source: str) -> None:
    """Require a mask if the policy takes it apart from the observation, and refuse it if not."""
    origins = {"info": f"`info[{MASK_KEY!r}]`", "method": "`env.action_masks()`"}
    if mask is None and source in origins:
        raise InputError(
            f"This policy was trained with masks, so it needs `{MASK_KEY}`: pass {origins[source]}."
        )
    if mask is not None and source not in origins:
        cause = "was trained with no masks" if source == "none" else "has it in the observation"
        raise InputError(f"There is an `{MASK_KEY}`, but this policy {cause}.")


class MaskReader:
    """Checks masks. For MultiDiscrete, the parts' masks come in a tuple or concatenated."""

    def __init__(self, space: Any, name: str) -> None:
        self._space, self._name = space, name
        self._sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self._starts = np.cumsum(self._sizes, dtype=int) - self._sizes.astype(int)
        self.size = int(self._sizes.sum())

    def __call__(self, mask: Any) -> Array:
        try:
            is_in_parts = np.ndim(mask[0]) > 0 and [len(part) for part in mask] == [*self._sizes]
            array = np.concatenate(mask) if is_in_parts else np.asarray(mask)
        except (TypeError, ValueError, LookupError):
            array = np.array(None)
        if array.dtype.kind in "biuf" and array.shape != (self.size,):
            raise InputError(
                f"The {self._name} has shape {array.shape}, but there are {self.size} actions."
            )
        if array.dtype.kind not in "biuf" or ((legal := array.astype(bool)) != array).any():
            raise InputError(
                f"The {self._name} should be {self.size} values of 0 or 1, not "
                f"{reprlib.repr(mask)}."
            )
        return legal

    def require_a_legal_action(self, legal: Array, when: str = "") -> None:
        has_one = np.logical_or.reduceat(legal, self._starts)
        if not has_one.all():
            part = f" for part {has_one.argmin()} of the action" if len(has_one) > 1 else ""
            raise InputError(f"The {self._name} leaves no legal action{part}{when}.")

    def allows(self, legal: Array, action: Any) -> bool:
        return bool(legal[self._starts + np.ravel(action - self._space.start)].all())

    def draw(self, legal: Array, rng: np.random.Generator) -> Any:
        """Sample uniformly from the legal actions in the env's action space."""
        parts = [rng.choice(np.flatnonzero(part)) for part in np.split(legal, self._starts[1:])]
        return (np.reshape(parts, self._space.shape) + self._space.start).astype(self._space.dtype)
