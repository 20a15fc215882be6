"""Action masks, which say which of the discrete actions are legal."""

import itertools
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.action_spaces import (
    action_parts,
    flatten_action,
    is_categorical,
    is_nested,
    nest,
    unflatten_action,
)
from rollcast.preprocessing.observations import leaves
from rollcast.preprocessing.spaces import Array, Space, as_array

MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
ILLEGAL = -1e9  # the logit of an illegal action. With -inf, entropy and KL would be NaN.


def can_be_masked(space: Space) -> bool:
    return any(map(is_categorical, leaves(space).values()))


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
    """Checks masks, and lays them over the outputs of the action head.

    A mask has a value for each choice of each categorical part. It comes concatenated, or in the
    dicts and tuples of the action, where None or a missing key leaves a part unmasked.
    """

    def __init__(self, space: Space, name: str, free_log_std: bool = True) -> None:
        self._space, self._name = space, name
        self.entries: list[slice] = []  # the logits of each categorical entry of the action
        self._labels: list[str] = []
        columns, starts, stop = list[int](), list[int](), 0
        for part in action_parts(space):
            if not part.sizes:
                stop += part.width * (2 if part.is_continuous and not free_log_std else 1)
                continue
            self.entries += [slice(stop, stop := stop + size) for size in part.sizes]
            columns += range(part.columns.start, part.columns.stop)
            starts += part.starts.tolist()
            keys = "".join(f"[{key!r}]" for key in part.place)
            whole = f"`action{keys}`" if keys else "the action"
            self._labels += [
                f" for part {index} of {whole}" if part.width > 1 else keys and f" for {whole}"
                for index in range(part.width)
            ]
        self.width = stop
        """The number of the head's outputs."""
        self.logits = np.concatenate([np.arange(each.start, each.stop) for each in self.entries])
        """The index among them of each value of a concatenated mask."""
        self.size = len(self.logits)
        self._columns, self._starts = np.array(columns), np.array(starts)
        self._firsts = np.array([entry.start for entry in self.entries])
        self._firsts_in_mask = np.searchsorted(self.logits, self._firsts)

    def __call__(self, mask: Any) -> Array:
        """Return whether each of the head's outputs is legal. Only a logit can be illegal."""
        array = self.concatenated(mask)
        if ((legal := array.astype(bool)) != array).any():
            raise self._not_a_mask(mask, self.size, "")
        if self.size == self.width:
            return legal
        spread = np.ones(self.width, bool)
        spread[self.logits] = legal
        return spread

    def allows_encoded(self, legal: Array, actions: Array) -> Array:
        """Return whether each row's mask allows its action, which `ActionCoding` has encoded."""
        choices = actions.reshape(len(actions), -1)[:, self._columns].astype(np.int64)
        return np.asarray(np.take_along_axis(legal, self._firsts + choices, 1).all(1))

    def concatenated(self, mask: Any, unmasked: int = 1) -> Array:
        """Join the parts of a mask, with the value `unmasked` for the parts that it leaves out."""
        if is_nested(self._space) and mask is not None:
            return self._joined(self._space, mask, "", unmasked)
        return self._numbers(mask, self.size, "")

    def places_in(self, space: Space) -> Array:
        """Return where each choice is in the flattened parts of a mask of this space, or -1."""
        numbers, shapes = itertools.count(), [leaf.shape or () for leaf in leaves(space).values()]
        numbered = [np.fromiter(numbers, int, math.prod(shape)).reshape(shape) for shape in shapes]
        return self.concatenated(nest(space, numbered), unmasked=-1)

    def _joined(self, space: Any, mask: Any, keys: str, unmasked: int) -> Array:
        size = sum(_choices_in(leaf) for leaf in leaves(space).values())
        if mask is None:
            return np.full(size, unmasked)
        if not size:
            raise InputError(f"The {self._name} has a part {keys}, but {space} takes no mask.")
        given: dict[Any, Any]
        if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
            if unknown := [key for key in mask if key not in space.spaces]:
                raise InputError(
                    f"The {self._name} has a part {keys}[{unknown[0]!r}], but the action has only "
                    f"{list(space.spaces)} there."
                )
            given = {key: mask.get(key) for key in space.spaces}
        elif isinstance(space, spaces.Tuple) and _is_in_parts(mask):
            given = dict.fromkeys(range(len(space)))
            # An observation space cannot hold a None, so those of Box parts may be left out.
            places = [i for i in given if len(mask) == len(space) or can_be_masked(space[i])]
            if len(mask) != len(places):
                raise InputError(
                    f"The {self._name} has {len(mask)} parts{keys and f' in {keys}'}, but the "
                    f"action has {len(space)}."
                )
            given |= zip(places, mask, strict=True)
        else:
            return self._numbers(mask, size, keys, space)
        return np.concatenate(
            [self._joined(space[k], part, f"{keys}[{k!r}]", unmasked) for k, part in given.items()]
        )

    def _numbers(self, mask: Any, size: int, keys: str, space: Space | None = None) -> Array:
        array, space = as_array(mask), self._space if space is None else space
        if array.ndim != 1 and not is_nested(space):  # perhaps one mask for each entry
            sizes = action_parts(space)[0].sizes
            if _is_in_parts(mask) and [as_array(part).shape for part in mask] == [*zip(sizes)]:
                array = np.concatenate(mask)
        if array.dtype.kind not in "biuf":
            raise self._not_a_mask(mask, size, keys)
        if array.shape != (size,):
            raise InputError(
                f"The {self._name} has shape {array.shape}{keys and f' in {keys}'}, but there are "
                f"{size} actions."
            )
        return array

    def _not_a_mask(self, mask: Any, size: int, keys: str) -> InputError:
        return InputError(
            f"The {self._name} should be {size} values of 0 or 1{keys and f' in {keys}'}, not "
            f"{reprlib.repr(mask)}."
        )

    def require_a_legal_action(self, legal: Array, when: str = "") -> None:
        choices = legal if self.size == self.width else legal[self.logits]
        has_one = np.logical_or.reduceat(choices, self._firsts_in_mask)
        if not has_one.all():
            part = self._labels[has_one.argmin()]
            raise InputError(f"The {self._name} leaves no legal action{part}{when}.")

    def allows(self, legal: Array, action: Array) -> bool:
        """Say whether an action is legal. One of a Dict or Tuple space is given flat."""
        indices = np.ravel(action)[self._columns].astype(np.int64) - self._starts
        return bool(legal[self._firsts + indices].all())

    def draw(self, legal: Array, rng: np.random.Generator, sample: Any) -> Any:
        """Return `sample`, an action, with each categorical entry drawn from the legal ones."""
        flat = flatten_action(self._space, sample)
        chosen = [rng.choice(np.flatnonzero(legal[entry])) for entry in self.entries]
        flat[self._columns] = self._starts + chosen
        return unflatten_action(self._space, flat)


def _choices_in(leaf: Space) -> int:
    return sum(action_parts(leaf)[0].sizes)


def _is_in_parts(mask: Any) -> bool:
    is_sequence = isinstance(mask, tuple | list) or np.ndim(mask) > 0
    return is_sequence and not all(map(np.isscalar, mask))
