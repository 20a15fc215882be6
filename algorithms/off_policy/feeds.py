"""Hands a learner's batches to its optimiser steps, and their TD errors back to the buffer.

Batches are drawn for a block of updates at once. That is cheaper, but priorities grow stale.
"""

from collections.abc import Iterator
from typing import Any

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
from rollcast.nn.inputs import Batch, to_tensor
from rollcast.optim import waiting
from rollcast.optim.accelerate import captured, fused
from rollcast.replay.draws import NO_ROW, KeyedDraws, require_steps

UPDATES_PER_BLOCK = 10
_LONGEST_FUSED_RETURN = 16  # each of its steps is more code to compile
_UPDATE = "update"


def feed_for(experience: Experience, device: torch.device) -> "Feed":
    if device.type != "cuda":
        return Feed(experience, device)
    buffer, _ = experience.shares()[0]
    return (DeviceFeed if buffer.backend.device else CopyingFeed)(experience, device)


def fuses_draws(experience: Experience) -> bool:
    return bool(np.max(experience.settings.n_step) <= _LONGEST_FUSED_RETURN)


def each_batch(drawn: Columns, device: torch.device) -> list[Batch]:
    """Return the batch of each update. The columns cross to the device together."""
    tensors = map_columns(lambda part: to_tensor(part, device).unbind(), drawn)
    return [map_columns(lambda parts: parts[i], tensors) for i in range(len(drawn["rewards"]))]  # noqa: B023


class Feed:
    """For buffers and a learner that are both on the host."""

    def __init__(self, experience: Experience, device: torch.device) -> None:
        self._experience, self._device = experience, device
        shape = (UPDATES_PER_BLOCK, experience.settings.train_batch_size_per_learner)
        self._errors = torch.full(shape, torch.nan, device=device)
        self.errors = self._errors.unbind()
        """For each of a block's updates, where to put its TD errors if there are priorities."""

    def blocks(
        self, count: int, scales: Scales, rng: np.random.Generator, accelerates: bool
    ) -> Iterator[list[Batch]]:
        """Yield the batches of `count` updates. Take a block's steps before asking for the next."""
        for first in range(0, count, UPDATES_PER_BLOCK):
            size = min(count - first, UPDATES_PER_BLOCK)
            columns, rows = self._experience.batches_on_host(size, scales, rng)
            yield self._handed_over(columns)
            self._set_priorities(rows)

    def whole(self, batch: Batch) -> Batch:
        """Call this in the step, on a batch that `blocks` gave, to get its columns."""
        return batch

    def _handed_over(self, columns: Columns) -> list[Batch]:
        return each_batch(columns, self._device)

    def _set_priorities(self, rows: Any) -> None:
        self._experience.set_errors(rows, self._errors)


class CopyingFeed(Feed):
    """For buffers on the host and a learner on a GPU.

    A block always lies in the same tensors there. A step is given only its place in the block,
    since a CUDA graph copies each of its arguments.
    """

    def __init__(self, experience: Experience, device: torch.device) -> None:
        super().__init__(experience, device)
        self._block: Columns = {}
        places = torch.arange(UPDATES_PER_BLOCK, device=device).split(1)
        self._batches = [{_UPDATE: place.clone()} for place in places]  # aligned, for Inductor

    def whole(self, batch: Batch) -> Batch:
        return map_columns(lambda part: part.index_select(0, batch[_UPDATE])[0], self._block)

    def _handed_over(self, columns: Columns) -> list[Batch]:
        tensors = map_columns(torch.as_tensor, columns)
        self._block = self._block or map_columns(self._room_for, tensors)
        map_columns(lambda own, new: own[: len(new)].copy_(new, True), self._block, tensors)
        return self._batches[: len(tensors["rewards"])]

    def _room_for(self, part: Tensor) -> Tensor:
        shape = (UPDATES_PER_BLOCK, *part.shape[1:])
        return torch.zeros(shape, dtype=part.dtype, device=self._device)


class DeviceFeed(CopyingFeed):
    """For buffers and a learner on a GPU. A block is one CUDA graph, and its priorities another.

    Every block is drawn in full, so that all have one shape.
    """

    def __init__(self, experience: Experience, device: torch.device) -> None:
        super().__init__(experience, device)
        self._scales: dict[str, Tensor] = {}
        self._on_host: Scales = {}
        _, size = experience.shares()[0]
        self._rows = torch.zeros((UPDATES_PER_BLOCK, size), dtype=torch.int64, device=device)
        self._lacks_steps = torch.zeros((), dtype=torch.bool, device=device)
        name = "Drawing batches"
        draw = fused(self._draw, device, name) if fuses_draws(experience) else self._draw
        self._fast_fill: Any = captured(lambda keys: self._fill(draw(keys)), device, name)
        self._fast_prioritize = captured(self._prioritize, device, "Setting priorities")

    def blocks(
        self, count: int, scales: Scales, rng: np.random.Generator, accelerates: bool
    ) -> Iterator[list[Batch]]:
        self._follow(scales)
        keys = np.pad(draw_keys(count, rng), (0, -count % UPDATES_PER_BLOCK))
        self._errors.fill_(torch.nan)  # which sets no priority, where a block has no update
        self._lacks_steps.zero_()
        for number, own in enumerate(to_tensor(keys, self._device).split(UPDATES_PER_BLOCK)):
            self._fast_fill(own) if accelerates else self._fill(self._draw(own))
            yield self._batches[: count - number * UPDATES_PER_BLOCK]
            if self._experience.is_prioritized:
                self._fast_prioritize() if accelerates else self._prioritize()
        waiting.about_to_wait()
        require_steps(self._lacks_steps)

    def _follow(self, scales: Scales) -> None:
        for name, values in scales.items():
            if name not in self._scales:
                self._scales[name] = to_tensor(values.copy(), self._device)
            elif not np.array_equal(values, self._on_host[name]):
                self._scales[name].copy_(torch.from_numpy(values), non_blocking=True)
        self._on_host = scales

    def _draw(self, keys: Tensor) -> list[Tensor]:
        columns, rows = self._experience.batches(KeyedDraws(keys), self._scales)
        parts = [rows]
        self._structure = map_columns(parts.append, columns)  # their keys, without the tensors
        return parts

    def _fill(self, drawn: list[Tensor]) -> list[Tensor]:
        rows = next(parts := iter(drawn))
        self._rows.copy_(rows)
        self._lacks_steps |= (rows == NO_ROW).any()
        self._handed_over(map_columns(lambda _: next(parts), self._structure))
        return []

    def _prioritize(self) -> list[Tensor]:
        self._set_priorities(self._rows)
        self._errors.fill_(torch.nan)
        return []
