"""The held-out loss of all of a pack's members, in as many calls as one trial needs."""

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.off_policy.experience import Columns, map_columns
from rollcast.collect.packs.base import Member
from rollcast.errors import CannotPack
from rollcast.nn.inputs import to_tensor
from rollcast.optim.stack import Stack
from rollcast.preprocessing.spec import DEFAULT_POLICY


class HeldOutLosses:
    """A member's steps are read when it joins, since a dataset's normalisers do not change."""

    def __init__(self, stack: Stack[Member]) -> None:
        self._stack = stack
        self._surprisals = stack.batched(
            lambda member, batch: member.trainer.surprisals(batch), "The held-out loss", fuses=False
        )
        self._steps: Columns = {}  # [slot, row, ...]

    def join(self, slot: int, member: Member) -> None:
        normalizers = member.driver.state.normalizers()[DEFAULT_POLICY]
        if not (drawn := member.trainer.experience.held_out(normalizers, member.streams()[0])):
            return
        parts = [{key: part[key] for key in ("obs", "actions")} for part in drawn]
        size, device = self._stack.size, self._stack.device
        own = map_columns(lambda *rows: to_tensor(np.concatenate(rows, 1), device), *parts)
        self._steps = self._steps or map_columns(lambda rows: rows.repeat_interleave(size, 0), own)
        if own["actions"].shape[1:] != self._steps["actions"].shape[1:]:
            raise CannotPack("it holds out other episodes than the other trials")
        map_columns(lambda rows, new: rows[slot].copy_(new[0]), self._steps, own)

    def by_slot(self) -> dict[int, float]:
        """It is empty if no steps are held out."""
        if not self._steps:
            return {}
        count = self._steps["actions"].shape[1]
        size = self._stack.first.driver.settings.train_batch_size_per_learner
        rows = torch.arange(count + -count % size, device=self._stack.device).clamp(max=count - 1)
        losses = torch.cat([*map(self._of_rows, rows.split(size))], 1)
        return dict(enumerate(losses[:, :count].mean(1).tolist()))

    def _of_rows(self, rows: Tensor) -> Tensor:
        losses: Tensor = self._surprisals(map_columns(lambda part: part[:, rows], self._steps))
        return losses
