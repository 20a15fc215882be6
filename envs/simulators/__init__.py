"""Batched simulators: envs of other libraries that step all their copies in one call."""
