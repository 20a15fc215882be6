"""Buffers that hold whole episodes and give out fixed-length segments of them."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY

Segments = dict[str, Array]
_END_FLAGS = ("dones", "terminateds", "truncateds")


def returns_to_go(rewards: Array) -> Array:
    """Return the undiscounted sums R[t] = r[t] + r[t+1] + ... + r[T]."""
    return np.cumsum(rewards[::-1], dtype=np.float64)[::-1].astype(np.float32)


def gather(steps: Segments, starts: Array, lengths: Array, ends: Array, size: int) -> Segments:
    """Return the `size` steps up to step `ends` of each episode, padded on the left with zeros.

    `steps` has `obs`, `actions` and `returns_to_go`, in which the episodes begin at `starts`.
    The result's returns-to-go have one more step: the value after the last reward.
    """
    t = ends[:, None] + np.arange(1 - size, 2)
    is_real = (t >= 0) & (t < lengths[:, None])
    rows = starts[:, None] + t * is_real
    segments = {}
    for name, column in steps.items():
        width = size + (name == "returns_to_go")
        segments[name] = column[rows[:, :width]]
        segments[name][~is_real[:, :width]] = 0
    return segments | {
        "returns_to_go": segments["returns_to_go"][..., None],
        "t": (t * is_real)[:, :size],
        "attention_masks": is_real[:, :size].astype(np.float32),
    }


class SegmentationBuffer:
    """Holds up to `capacity` episodes, or all with None. A full one evicts at random.

    Every step is equally likely to end a segment. With `sampling="uniform"`, every episode is.
    """

    def __init__(
        self,
        capacity: int | None,
        max_seq_len: int,
        max_ep_len: int,
        sampling: Literal["length", "uniform"] = "length",
        seed: int | np.random.Generator | None = None,
    ) -> None:
        if min(1 if capacity is None else capacity, max_seq_len, max_ep_len) < 1:
            raise InputError("`capacity`, `max_seq_len` and `max_ep_len` should be at least 1.")
        if sampling not in ("length", "uniform"):
            raise InputError(f"`sampling` should be length or uniform, not {sampling!r}.")
        self.capacity, self.max_seq_len, self.max_ep_len = capacity, max_seq_len, max_ep_len
        self._sampling, self.rng = sampling, np.random.default_rng(seed)
        self._steps: Segments = {}  # the episodes end to end, with gaps where some were evicted
        self._used, self._reserved = 0, 0  # in steps
        self._starts: list[int] = []
        self._lengths: list[int] = []
        self._table: Array | None = None  # caches the starts, lengths and cumulative lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def add(self, batch: Mapping[str, Any]) -> None:
        """Add the `obs`, `actions` and `rewards` of whole episodes, one after the other.

        An episode ends where `eps_id` changes, at `dones`, `terminateds` or `truncateds`, and at
        the last row.
        """
        if missing := [name for name in ("obs", "actions", "rewards") if name not in batch]:
            raise InputError(f"The batch has no `{missing[0]}`.")
        names = ("obs", "actions", "rewards", "eps_id", *_END_FLAGS)
        columns = {name: np.asarray(batch[name]) for name in names if name in batch}
        for name in names[:3]:
            column = columns[name]
            if column.dtype.kind not in "biuf" or not column.ndim or not np.isfinite(column).all():
                raise InputError(f"The batch's `{name}` should be one array of finite numbers.")
        if len({len(column) for column in columns.values()}) > 1:
            raise InputError("The batch's columns differ in length.")
        is_last = np.zeros(len(columns["rewards"]), bool)
        is_last[-1:] = True
        for name in columns.keys() & _END_FLAGS:
            is_last |= columns[name].astype(bool)
        if "eps_id" in columns:
            is_last[:-1] |= columns["eps_id"][1:] != columns["eps_id"][:-1]
        stops = np.flatnonzero(is_last) + 1
        lengths = np.diff(stops, prepend=0)
        self._check_length(int(lengths.max(initial=0)))
        for start, stop in zip(stops - lengths, stops, strict=True):
            self.add_episode(*(columns[name][start:stop] for name in names[:3]))

    def add_episode(self, obs: Array, actions: Array, rewards: Array) -> int:
        """Add an episode and return its slot. In a full buffer, it replaces a random episode."""
        length = len(rewards)
        self._check_length(length)
        episode = {"obs": obs, "actions": actions, "returns_to_go": returns_to_go(rewards)}
        for name, column in self._steps.items():
            new = episode[name]
            if new.shape[1:] != column.shape[1:] or not np.can_cast(new, column.dtype, "same_kind"):
                raise InputError(f"The episode's `{name}` have another shape or type than before.")
        slot = len(self)
        if slot == self.capacity:
            slot = int(self.rng.integers(slot))
        # Empty the slot, or append it, so that an evicted episode's room can be used.
        self._starts[slot : slot + 1], self._lengths[slot : slot + 1] = [0], [0]
        self._make_room(episode)
        for name, column in episode.items():
            self._steps[name][self._used : self._used + length] = column
        self._starts[slot], self._lengths[slot] = self._used, length
        self._used += length
        self._table = None
        return slot

    def reserve(self, steps: int) -> None:
        """Make the first allocation hold this many steps, so that it need not grow."""
        self._reserved = steps

    def sample(self, batch_size: int) -> Segments:
        """Return random segments that hold `batch_size` steps between them, rounded up.

        `obs`, `actions`, `t` and `attention_masks` are [segment, max_seq_len, ...], and
        `returns_to_go` is [segment, max_seq_len + 1, 1].
        """
        if not self._lengths:
            raise InputError("The buffer is empty, so there is nothing to sample.")
        if self._table is None:
            self._table = np.array([self._starts, self._lengths, np.cumsum(self._lengths)])
        starts, lengths, totals = self._table
        count = math.ceil(batch_size / self.max_seq_len)
        if self._sampling == "length":
            slots = totals.searchsorted(self.rng.integers(totals[-1], size=count), "right")
        else:
            slots = self.rng.integers(len(self), size=count)
        ends = self.rng.integers(lengths[slots])
        return gather(self._steps, starts[slots], lengths[slots], ends, self.max_seq_len)

    def _check_length(self, length: int) -> None:
        if length > self.max_ep_len:
            raise InputError(
                f"An episode has {length} steps, but `max_ep_len` is {self.max_ep_len}."
            )

    def _make_room(self, episode: Segments) -> None:
        length = len(episode["obs"])
        size = len(self._steps["obs"]) if self._steps else 0
        if self._used + length <= size:
            return
        # Close the gaps. A third is then left free, so that this is seldom needed.
        old = self._steps
        needed = sum(self._lengths) + length
        wanted = self._reserved if needed <= self._reserved else needed * 3 // 2
        if wanted > size:
            like = old or episode
            self._steps = {k: np.empty((wanted, *v.shape[1:]), v.dtype) for k, v in like.items()}
        self._used = 0
        for slot in np.argsort(self._starts).tolist():
            start, count = self._starts[slot], self._lengths[slot]
            for name, column in old.items():
                self._steps[name][self._used : self._used + count] = column[start : start + count]
            self._starts[slot] = self._used
            self._used += count


class MultiAgentSegmentationBuffer:
    """A `SegmentationBuffer` for each policy id, each with the whole `capacity`."""

    def __init__(
        self,
        capacity: int | None,
        max_seq_len: int,
        max_ep_len: int,
        sampling: Literal["length", "uniform"] = "length",
        seed: int | np.random.Generator | None = None,
    ) -> None:
        self._arguments = (capacity, max_seq_len, max_ep_len, sampling, np.random.default_rng(seed))
        self.buffers: dict[str, SegmentationBuffer] = {}
        SegmentationBuffer(*self._arguments)  # refuses bad arguments now

    def buffer_of(self, policy_id: str) -> SegmentationBuffer:
        if policy_id not in self.buffers:
            self.buffers[policy_id] = SegmentationBuffer(*self._arguments)
        return self.buffers[policy_id]

    def add(self, batch: Any) -> None:
        """Take a batch for each policy id, RLlib's `MultiAgentBatch`, or one policy's batch."""
        batches = getattr(batch, "policy_batches", batch)
        if "rewards" in batches:
            batches = {DEFAULT_POLICY: batch}
        for policy_id, policy_batch in batches.items():
            self.buffer_of(policy_id).add(policy_batch)

    def sample(self, batch_size: int) -> dict[str, Segments]:
        """Sample `batch_size` steps for each policy id."""
        return {name: buffer.sample(batch_size) for name, buffer in self.buffers.items()}
