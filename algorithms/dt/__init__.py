"""The Decision Transformer (Chen et al. 2021, arXiv:2106.01345), which learns from a dataset."""

from rollcast import lazy

__getattr__ = lazy.exports(__name__, dict.fromkeys(["DT", "DTConfig"], f"{__name__}.algorithm"))
