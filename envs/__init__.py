"""Building envs and playing in them. Importing this registers the `rollcast/` envs."""

from rollcast.envs import builtin

__all__ = ["builtin"]
