"""Keep one learner's buffer supplied with its share of one policy's episodes."""

import hashlib
from typing import Any

import numpy as np

from rollcast import seeding
from rollcast.algorithms.dt import segmentation_buffer
from rollcast.algorithms.dt.segmentation_buffer import SegmentationBuffer, Segments
from rollcast.data.training_set import TrainingSet
from rollcast.preprocessing.spaces import Array
from rollcast.training.collectives import Collectives

HELD_OUT_SEGMENTS = 1024


class EpisodeLoader:
    """If the share does not fit, it streams through the buffer in a new order on each pass."""

    def __init__(
        self, data: TrainingSet, buffer: SegmentationBuffer, collectives: Collectives
    ) -> None:
        self._data, self._buffer, self._rank = data, buffer, collectives.rank
        self._share = data.share(collectives.rank, collectives.size)
        self._streams = len(self._share) > (buffer.capacity or len(self._share))
        self._resident: dict[int, int] = {}  # slot -> episode
        self._held: set[int] = set()
        self._cursor = 0  # episodes read, over all passes
        self._credit = 0  # steps that may be read before the next update
        self._order: tuple[tuple[int, int], Array] | None = None

    def supply(self, steps: int, seed: int) -> None:
        """Fill the buffer if it is not full. A stream then reads about `steps` more."""
        if not self._streams:
            if not self._resident:
                self._buffer.reserve(int(self._data.lengths[self._share].sum()))
                for episode in self._share.tolist():
                    self._add(episode)
            return
        while len(self._buffer) != self._buffer.capacity:
            self._read_next(seed)
        self._credit += steps
        while self._credit > 0:
            self._credit -= self._read_next(seed)

    def state(self) -> dict[str, Any] | None:
        """None if the buffer holds the whole share, which needs no saving."""
        if not self._streams:
            return None
        resident = np.array(list(self._resident.values()), np.int64)
        position = {"cursor": self._cursor, "credit": self._credit}
        return {"stream": self._identity(), **position, "resident": resident}

    def restore(self, state: dict[str, Any] | None) -> bool:
        """Into an empty buffer. Returns whether training goes on as it would have."""
        if not self._streams or state is None or state["stream"] != self._identity():
            return not self._streams
        for episode in state["resident"].tolist():
            self._add(episode)
        self._cursor, self._credit = state["cursor"], state["credit"]
        return True

    def _identity(self) -> str:
        digest = hashlib.sha256(np.append(self._share, self._buffer.capacity or 0).tobytes())
        return digest.hexdigest()[:16]

    def _read_next(self, seed: int) -> int:
        passes, position = divmod(self._cursor, len(self._share))
        if self._order is None or self._order[0] != (seed, passes):
            rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, self._rank, passes)
            self._order = ((seed, passes), rng.permutation(self._share))
        episode = int(self._order[1][position])
        self._cursor += 1
        if episode not in self._held:
            self._add(episode)
        return int(self._data.lengths[episode])

    def _add(self, episode: int) -> None:
        slot = self._buffer.add_episode(*self._data.read(episode))
        self._held.discard(self._resident.get(slot, -1))
        self._held.add(episode)
        self._resident[slot] = episode


def held_out_segments(data: TrainingSet, size: int, collectives: Collectives) -> Segments | None:
    """This learner's part of a fixed sample, which is the same for every seed and every trial."""
    lengths = data.lengths[data.held_out]
    total = int(lengths.sum())
    rng = seeding.generator(0, seeding.Stream.HELD_OUT, 1)
    steps = np.sort(rng.choice(total, min(total, HELD_OUT_SEGMENTS), replace=False))
    steps = steps[collectives.rank :: collectives.size]
    owners = np.cumsum(lengths).searchsorted(steps, "right")
    ends, parts = steps - (np.cumsum(lengths) - lengths)[owners], []
    for owner in np.unique(owners):
        obs, actions, rewards = data.read(int(data.held_out[owner]))
        episode = {"obs": obs, "actions": actions}
        episode["returns_to_go"] = segmentation_buffer.returns_to_go(rewards)
        own = ends[owners == owner]
        parts.append(
            segmentation_buffer.gather(episode, own * 0, np.full_like(own, len(rewards)), own, size)
        )
    return (
        {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} if parts else None
    )
