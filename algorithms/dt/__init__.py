"""The Decision Transformer as an RLlib algorithm. Its network, buffer and loss need no Ray."""

from rollcast.algorithms.dt.algorithm import DT
from rollcast.algorithms.dt.config import DTConfig

__all__ = ["DT", "DTConfig"]
