"""Helpers for code that runs on NumPy arrays and on torch tensors alike. It imports no torch."""

import sys
from typing import Any

import numpy as np


def namespace_of(array: Any) -> Any:
    """Return `numpy` or `torch`, whichever the array belongs to."""
    torch = None if type(array) is np.ndarray else sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else np


def to_numpy(array: Any) -> Any:
    """Return a NumPy array as it is. A tensor shares its memory, unless it is on a GPU."""
    return array if namespace_of(array) is np else array.numpy(force=True)
