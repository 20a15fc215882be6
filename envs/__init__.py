"""Builds and steps Gymnasium envs. Importing this registers the `rollcast/` envs."""

from rollcast.envs import builtin

__all__ = ["builtin"]
