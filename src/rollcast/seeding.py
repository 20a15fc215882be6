"""Independent random streams from one run seed."""

import contextlib
import enum
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

_States = tuple[Any, Any]  # of `random` and `np.random`


class Stream(enum.IntEnum):
    """The uses of randomness. Changing a number here would change what every seed gives."""

    WEIGHTS = 0
    ENV = 1
    ACTIONS = 2
    LEARNER = 3
    EVALUATION = 4
    EXPLORATION = 5
    GLOBALS = 6
    SEARCH = 7
    REPEATS = 8
    CONFIRMATION = 9
    MUTATION = 10
    SWEEP = 11
    DATA_ORDER = 12
    HELD_OUT = 13
    WINDOWS = 14
    LEARNER_GLOBALS = 15
    DRIVER_GLOBALS = 16
    ENV_GLOBALS = 17


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return the stream for one use at one position, such as (runner, env).

    Adding an index to the seed instead would make env 1 of seed 0 replay env 0 of seed 1.
    """
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a seed of 32 bits, the most that every simulator accepts."""
    return int(rng.integers(2**32))


def seed_globals(seed: int) -> None:
    """Seed `random` and `np.random`. This is for use inside `GlobalGenerators.active`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


class GlobalGenerators:
    """A private state of `random` and `np.random`, for users' code that draws from those.

    It is swapped in for a block at a time, so the program that runs Rollcast keeps its own streams.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._seeds = draw_seed(rng), draw_seed(rng)
        self._states: _States | None = None  # once it has been used

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = _read_states()
        if self._states:
            _write_states(self._states)
        else:  # many times faster than building generators
            random.seed(self._seeds[0])
            np.random.seed(self._seeds[1])
        try:
            yield
        finally:
            self._states = _read_states()
            _write_states(outer)

    def were_drawn_from(self) -> bool:
        if self._states is None:
            return False
        python, (_, key, position, *_) = self._states
        _, first_key, first_position, *_ = np.random.RandomState(self._seeds[1]).get_state()
        is_same = position == first_position and np.array_equal(key, first_key)
        return not (is_same and python == random.Random(self._seeds[0]).getstate())


def _read_states() -> _States:
    return random.getstate(), np.random.get_state()


def _write_states(states: _States) -> None:
    python, (name, key, *rest) = states
    random.setstate(python)
    np.random.set_state((name, key.tolist(), *rest))  # NumPy reads a list faster than an array
