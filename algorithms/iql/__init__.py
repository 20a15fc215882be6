"""Implicit Q-learning from a dataset (Kostrikov et al. 2021, arXiv:2110.06169)."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["IQL", "IQLConfig"], f"{__name__}.algorithm"))
