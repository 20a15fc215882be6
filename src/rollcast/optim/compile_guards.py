"""Checks that a function relies on no Python value, since a compiled step runs no Python."""

import contextlib
import contextvars
import numbers
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollcast.errors import InputError

Results = Tensor | list[Tensor]
Function = Callable[..., Tensor]
AnyFunction = Callable[..., Results]
FunctionT = TypeVar("FunctionT", bound=AnyFunction)
is_tracing = contextvars.ContextVar("is_tracing", default=False)
"""Whether a function is being traced. The fused ones that it calls then become part of it."""
_ADVICE = "Keep it in a tensor of `state` and change that in place, or set `compile: false`."


class AttributeSnapshot:
    """Records an objective's attributes, to detect changes that a compiled step would miss."""

    def __init__(self, objective: object) -> None:
        self._objective = objective
        self._first = self._current()

    def require_unchanged(self) -> None:
        for name, value in self._current().items():
            if self._first.get(name) != value:
                raise InputError(
                    f"The objective has changed its `{name}`, which a compiled step would not "
                    f"notice. {_ADVICE}"
                )

    def _current(self) -> dict[str, object]:
        values = vars(self._objective)
        return {k: _identity(values[k]) for k in values if k not in ("logged", "network")}


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, nn.Module):
        return [weight.data_ptr() for weight in value.parameters()]
    if isinstance(value, dict | list | tuple):
        return [_identity(part) for part in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, numbers.Number | np.ndarray | np.generic):
        return np.asarray(value).tobytes()
    return value if isinstance(value, str) else id(value)


def as_list(results: Results) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def whole_storage(tensor: Tensor) -> Tensor:
    """Return all the memory that `tensor` is a view of, as a flat tensor."""
    return tensor.detach().new_empty(0).set_(tensor.untyped_storage())


class _NoValueReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"`{func.__name__}` reads a tensor's value.")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def tensors_only() -> Iterator[None]:
    """While a function is traced, refuse reads of tensors' values and draws outside torch."""

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = generators()
    with _NoValueReads():
        yield
    if generators() != before:
        raise RuntimeError("It draws random numbers with something other than torch.")
