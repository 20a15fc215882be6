"""Serves a policy over HTTP, from this process or from Ray Serve."""
