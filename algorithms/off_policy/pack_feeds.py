"""Fills the replay buffers of a pack's members, and draws a block of batches for each of them."""

import abc
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.off_policy.experience import (
    Columns,
    Experience,
    Scales,
    draw_keys,
    map_columns,
)
from rollcast.algorithms.off_policy.feeds import UPDATES_PER_BLOCK, fuses_draws
from rollcast.collect.packs.base import PackSampler, StackedRollout
from rollcast.collect.rollout import Rollout
from rollcast.errors import InputError
from rollcast.nn.inputs import to_tensor
from rollcast.optim.accelerate import captured
from rollcast.optim.nested import Nested
from rollcast.optim.stack import Stack
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.draws import NO_ROW, KeyedDraws, require_steps

Failures = dict[int, Exception]
COPIES_ON_A_GPU = 3  # of a buffer: the member's own, its slot, and a backup while it is recorded


class Order(NamedTuple):
    """What a member draws after one rollout."""

    updates: int
    scales: Scales
    rng: np.random.Generator


def feed_for_pack(first: Experience, size: int, device: torch.device, is_fused: bool) -> "PackFeed":
    """All members' buffers are on the GPU if they fit there, or else all on the host."""
    needed = COPIES_ON_A_GPU * (size + 1) * first.env_bytes
    if device.type == "cuda" and first.backend_for(needed + 2 * first.data_bytes).device:
        return DevicePackFeed(first, size, device, is_fused)
    return HostPackFeed(first, size, device)


class PackFeed(abc.ABC):
    """Call `add` and `begin`, then `draw` and `set_priorities` for each block, and then `end`."""

    backend: Backend

    def __init__(self, first: Experience, size: int, device: torch.device) -> None:
        self._size, self._device, self.is_prioritized = size, device, first.is_prioritized
        self._members: dict[int, Experience] = {}
        self._readers: dict[str, Experience] = {}  # by `data_key`, who read that data first
        self._orders: dict[int, Order] = {}
        self.block: Columns = {}
        """Each column is [slot, update, row, ...], and always the same tensor."""
        shape = (size, UPDATES_PER_BLOCK + 1, first.settings.train_batch_size_per_learner)
        self.errors = torch.full(shape, torch.nan, device=device)
        """The block's TD errors, of which a NaN sets no priority. The last place is for a slot that
        takes no step."""

    def join(self, slot: int, experience: Experience) -> None:
        experience.keep_on(self.backend)
        if key := experience.data_key:
            experience.share_data(self._readers.setdefault(key, experience))
        self._members[slot] = experience

    def sync(self, slot: int) -> None:
        """Bring the member's own buffer up to date."""

    def leave(self, slot: int) -> None:
        self._members.pop(slot, None)

    def begin(self, orders: dict[int, Order]) -> None:
        self._orders = orders

    def end(self, failures: Failures) -> None:
        """Report the members whose batches were of no use."""

    @abc.abstractmethod
    def add(self, sampler: PackSampler, env_steps: int, failures: Failures) -> None:
        """Add each member's latest rollout, which has this many steps."""

    @abc.abstractmethod
    def draw(self, first: int, failures: Failures) -> None:
        """Fill `block` with the batches of each order's updates from this one on."""

    @abc.abstractmethod
    def set_priorities(self) -> None: ...

    @abc.abstractmethod
    def lengths(self) -> dict[int, int]:
        """Return the rows in each member's buffer of the envs' steps."""

    def _room_for(self, part: Any, axes: int) -> Tensor:
        """Return a column of `block`, for batches like those behind the first `axes`."""
        shape = (self._size, UPDATES_PER_BLOCK, *part.shape[axes:])
        return torch.zeros(shape, dtype=torch.as_tensor(part).dtype, device=self._device)


class HostPackFeed(PackFeed):
    """Each member uses its buffers as it would alone. Blocks cross to a GPU together."""

    backend = HOST

    def __init__(self, first: Experience, size: int, device: torch.device) -> None:
        super().__init__(first, size, device)
        self._on_host: Columns = {}
        self._rows: dict[int, Any] = {}

    def add(self, sampler: PackSampler, env_steps: int, failures: Failures) -> None:
        for slot in self._members.keys() - failures.keys():
            replay: Any = self._members[slot].from_envs
            replay.add(sampler.rollout_of(slot), env_steps)

    def draw(self, first: int, failures: Failures) -> None:
        self._rows = {}
        for slot, (count, scales, rng) in self._orders.items():
            if count <= first or slot in failures:
                continue
            size = min(count - first, UPDATES_PER_BLOCK)
            try:
                columns, self._rows[slot] = self._members[slot].batches_on_host(size, scales, rng)
            except InputError as error:
                failures[slot] = error
                continue
            if not self.block:
                self.block = map_columns(lambda part: self._room_for(part, 1), columns)
                self._on_host = map_columns(lambda part: part.numpy(force=True), self.block)
            map_columns(lambda own, new: np.copyto(own[slot, :size], new), self._on_host, columns)  # noqa: B023
        if self._device.type == "cuda":
            map_columns(
                lambda own, new: own.copy_(torch.from_numpy(new), True), self.block, self._on_host
            )

    def set_priorities(self) -> None:
        errors = self.errors.numpy(force=True)
        for slot, rows in self._rows.items():
            self._members[slot].set_errors(rows, errors[slot])
        self.errors.fill_(torch.nan)

    def lengths(self) -> dict[int, int]:
        replays = {slot: own.from_envs for slot, own in self._members.items()}
        return {slot: len(replay.buffer) for slot, replay in replays.items() if replay}


class DevicePackFeed(PackFeed):
    """Adding, drawing and setting priorities are each one call for all members.

    The buffers have a stack of their own, so that holding a member's weights does not copy them.
    """

    def __init__(self, first: Experience, size: int, device: torch.device, is_fused: bool) -> None:
        super().__init__(first, size, device)
        self.backend, self._stack = Backend(device), Stack[Experience](size, device, is_fused)
        self._members = self._stack.members
        self._batches = self._stack.batched(_batches, "Drawing batches", fuses_draws(first))
        self._errors_into = self._stack.batched(_set_errors, "Setting priorities", fuses=False)

        def fast(function: Any, name: str) -> Any:
            if not is_fused:
                return function
            return Nested(function, lambda flat: captured(flat, device, name))

        name = "Adding to the replay buffer"
        self._fast_add = fast(self._stack.batched(_add, name, fuses=False), name)
        self._fast_fill = fast(self._fill, "Drawing batches")
        self._fast_prioritize = fast(self._prioritize, "Setting priorities")
        self._lacks_steps = torch.zeros(size, dtype=torch.bool, device=device)
        self._rows: Tensor | None = None
        self._spans: Tensor | None = None

    def join(self, slot: int, experience: Experience) -> None:
        super().join(slot, experience)
        if replay := experience.from_envs:
            replay.expect_envs(experience.settings.num_envs)
        for buffer, _ in experience.shares()[bool(replay) :]:
            self._stack.share(*buffer.arrays())
        self._stack.join(slot, experience)

    def sync(self, slot: int) -> None:
        self._stack.pull(slot)

    def leave(self, slot: int) -> None:
        if slot in self._members:
            self._stack.leave(slot)

    def add(self, sampler: PackSampler, env_steps: int, failures: Failures) -> None:
        self._fast_add(sampler.stacked())
        for experience in self._members.values():
            replay: Any = experience.from_envs
            replay.env_steps += env_steps
        failures.update(self._stack.misfits)

    def begin(self, orders: dict[int, Order]) -> None:
        super().begin(orders)
        longest, spare = max(own.updates for own in orders.values()), next(iter(orders.values()))
        keys = np.zeros((self._size, longest + -longest % UPDATES_PER_BLOCK), np.int64)
        for slot, (count, _, rng) in orders.items():
            keys[slot, :count] = draw_keys(count, rng)
        scales = [orders.get(slot, spare).scales for slot in range(self._size)]
        self._keys = to_tensor(keys, self._device)
        self._scales = map_columns(lambda *own: to_tensor(np.array(own), self._device), *scales)
        self._lacks_steps.zero_()

    def draw(self, first: int, failures: Failures) -> None:
        self._fast_fill(self._keys[:, first : first + UPDATES_PER_BLOCK], self._scales)
        failures.update(self._stack.misfits)

    def _fill(self, keys: Tensor, scales: Scales) -> tuple[()]:
        columns, rows = self._batches(keys, scales)
        if self._rows is None:
            self.block = map_columns(lambda part: self._room_for(part, 2), columns)
            self._rows = self._room_for(rows, 2)
        map_columns(lambda own, new: own.copy_(new), self.block, columns)
        self._rows.copy_(rows)
        self._lacks_steps |= (rows == NO_ROW).flatten(1).any(1)
        return ()

    def set_priorities(self) -> None:
        self._fast_prioritize()

    def _prioritize(self) -> tuple[()]:
        self._errors_into(self._rows, self.errors)
        self.errors.fill_(torch.nan)
        return ()

    def end(self, failures: Failures) -> None:
        for slot in self._orders.keys() & np.flatnonzero(self._lacks_steps.tolist()).tolist():
            try:
                require_steps(True)
            except InputError as error:
                failures.setdefault(slot, error)

    def lengths(self) -> dict[int, int]:
        if self._spans is None:
            self._spans = self._stack.rows_of(lambda own: own.shares()[0][0].span)
        return {slot: stop - oldest for slot, (oldest, stop) in enumerate(self._spans.tolist())}


def _add(experience: Experience, parts: StackedRollout) -> tuple[()]:
    assert experience.from_envs
    experience.from_envs.add(Rollout(*parts), env_steps=0)
    return ()


def _batches(experience: Experience, keys: Tensor, scales: Scales) -> tuple[Columns, Tensor]:
    return experience.batches(KeyedDraws(keys), scales)


def _set_errors(experience: Experience, rows: Tensor, errors: Tensor) -> tuple[()]:
    experience.set_errors(rows, errors)
    return ()
