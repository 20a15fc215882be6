"""Rollcast: reinforcement-learning experiments on Ray."""

import importlib
from typing import TYPE_CHECKING

from rollcast.errors import InputError, NonFiniteError

if TYPE_CHECKING:
    from rollcast.algorithms.dynamics.prediction import DynamicsModel
    from rollcast.policy.policy import Policy

__all__ = ["DynamicsModel", "InputError", "NonFiniteError", "Policy"]
_HOMES = {
    "Policy": "rollcast.policy.policy",
    "DynamicsModel": "rollcast.algorithms.dynamics.prediction",
}


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `rollcast --help` must not pay.
    if name not in _HOMES:
        raise AttributeError(f"module 'rollcast' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
