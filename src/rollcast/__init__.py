"""Rollcast: reinforcement-learning experiments on Ray."""

from typing import TYPE_CHECKING

from rollcast.errors import InputError, NonFiniteError

if TYPE_CHECKING:
    from rollcast.policy.policy import Policy

__all__ = ["InputError", "NonFiniteError", "Policy"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `rollcast --help` must not pay.
    if name == "Policy":
        from rollcast.policy.policy import Policy

        return Policy
    raise AttributeError(f"module 'rollcast' has no attribute {name!r}")
