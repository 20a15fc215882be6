"""Flattens an observation into one float32 vector, with discrete values one-hot encoded."""

import abc
import functools
import operator
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array, Space, as_array

KeyPath = tuple[Any, ...]  # the keys that lead to a part of an observation


class Flattener(abc.ABC):
    """Checks an observation against its space and flattens it into a new array.

    `batch` is the shape in front of each array: () for one observation, (N,) for a vector env's.
    """

    continuous: Array  # which features come from a Box

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def size(self) -> int:
        return len(self.continuous)

    @abc.abstractmethod
    def __call__(self, observation: Any, batch: tuple[int, ...] = ()) -> Array: ...

    def _checked(self, observation: Any, shape: tuple[int, ...], dtype: type) -> Array:
        array = as_array(observation)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"The {self.name} should be numbers of shape {shape}, not "
                f"{reprlib.repr(observation)}."
            )
        if array.shape != shape:
            raise InputError(f"The {self.name} has shape {array.shape}, but should have {shape}.")
        return array.astype(dtype, order="C")


class _BoxFlattener(Flattener):
    def __init__(self, space: spaces.Box | spaces.MultiBinary, name: str) -> None:
        super().__init__(name)
        self._shape = space.shape
        self._is_binary = isinstance(space, spaces.MultiBinary)
        self._is_vector = len(self._shape) == 1 and not self._is_binary
        self.continuous = np.full(int(np.prod(space.shape)), not self._is_binary)

    def __call__(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        is_floats = type(observation) is np.ndarray and observation.dtype.kind == "f"
        if is_floats and self._is_vector and observation.shape == self._shape and not batch:
            return np.array(observation, np.float32)  # the usual case, which needs no further check
        array = self._checked(observation, batch + self._shape, np.float32)
        if self._is_binary and not ((array == 0) | (array == 1)).all():
            raise InputError(f"The {self.name} should hold only 0 and 1, not {array.tolist()}.")
        return array if len(self._shape) == 1 else array.reshape(*batch, -1)


class _OneHotFlattener(Flattener):
    def __init__(self, sizes: Array, starts: Array, name: str) -> None:
        super().__init__(name)
        self._shape = sizes.shape
        self._sizes = sizes.astype(np.int64).ravel()
        self._starts = starts.astype(np.int64).ravel()
        self._offsets = np.cumsum(self._sizes) - self._sizes
        self.continuous = np.zeros(self._sizes.sum(), bool)

    def __call__(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        values = self._checked(observation, batch + self._shape, np.float64)
        index = values.reshape(-1, len(self._sizes)) - self._starts
        if not ((index >= 0) & (index < self._sizes) & (index == np.floor(index))).all():
            last = self._starts + self._sizes - 1
            raise InputError(
                f"The {self.name} should be whole numbers from {self._starts.squeeze().tolist()} "
                f"to {last.squeeze().tolist()}, not {reprlib.repr(observation)}."
            )
        flat = np.zeros((len(index), self.size), np.float32)
        flat[np.arange(len(index))[:, None], index.astype(np.int64) + self._offsets] = 1
        return flat.reshape(*batch, -1)


class _EmptyFlattener(Flattener):
    continuous = np.zeros(0, bool)

    def __call__(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        return np.zeros((*batch, 0), np.float32)


class _NestedFlattener(Flattener):
    def __init__(
        self, space: spaces.Dict | spaces.Tuple, name: str, without: Collection[KeyPath]
    ) -> None:
        super().__init__(name)
        self._is_dict = isinstance(space, spaces.Dict)
        if not (parts := _parts_of(space)):
            raise InputError(f"The {name} is an empty {type(space).__name__} space.")
        self._parts = {
            key: flattener(part, f"{name}[{key!r}]", [p[1:] for p in without if p[0] == key])
            for key, part in parts.items()
        }
        self.continuous = np.concatenate([part.continuous for part in self._parts.values()])

    def __call__(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        if self._is_dict:
            fits = isinstance(observation, Mapping) and observation.keys() == self._parts.keys()
        else:
            is_sequence = isinstance(observation, tuple | list) or np.ndim(observation) > 0
            fits = is_sequence and len(observation) == len(self._parts)
        if not fits:
            expected = f"a tuple of {len(self._parts)} parts"
            if self._is_dict:
                expected = f"a dict with the keys {list(self._parts)}"
            got = list(observation) if isinstance(observation, Mapping) else observation
            raise InputError(f"The {self.name} should be {expected}, not {reprlib.repr(got)}.")
        flat = [part(observation[key], batch) for key, part in self._parts.items()]
        return np.concatenate(flat, axis=-1)


def _parts_of(space: spaces.Dict | spaces.Tuple) -> dict[Any, Space]:
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))


def leaves(space: Space) -> dict[KeyPath, Space]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {(): space}
    parts = _parts_of(space).items()
    return {(key, *place): leaf for key, part in parts for place, leaf in leaves(part).items()}


def part_at(observation: Any, place: KeyPath) -> Any:
    return functools.reduce(operator.getitem, place, observation)


def flattener(
    space: Space, name: str = "observation", without: Collection[KeyPath] = ()
) -> Flattener:
    """Return the `Flattener` for a space. It skips the parts at the key paths in `without`."""
    if () in without:
        return _EmptyFlattener(name)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _BoxFlattener(space, name)
    if isinstance(space, spaces.Discrete):
        return _OneHotFlattener(np.array(space.n), np.array(space.start), name)
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHotFlattener(space.nvec, space.start, name)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return _NestedFlattener(space, name, without)
    raise InputError(
        f"The {name} has an unsupported space, {space}. Observations can be Box, Discrete, "
        "MultiDiscrete, MultiBinary, for an actor-critic also Graph, or a Dict or Tuple of those."
    )


def checked_numbers(value: Any, shape: tuple[int, ...], name: str) -> Array:
    array = as_array(value)
    fits = array.shape == shape or (not shape and array.shape == (1,))
    if array.dtype.kind not in "biuf" or not fits or not (np.abs(array) < 3e38).all():
        wanted = f"finite numbers of shape {shape}" if shape else "a finite number"
        found = f"shape {array.shape}" if array.size > 4 and not fits else repr(value)[:80]
        raise InputError(f"{name} should be {wanted}, not {found}.")
    return array.astype(np.float32).reshape(shape)
