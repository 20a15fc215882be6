"""Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905)."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["SAC", "SACConfig"], f"{__name__}.algorithm"))
