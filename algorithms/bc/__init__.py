"""Behaviour cloning: learn to take a dataset's actions."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["BC", "BCConfig"], f"{__name__}.algorithm"))
