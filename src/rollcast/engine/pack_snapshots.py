"""Copy a member's values now, and make a checkpoint of them later, if one is still wanted.

A copy takes microseconds and a checkpoint milliseconds, and in a fast pack most checkpoints are
outdated before they could be written.
"""

import dataclasses
from typing import Any

import numpy as np
import torch

from rollcast.arrays import to_numpy
from rollcast.collect.packs.base import Member
from rollcast.collect.packs.tensors import TensorPackSampler
from rollcast.collect.packs.windows import EpisodeWindows
from rollcast.engine.pack import Pack
from rollcast.nn import runtime
from rollcast.nn.inputs import to_tensor
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.storage.checkpoints import Checkpoint


class Snapshots:
    """Takes snapshots of a pack's members. Call `copy_tensors` before a slot's values change."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._waiting: list[tuple[int, MemberSnapshot]] = []

    def take(self, slot: int) -> "MemberSnapshot | None":
        """Return None if the member has more state, as in host envs, a buffer or a user's hook."""
        pack, sampler, member = self._pack, self._pack.sampler, self._pack.members[slot]
        windows = isinstance(sampler, TensorPackSampler) and sampler._windows
        if not (
            windows and type(pack).sync is Pack.sync and member.trainer.objective._is_built_in()
        ):
            return None
        snapshot = MemberSnapshot(self, member, pack.stack._own[slot], windows.only(slot))
        self._waiting.append((slot, snapshot))
        return snapshot

    def copy_tensors(self) -> None:
        """Give the new snapshots their tensors' bytes, in one copy from the device."""
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        columns = [column.view(torch.uint8) for column in self._pack.stack._columns]
        sizes, rows = [column.shape[1] for column in columns], [slot for slot, _ in waiting]
        if self._pack.device != runtime.CPU:
            slots, rows = to_tensor(np.array(rows), self._pack.device), [*range(len(rows))]
            columns = [torch.cat([column.index_select(0, slots) for column in columns], 1)]
        tables = list(map(to_numpy, columns))
        for row, (_, snapshot) in zip(rows, waiting, strict=True):
            snapshot.content, snapshot.sizes = np.concatenate([t[row] for t in tables]), sizes


class MemberSnapshot:
    content: Array
    sizes: list[int]  # the bytes of each of the stack's columns in `content`

    def __init__(
        self,
        taker: Snapshots,
        member: Member,
        tensors: dict[int, torch.Tensor],
        episodes: EpisodeWindows,
    ) -> None:
        self._taker, self._member, self._tensors, self._episodes = taker, member, tensors, episodes
        self._counters, self._statistics = dataclasses.replace(member.driver.progress), self._now()
        self.progress = vars(self._counters) | {"scored_on": member.driver.scored_on}

    def to_checkpoint(self) -> Checkpoint:
        """Call it before the member's settings change. Its driver then needs a `sync` again."""
        self._taker.copy_tensors()
        member, driver = self._member, self._member.driver
        parts = to_tensor(self.content, self._taker._pack.device).split(self.sizes)
        with torch.no_grad(), runtime.using_threads(1):  # others would spin for milliseconds
            for column, storage in self._tensors.items():
                storage.view(torch.uint8).copy_(parts[column])
        driver.state.set_weights({DEFAULT_POLICY: member.trainer.network.state_dict()})
        member.sampling.recent.restore(self._episodes.state(0))
        present = driver.progress, self._now()
        try:
            self._set(self._counters, self._statistics)
            checkpoint: Checkpoint = driver.to_checkpoint()
            return checkpoint
        finally:
            self._set(*present)

    def _now(self) -> tuple[Any, Any]:
        """The statistics of the normalisers, which are replaced and never changed."""
        sampling = self._member.sampling
        return sampling.actors[DEFAULT_POLICY].observation_stats, sampling.return_stats[
            DEFAULT_POLICY
        ]

    def _set(self, progress: Any, statistics: tuple[Any, Any]) -> None:
        self._member.driver.progress, sampling = progress, self._member.sampling
        actor, returns = sampling.actors[DEFAULT_POLICY], sampling.return_stats
        actor.observation_stats, returns[DEFAULT_POLICY] = statistics
