"""Checks that a function relies on no Python value, since a compiled step runs no Python."""

import contextlib
import contextvars
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

Results = Tensor | list[Tensor]
Function = Callable[..., Tensor]
AnyFunction = Callable[..., Results]
FunctionT = TypeVar("FunctionT", bound=AnyFunction)
is_tracing = contextvars.ContextVar("is_tracing", default=False)
"""Whether a function is being traced. The fused ones that it calls then become part of it."""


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
