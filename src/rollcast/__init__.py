"""Rollcast: reinforcement-learning experiments on Ray."""

from typing import TYPE_CHECKING

from rollcast import lazy
from rollcast.errors import InputError, NonFiniteError

if TYPE_CHECKING:
    from rollcast.algorithms.dynamics.prediction import DynamicsModel
    from rollcast.policy.policy import Policy

__all__ = ["DynamicsModel", "InputError", "NonFiniteError", "Policy"]
__getattr__ = lazy.exports(
    __name__,
    {
        "Policy": "rollcast.policy.policy",
        "DynamicsModel": "rollcast.algorithms.dynamics.prediction",
    },
)
