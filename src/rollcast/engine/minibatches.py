"""The order in which a learner goes through its data, and the minibatches that it makes of it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast import seeding
from rollcast.arrays import namespace_of
from rollcast.collect.rollout import Rollout
from rollcast.nn.inputs import SEQUENCES, Batch, Graphs, Inputs, to_inputs, to_tensor
from rollcast.nn.recurrent import sequence_grid
from rollcast.optim.accelerate import captured, fused
from rollcast.preprocessing.features import VECTOR, Features
from rollcast.preprocessing.spaces import Array
from rollcast.random_streams import fold_in, permutation

ROW_WEIGHTS = "weights"
"""The column of a padded minibatch. A mean of rows times these is the mean of the real rows."""
Indices = Any  # in NumPy, or for a rollout of tensors on the device


class Minibatcher:
    """Puts a rollout on the device, and makes minibatches of its valid transitions, its rows.

    With a `max_seq_len`, rows stay in sequences. A row's place is its index in the flattened
    [time, env] grid, and an order lists the rows by their numbers.
    """

    def __init__(
        self,
        rollout: Rollout,
        max_seq_len: int | None,
        device: torch.device,
        with_next_obs: bool = False,
    ) -> None:
        self._device, self._xp = device, namespace_of(rollout.columns["valid"])
        self.columns = to_inputs(rollout.columns, device)
        self.observations = {"obs": to_inputs(rollout.flat_obs(), device)}
        if with_next_obs:
            self.observations["next_obs"] = to_inputs(_next_obs(rollout), device)
        self.tail_obs = to_inputs(rollout.tail_obs, device)
        self.grid: Batch = self.columns | self.observations
        self.is_numpy = self._xp is np
        columns = rollout.columns if self.is_numpy else self.columns
        valid = columns["valid"]
        self.size = math.prod(valid.shape)
        self._places: Indices = None  # if all are valid, and in their own order
        self._labels: Indices = None  # the sequence that each row is in
        self._longest = min(max_seq_len or 1, len(valid))
        if max_seq_len:
            ended = columns["terminateds"] | columns["truncateds"]
            self._places, self._labels = sequences(valid, ended, max_seq_len)
        elif not (rollout.is_full or valid.all()):
            self._places = self._xp.argwhere(valid.ravel())[:, 0]
        self.places = None if self._places is None else to_tensor(self._places, device)
        has_all_tails = len(self.tail_obs[VECTOR]) == self.size
        self.has_fixed_shapes = self.places is None and has_all_tails and not self.is_numpy

    def __len__(self) -> int:
        return self.size if self._places is None else len(self._places)

    def orders(self, rng: np.random.Generator, shuffler: "Shuffler") -> Iterator[Indices]:
        """Yield a random order for each of the shuffler's epochs."""
        labels = self._labels
        if self.is_numpy:
            count = len(self) if labels is None else labels[-1] + 1
            drawn: Any = (rng.permutation(count) for _ in range(shuffler.epochs))
        else:
            drawn = shuffler(len(self), is_usual=len(self) == self.size)
        for order in drawn:
            yield order if labels is None else order[labels].argsort(stable=True)

    def in_order(self, count: int) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield the observations and actions of all rows, in about this many parts."""
        batch = {"obs": self.observations["obs"], "actions": self.columns["actions"].flatten(0, 1)}
        if self._places is None and count == 1:
            yield batch["obs"], batch["actions"]
            return
        (sizes,) = minibatch_sizes([len(self)], count).tolist()
        for part in self.minibatches(batch, [self._arange(len(self))], sizes):
            yield part["obs"], part["actions"]

    def scattered(self, parts: list[Tensor]) -> Tensor:
        """Put what was computed `in_order` in the rows' places, with zeros in the others."""
        column = torch.cat(parts) if parts[1:] else parts[0].contiguous()
        if self.places is None:
            return column
        return column.new_zeros(self.size, *column.shape[1:]).index_copy_(0, self.places, column)

    def minibatches(
        self, batch: Batch, orders: Sequence[Indices], sizes: list[int], width: int | None = None
    ) -> Iterator[Batch]:
        """Split each order into minibatches of these sizes, or pad each to `width` rows.

        A sequence that is split resumes from its stored state.
        """
        weights = is_real = None
        if width:
            index, is_real, weights = self._padding(len(sizes), width)
            orders, sizes = [order[index.ravel()] for order in orders], [width] * len(sizes)
        bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
        grids = self._sequence_grids(orders, bounds, is_real)
        columns = {name: column for name, column in batch.items() if isinstance(column, Tensor)}
        for order in orders:
            places = self._places_of(order)
            index = to_tensor(places, self._device)
            parts: Batch = {name: each.index_select(0, index) for name, each in columns.items()}
            # Splitting costs a call for each column, which a compiled epoch of one part is spared.
            parts = {k: v.split(sizes) if sizes[1:] else [v] for k, v in parts.items()}
            parts |= {} if weights is None else {ROW_WEIGHTS: weights}
            for number, (start, stop) in enumerate(bounds):
                minibatch = {name: column[number] for name, column in parts.items()}
                own, layout = index[start:stop], next(grids)
                for name in self.observations:
                    if name in batch:
                        minibatch[name] = layout | {
                            key: part.select(places[start:stop])
                            if isinstance(part, Graphs)
                            else part.index_select(0, own)
                            for key, part in batch[name].items()
                        }
                yield minibatch

    def table(
        self, orders: Sequence[Indices], count: int, width: int | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the places of `count` minibatches an order, and any weights, as [step, row]."""
        joined, weights = self._xp.stack(orders), None
        if width:
            index, _, weights = self._padding(count, width)
            joined, weights = joined[:, index.ravel()], weights.repeat(len(orders), 1)
        places = self._places_of(joined).reshape(len(orders) * count, -1)
        return to_tensor(places, self._device), weights

    def _padding(self, count: int, width: int) -> tuple[Indices, Indices, Tensor]:
        """Fill up each minibatch with its last row. Return positions in an order, whether each is
        a real row, and its weight, all as [minibatch, row]."""
        least, extra = divmod(len(self), count)
        numbers, rows = self._arange(count)[:, None], self._arange(width)
        sizes = least + (numbers < extra)
        index = numbers * least + numbers.clip(max=extra) + self._xp.minimum(rows, sizes - 1)
        is_real = rows < sizes
        weights = to_tensor(is_real * width / sizes, self._device).float()
        return index, is_real, weights

    def _sequence_grids(
        self, orders: Sequence[Indices], bounds: list[tuple[int, int]], is_real: Indices
    ) -> Iterator[Inputs]:
        """On a GPU, all the grids have one of a few shapes, so that a CUDA graph serves many."""
        if self._labels is None:
            return itertools.repeat({})
        labels = [self._labels[order] for order in orders]
        if is_real is not None:
            spare = -1 - self._arange(bounds[-1][1]) // self._longest
            labels = [self._xp.where(is_real.ravel(), own, spare) for own in labels]
        parts, shape = [own[start:stop] for own in labels for start, stop in bounds], None
        if self._device.type == "cuda":
            most = self._xp.stack([(own[1:] != own[:-1]).sum() for own in parts]).max()
            shape = self._longest, rounded_up(int(most) + 1, bits=3)
        return ({SEQUENCES: to_tensor(sequence_grid(own, shape), self._device)} for own in parts)

    def _places_of(self, order: Indices) -> Indices:
        return order if self._places is None else self._places[order]

    def _arange(self, count: int) -> Indices:
        return np.arange(count) if self.is_numpy else torch.arange(count, device=self._device)


class Shuffler:
    """Draws the orders of all epochs on a device. They are the same on a CPU and on a GPU."""

    def __init__(self, epochs: int, device: torch.device) -> None:
        self.epochs, self._device = epochs, device
        self._key = torch.zeros((), dtype=torch.int64, device=device)
        self._replayed: dict[int, Callable[[], Tensor]] = {}
        self.is_accelerated, self.key = False, 0

    def __call__(self, rows: int, is_usual: bool) -> Tensor:
        """Return [epoch, row]. `is_usual` says that later calls are likely to have as many rows."""
        self._key.fill_(self.key)
        draw, device = functools.partial(shuffled, self._key, self.epochs, rows), self._device
        if not (self.is_accelerated and is_usual and device.type == "cuda"):
            return draw()
        if rows not in self._replayed:
            name = "Shuffling"
            self._replayed[rows] = captured(fused(draw, device, name), device, name, copies=False)
        return self._replayed[rows]()


def shuffled(key: Tensor, epochs: int, rows: int) -> Tensor:
    orders: Tensor = permutation(
        fold_in(key, torch.arange(epochs, device=key.device)[:, None]), rows
    )
    return orders


def gather(batch: Batch, places: Tensor) -> Batch:
    return {
        name: gather(part, places) if isinstance(part, dict) else part.index_select(0, places)
        for name, part in batch.items()
    }


def rounded_up(number: int, bits: int = 1) -> int:
    """Return the least number from this one on that has at most `bits` significant bits."""
    unit = 1 << max(number.bit_length() - bits, 0)
    return -(-number // unit) * unit


def _next_obs(rollout: Rollout) -> Features:
    """Return each row's successor, flat. It is the next row, or after a last step in `tail_obs`."""
    tail, following = rollout.columns["tail"].ravel(), {}
    for key, part in rollout.flat_obs().items():
        if isinstance(part, Tensor):  # a mask as an index would wait for the GPU
            own = to_tensor(tail, part.device)
            is_last = (own >= 0).view(-1, *[1] * (part.ndim - 1))
            last = torch.as_tensor(rollout.tail_obs[key])[own]
            following[key] = last.where(is_last, part.roll(-rollout.num_envs, 0))
        else:
            following[key] = np.roll(part, -rollout.num_envs, 0)
            following[key][tail >= 0] = rollout.tail_obs[key][tail[tail >= 0]]
    return following


def sequences(valid: Indices, ended: Indices, max_length: int) -> tuple[Indices, Indices]:
    """Return the valid indices of a [time, env] grid, env by env, and the sequence of each.

    A sequence ends with its episode, with the rollout, or after `max_length` steps.
    """
    xp = namespace_of(valid)
    envs, times = xp.argwhere(valid.T).T
    is_last = ended[times, envs]
    episodes = envs + is_last.cumsum(0) - 1 * is_last  # a number for each piece of an episode
    steps = xp.arange(len(envs), device=valid.device) - xp.searchsorted(episodes, episodes)
    return times * valid.shape[1] + envs, (steps % max_length == 0).cumsum(0) - 1


class EpisodeOrder:
    """Goes through one learner's episodes of a dataset, in a new random order on each pass."""

    def __init__(self, episodes: Array, rank: int) -> None:
        self._episodes, self._rank = episodes, rank
        self._orders: dict[tuple[int, int], Array] = {}  # only the latest is kept

    def episode_at(self, position: int, seed: int) -> int:
        passes, index = divmod(position, len(self._episodes))
        if (seed, passes) not in self._orders:
            rng = seeding.generator(seed, seeding.Stream.DATA_ORDER, self._rank, passes)
            self._orders = {(seed, passes): rng.permutation(self._episodes)}
        return int(self._orders[seed, passes][index])


def minibatch_sizes(rows_per_learner: list[int], wanted: int) -> Array:
    """Return sizes as [learner, minibatch], so that all learners take equally many steps."""
    count = min(wanted, *rows_per_learner)
    rows = np.array(rows_per_learner)[:, None]
    return np.asarray(rows // count + (np.arange(count) < rows % count))
