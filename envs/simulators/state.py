"""A simulator's state: its own, its wrappers', and that of the global generators it draws from."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rollcast.envs.generators import EnvGenerators, restoring_globals
from rollcast.envs.simulators.conventions import has_base, layers
from rollcast.errors import InputError

# Other libraries' envs that have no `state_dict`, with the attributes that hold all their state.
_KNOWN_STATES = {
    "CartPoleVectorEnv": ("state", "steps", "prev_done"),
    "FunctionalJaxVectorEnv": ("state", "steps", "prev_done", "rng"),
    "RSLRLBraxWrapper": ("env_state",),
}
_NUMBERS = (bool, int, float, np.generic, np.ndarray, Tensor)
_CONSTANTS = (str, gym.Space, torch.device, np.dtype, torch.dtype, type(sys), type(None))


class Generators:
    """Inside `active`, the global generators of torch, NumPy and `random` are a simulator's own."""

    def __init__(self, seed: int) -> None:
        self._host = EnvGenerators(seed)
        self._libraries: dict[str, Any] = {"cpu": torch}
        self._libraries |= {"cuda": torch.cuda} if torch.cuda.is_available() else {}
        self.seed(seed)

    def seed(self, seed: int) -> None:
        own = {kind: torch.Generator(kind).manual_seed(seed) for kind in self._libraries}
        self._torch = {kind: generator.get_state() for kind, generator in own.items()}
        with restoring_globals(), self._host:
            self._host.seed(seed)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        before = self._swap(self._torch)
        try:
            with restoring_globals(), self._host, torch.no_grad():
                yield
        finally:
            self._torch = self._swap(before)

    def _swap(self, states: dict[str, Tensor]) -> dict[str, Tensor]:
        before = {kind: library.get_rng_state() for kind, library in self._libraries.items()}
        for kind, library in self._libraries.items():
            library.set_rng_state(states[kind])
        return before

    def state(self) -> dict[str, Any]:
        own = {kind: state.numpy().copy() for kind, state in self._torch.items()}
        return {"torch": own, **self._host.state()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._torch |= {kind: torch.tensor(state) for kind, state in saved["torch"].items()}
        self._host.restore(saved)


def can_save(env: Any) -> bool:
    *wrappers, inner = _saving_layers(env)
    has_state = _has_methods(inner) or _known_state(inner)
    return bool(has_state) and all(_attributes(each) is not None for each in wrappers)


def state_of(env: Any, name: str) -> list[Any]:
    """Return a copy of each layer's state, as plain data and NumPy arrays."""
    *wrappers, inner = _saving_layers(env)
    if _has_methods(inner):
        own = inner.state_dict()
    else:
        own = {key: _jax_leaves(getattr(inner, key)) for key in _known_state(inner)}
    generator = getattr(layers(env)[-1], "_np_random", None)
    states = [*(_attributes(each) for each in wrappers), own]
    return [*(_encoded(each, name) for each in states), generator and generator.bit_generator.state]


def load_state(env: Any, saved: list[Any], device: torch.device) -> None:
    *wrappers, inner = _saving_layers(env)
    *outer, own = (_decoded(each, device) for each in saved[:-1])
    for wrapper, attributes in zip(wrappers, outer, strict=True):
        vars(wrapper).update(attributes)
    if _has_methods(inner):
        inner.load_state_dict(own)
    else:
        for key, value in own.items():
            setattr(inner, key, _from_jax_leaves(value, getattr(inner, key)))
    if saved[-1]:
        layers(env)[-1].np_random.bit_generator.state = saved[-1]


def _saving_layers(env: Any) -> list[Any]:
    """A layer with the pair of methods answers for all that is inside it."""
    found = layers(env)
    return found[: next((n + 1 for n, each in enumerate(found) if _has_methods(each)), None)]


def _has_methods(env: Any) -> bool:
    """Those that every `nn.Module` inherits would leave out its plain attributes."""
    is_inherited = getattr(type(env), "state_dict", None) is nn.Module.state_dict
    return hasattr(env, "state_dict") and hasattr(env, "load_state_dict") and not is_inherited


def _known_state(env: Any) -> tuple[str, ...]:
    return next((keys for base, keys in _KNOWN_STATES.items() if has_base(type(env), base)), ())


def _attributes(wrapper: Any) -> dict[str, Any] | None:
    """Return a wrapper's numbers and arrays, or None if it holds something else that may change."""
    own = {
        key: value
        for key, value in vars(wrapper).items()
        if not (key in ("env", "_metadata", "_cached_spec", "_saved_kwargs") or callable(value))
        and not isinstance(value, _CONSTANTS)
    }
    return own if all(isinstance(value, _NUMBERS) for value in own.values()) else None


def _jax_leaves(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else sys.modules["jax"].tree.leaves(value)


def _from_jax_leaves(saved: Any, present: Any) -> Any:
    if isinstance(saved, np.ndarray):
        return saved
    tree = sys.modules["jax"].tree
    return tree.unflatten(tree.structure(present), saved)


def _encoded(value: Any, name: str) -> Any:
    """Copy nested state. An array of torch or JAX becomes a dict that names its library."""
    if isinstance(value, Tensor):
        array = value.float() if value.dtype == torch.bfloat16 else value
        kind = {"dtype": str(value.dtype).removeprefix("torch."), "device": value.device.type}
        return {"$torch": array.numpy(force=True).copy(), **kind}
    if isinstance(value, Mapping):
        return {key: _encoded(part, name) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_encoded(part, name) for part in value)
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return {"$jax": np.array(jax.random.key_data(value) if is_key else value), "key": is_key}
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    if is_array or isinstance(value, bool | int | float | str | None):
        return copy.copy(value)
    raise InputError(
        f"`state_dict` of `{name}` holds a {type(value).__name__}. It can hold tensors, arrays, "
        "numbers and text, in dicts, lists and tuples. For a generator, give its state."
    )


def _decoded(value: Any, device: torch.device) -> Any:
    match value:
        case {"$torch": array, "dtype": dtype, "device": kind}:
            place = device if kind == device.type else torch.device(kind)
            return torch.tensor(array).to(place, getattr(torch, dtype))
        case {"$jax": array, "key": is_key}:
            jax = sys.modules["jax"]
            return jax.random.wrap_key_data(array) if is_key else jax.numpy.array(array)
        case dict():
            return {key: _decoded(part, device) for key, part in value.items()}
        case list() | tuple():
            return type(value)(_decoded(part, device) for part in value)
    return copy.copy(value)
