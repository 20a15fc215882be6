"""Finds the modules and parameters that an objective holds, and refuses what cannot be saved."""

import collections
import random
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.errors import InputError

_DRAW = "Draw from torch, `random` or `np.random` directly: those follow the run's seed."
_CANNOT_BE_SAVED: dict[type, str] = {
    torch.optim.Optimizer: "Call `add_optimizer` instead.",
    torch.optim.lr_scheduler.LRScheduler: "Give `add_optimizer` a `Schedule` from `current`.",
    torch.amp.GradScaler: "Remove it: the loop computes the gradients.",
    **dict.fromkeys((torch.Generator, np.random.Generator, np.random.RandomState), _DRAW),
    random.Random: _DRAW,
}
_DEPENDENCIES = ("torch", "torch_geometric", "numpy", "gymnasium", "ray")
_LIBRARIES = {*sys.stdlib_module_names, "rollcast", *_DEPENDENCIES} - {"__main__"}


def as_module(value: nn.Module | Tensor) -> nn.Module:
    """Wrap a lone parameter, so that it is trained and saved as a module is."""
    if isinstance(value, nn.Module):
        return value
    holder = nn.Module()
    holder._parameters["value"] = value  # type: ignore[assignment]
    return holder


def modules_in(attributes: Mapping[str, Any], skipped: Iterable[object]) -> dict[str, nn.Module]:
    """Return the modules and parameters by dotted name, also from containers and users' objects."""
    found, seen = {}, set(map(id, skipped))
    for name, value in walk(attributes.items(), "", seen):
        for kind, advice in _CANNOT_BE_SAVED.items():
            if isinstance(value, kind):
                raise InputError(
                    f"The objective's `{name}` ({type(value).__name__}) cannot be saved, so a "
                    f"resume would reset it. {advice}"
                )
        if holds_weights(value):
            found[name] = as_module(value)
            _check_weights(name, found[name])
    return found


def holds_weights(value: Any) -> bool:
    is_trainable = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return is_trainable or isinstance(value, nn.Module | nn.Parameter)


def walk(items: Iterable[Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield each value by its dotted name, and then what it holds."""
    for key, value in items:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield (name := f"{prefix}{key}"), value
        if isinstance(value, set | frozenset) and any(map(holds_weights, value)):
            raise InputError(f"The objective's `{name}` is a set, which has no order. Use a list.")
        yield from walk(_contents(value), f"{name}.", seen)


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | collections.deque):
        return enumerate(value)
    if isinstance(value, nn.Module):  # what torch has not registered, such as a plain list
        own = (vars(part).items() for part in value.modules() if is_users(part))
        registries = vars(nn.Module())
        return [item for items in own for item in items if item[0] not in registries]
    if is_users(value) or isinstance(value, types.SimpleNamespace):
        return getattr(value, "__dict__", {}).items()
    return ()


def is_users(value: object) -> bool:
    """Whether its class comes from the user's code, and not from Rollcast or what that uses."""
    return type(value).__module__.partition(".")[0] not in _LIBRARIES


def _check_weights(name: str, module: nn.Module) -> None:
    for weight in module.parameters():
        if isinstance(weight, nn.UninitializedParameter):
            raise InputError(f"The objective's `{name}` is a lazy module. Give it its sizes.")
        if weight.requires_grad and weight.dtype != torch.float32:
            raise InputError(f"The objective's `{name}` should be float32, not {weight.dtype}.")
