"""Where a replay buffer's arrays live: in NumPy on the host, or in torch on a device."""

import dataclasses
import gc
from typing import Any

import numpy as np
import torch

from rollcast.arrays import to_numpy
from rollcast.nn.inputs import to_tensor

# Deterministic kernels take the writes to one row in turn, so the unwanted ones are spread out.
SPARE_ROWS = 256
_SHARE_OF_A_GPU = 0.7  # of its free memory. The rest is for batches, activations and evaluation


@dataclasses.dataclass(frozen=True)
class Backend:
    """On a device, no shape depends on a value, so nothing here waits and all can be captured."""

    device: torch.device | None = None

    @classmethod
    def where_it_fits(cls, size: int, device: torch.device, share: float = 1) -> "Backend":
        """Choose the GPU if `size` bytes fit in this process's `share` of it, and else the host."""
        gc.collect()  # an earlier trial's buffer may be waiting for that
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if size > _SHARE_OF_A_GPU * min(free, share * total):
            return cls()
        try:
            torch.empty(size, dtype=torch.uint8, device=device)  # torch then keeps it reserved
        except torch.OutOfMemoryError:  # another trial was faster
            return cls()
        return cls(device)

    @property
    def xp(self) -> Any:
        return torch if self.device else np

    def take(self, array: Any) -> Any:
        """Return an array or a tensor as this backend holds it."""
        return to_tensor(array, self.device) if self.device else to_numpy(array)

    def arange(self, count: int) -> Any:
        return self.xp.arange(count, device=self.device)

    def zeros(self, shape: tuple[int, ...], kind: str) -> Any:
        return self.xp.zeros(shape, dtype=getattr(self.xp, kind), device=self.device)

    def column(self, rows: int, kind: str, shape: tuple[int, ...] = ()) -> Any:
        """Return zeros for `scatter` to write to. On a device, spare rows follow them."""
        return self.zeros((rows + (SPARE_ROWS if self.device else 0), *shape), kind)

    def scatter(self, index: Any, where: Any, *pairs: tuple[Any, Any]) -> None:
        """For each pair of a `column` and values, do `column[index[where]] = values[where]`."""
        if self.device:
            index = torch.where(where, index, -1 - self.arange(len(index)) % SPARE_ROWS)
            for column, values in pairs:
                column[index] = values.to(column.dtype)
            return
        chosen = slice(None) if where.all() else where.nonzero()[0]
        index = index[chosen]
        for column, values in pairs:
            column[index] = values[chosen]

    def at_least(self, where: Any) -> Any:
        """Return an index of all entries that are true. On a device, it has the others too."""
        return slice(None) if self.device else where.nonzero()[0]


HOST = Backend()
