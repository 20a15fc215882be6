"""Building envs from settings, stepping them together, and playing whole episodes."""
