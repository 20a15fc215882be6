"""What a learner needs from the other learners."""

import dataclasses

import torch
from torch import Tensor, distributed


@dataclasses.dataclass(frozen=True)
class Peers:
    """Every learner must make the same calls in the same order, or the others wait for ever."""

    rank: int = 0
    size: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up every learner's tensor, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, number: int, device: torch.device) -> list[int]:
        if self.size == 1:
            return [number]
        numbers = torch.zeros(self.size, dtype=torch.int64, device=device)
        numbers[self.rank] = number
        return self.sum(numbers).tolist()

    def mean_and_variance(self, rows: Tensor, total_rows: int) -> tuple[Tensor, Tensor]:
        mean = self.sum(rows.sum()) / total_rows
        return mean, self.sum((rows - mean).square().sum()) / total_rows
