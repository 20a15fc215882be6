"""A policy behind HTTP: one app, run in this process or on Ray Serve."""
