"""Copies several NumPy arrays to a GPU in one transfer, through pinned memory."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rollcast.preprocessing.spaces import Array

_ALIGNMENT = 256  # bytes, as of any tensor on a GPU


class Staging:
    def __init__(self, examples: Mapping[str, Array], device: torch.device) -> None:
        """Each array keeps its example's order of axes in memory, so the host transposes none."""
        self._spans: dict[str, slice] = {}
        size = 0
        for name, array in examples.items():
            self._spans[name] = slice(size, size + array.nbytes)
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        self._on_device = torch.zeros(size, dtype=torch.uint8, device=device)
        self._arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        """The arrays on the device. They are always these tensors, so a graph may read them."""
        for name, array in examples.items():
            self._arrays[name] = _view(self._pinned[self._spans[name]], array).numpy()
            self.tensors[name] = _view(self._on_device[self._spans[name]], array)

    def upload(self, arrays: Mapping[str, Array]) -> None:
        """Start copying these, and all between them. Wait for the stream before the next call."""
        for name, array in arrays.items():
            self._arrays[name][...] = array
        spans = [self._spans[name] for name in arrays]
        start, stop = min(span.start for span in spans), max(span.stop for span in spans)
        self._on_device[start:stop].copy_(self._pinned[start:stop], non_blocking=True)


def _view(memory: Tensor, like: Array) -> Tensor:
    empty = torch.from_numpy(np.empty_like(like))  # dense, with its axes in the same order
    return memory.view(empty.dtype).as_strided(empty.shape, empty.stride())
