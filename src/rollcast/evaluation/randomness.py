"""Finds out whether a user's function draws random numbers, without calling it a second time."""

import gc
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_MOST_OBJECTS = 20_000  # the nearest ones, so that a large table of values costs little
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# Code that uses one of these names may draw from a generator that is gone when it returns.
_SOURCES = {"default_rng", "Generator", "RandomState", "Random", "SystemRandom", "PRNGKey"}
_SOURCES |= {"sample", "secrets", "urandom", "uuid4", "randbelow"}


class RandomnessWatch:
    """Watches the generators that some objects refer to, apart from `random` and `np.random`."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._before = self._states()

    def may_have_drawn(self) -> bool:
        return self._before is None or self._states() != self._before

    def _states(self) -> list[Any] | None:
        """Return the generators' states, or None if there is a source that cannot be watched."""
        states: list[Any] = []
        for each in itertools.islice(_reachable(self._roots), _MOST_OBJECTS):
            kind = type(each)  # `isinstance` would run the code of a proxy
            if kind is types.CodeType and not _SOURCES.isdisjoint(each.co_names):
                return None
            if issubclass(kind, random.SystemRandom) or each is sys.modules.get("jax.random", ...):
                return None
            if each is np.random.rand.__self__ or each is random.random.__self__:  # type: ignore[attr-defined]
                continue
            if issubclass(kind, random.Random):
                states.append(each.getstate())
            elif issubclass(kind, np.random.BitGenerator):
                states.append(each.state)
            elif issubclass(kind, torch.Generator):
                states.append(each.get_state().numpy())
        with np.printoptions(threshold=sys.maxsize):
            return sorted(map(repr, states))


def _reachable(roots: tuple[Any, ...]) -> Iterator[Any]:
    found, seen = list(roots), set(map(id, roots))
    for each in found:  # which grows
        yield each
        if each is np.random.rand.__self__:  # type: ignore[attr-defined]
            continue
        for other in itertools.islice(_referents(each), _MOST_OBJECTS):
            if id(other) not in seen and type(other) not in (int, float, str, bytes):
                seen.add(id(other))
                found.append(other)


def _referents(each: Any) -> Iterator[Any]:
    """Yield what an object holds. Of code, only the user's is followed, by the names in it."""
    kind = type(each)
    if not issubclass(
        kind, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType
    ):
        yield from each.co_consts if kind is types.CodeType else gc.get_referents(each)
        return
    name = each.__name__ if issubclass(kind, types.ModuleType) else str(each.__module__)
    if name.partition(".")[0] == "torch":
        yield torch.default_generator
    if kind is types.BuiltinFunctionType:
        yield each.__self__
    elif kind is types.FunctionType:
        yield from (each.__closure__, each.__defaults__, each.__kwdefaults__, vars(each))
        if not _is_library(name, each.__code__.co_filename):
            yield each.__code__
            yield from _named(each.__globals__, _names(each.__code__))
    elif issubclass(kind, type):
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        if name != "builtins" and not _is_library(name, file):
            yield from (*vars(each).values(), *each.__bases__)


def _is_library(module: str, file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or module.partition(".")[0] == "rollcast"


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _named(namespace: dict[str, Any], names: set[str]) -> Iterator[Any]:
    """Yield the values that code with these names can read, also as attributes of modules."""
    namespaces = [namespace]
    for own in namespaces:  # which grows
        for value in (own[name] for name in sorted(names & own.keys())):
            yield value
            if type(value) is types.ModuleType and all(vars(value) is not n for n in namespaces):
                namespaces.append(vars(value))
