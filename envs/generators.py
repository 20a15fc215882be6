"""Gives each training env its own state of `random` and `np.random`, which many envs draw from.

If envs shared that state, an episode could not be played again by itself, as a resume must do.
The state is swapped at every step, so this is a faster form of `seeding.GlobalGenerators`.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class EnvGenerators:
    """Inside `with`, the global generators are this env's. Call it within `restoring_globals`."""

    def __init__(self, seed: int) -> None:
        self._numpy = np.random.MT19937(seed)
        self._python = random.Random(seed).getstate()
        self._next_word = random.Random(seed).getrandbits(32)
        self._has_drawn = False

    def seed(self, seed: int) -> None:
        """Start both streams again. This is for use inside `with`."""
        np.random.seed(seed)
        random.seed(seed)
        self._python, self._next_word = random.getstate(), random.getrandbits(32)
        random.setstate(self._python)

    def state(self) -> dict[str, Any]:
        version, words, spare_normal = self._python
        return {"numpy": self._numpy.state, "python": [version, np.array(words), spare_normal]}

    def restore(self, state: dict[str, Any]) -> None:
        version, words, spare_normal = state["python"]
        self._numpy.state = state["numpy"]
        self._python = (version, tuple(words.tolist()), spare_normal)
        probe = random.Random()
        probe.setstate(self._python)
        self._next_word = probe.getrandbits(32)

    def __enter__(self) -> None:
        set_bit_generator(self._numpy)  # this drops a spare normal, in a replay as well
        random.setstate(self._python)

    def __exit__(self, *_: object) -> None:
        # `getstate` takes longer than a small env's step. The next word shows whether it is needed.
        self._has_drawn = self._has_drawn or self._stream_has_moved()
        if self._has_drawn:
            self._python = random.getstate()

    def _stream_has_moved(self) -> bool:
        if random.getrandbits(32) == self._next_word:
            return False
        version, (*words, position), spare_normal = random.getstate()
        random.setstate((version, (*words, position - 1), spare_normal))  # puts the word back
        return True


class UnusedGenerators(contextlib.nullcontext[None]):
    """Takes the place of `EnvGenerators` for an env that is known not to need them."""

    def seed(self, seed: int) -> None: ...


@contextlib.contextmanager
def restoring_globals() -> Iterator[None]:
    python, numpy = random.getstate(), get_bit_generator()
    try:
        yield
    finally:
        random.setstate(python)
        set_bit_generator(numpy)
