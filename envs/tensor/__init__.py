"""Envs whose copies all step in one call, on tensors that stay on their device."""
