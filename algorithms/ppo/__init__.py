"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["PPO", "PPOConfig"], f"{__name__}.algorithm"))
