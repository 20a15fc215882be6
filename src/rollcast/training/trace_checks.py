"""What a compiled or captured step takes for constant, and the checks that it is."""

import contextlib
import numbers
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollcast.errors import InputError

_ADVICE = "Keep it in a tensor of `state` and change that in place, or set `compile: false`."


class Attributes:
    """An objective's Python values, and the memory that each of its tensors stands for."""

    def __init__(self, objective: object) -> None:
        self._objective = objective
        self._first = self._present()

    def require_unchanged(self) -> None:
        for name, value in self._present().items():
            if self._first.get(name) != value:
                raise InputError(
                    f"The objective has changed its `{name}`, which a compiled step would not "
                    f"notice. {_ADVICE}"
                )

    def _present(self) -> dict[str, object]:
        own = vars(self._objective).items()
        return {name: _identity(value) for name, value in own if name not in ("logged", "network")}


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


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"`{func.__name__}` reads a tensor's value.")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def tensors_only() -> Iterator[None]:
    """Around the one run of a loss's Python: what it read or drew there would stay for good."""

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = generators()
    with _NoReading():
        yield
    if generators() != before:
        raise RuntimeError("It draws random numbers with something other than torch.")
