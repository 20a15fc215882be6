"""Speeds up functions of nested tensors, where `fused` and `captured` take only flat lists."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

Flat = Callable[..., Any]


class Nested:
    """Calls `accelerate(function)`. Arguments and results may be dicts and tuples of tensors, whose
    structure is the same in every call."""

    def __init__(self, function: Callable[..., Any], accelerate: Callable[[Flat], Flat]) -> None:
        self._function, self._flat = function, accelerate(self._call_flat)

    def __call__(self, *arguments: Any) -> Any:
        tensors, self._arguments = tree_flatten(arguments)
        results = self._flat(*tensors)
        return tree_unflatten(results, self._results)

    def _call_flat(self, *tensors: Tensor) -> list[Tensor]:
        result = self._function(*tree_unflatten(tensors, self._arguments))
        results, self._results = tree_flatten(result)
        return results
