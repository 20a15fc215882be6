"""Reads one policy's episodes from the cache, which has one binary file for each column."""

import dataclasses
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES, Chunk, Names
from rollcast.data.extremes import Extremes
from rollcast.data.horizon import ranges
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array

Shapes = dict[tuple[str, ...], tuple[int, ...]]  # the shape of each part, by its key path
FINAL_OBSERVATIONS = "final_observations"  # a file with a row for each episode
ACTION_PROBS = "action_probs"  # a file with a float64 for each step, 0 if unknown. Or it is empty


class Steps(NamedTuple):
    observations: Array
    actions: Array
    rewards: Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of an observation and an action, which the cache's files store flattened."""

    observations: Shapes
    actions: Shapes
    are_pixels: bool

    @classmethod
    def of(cls, chunk: Chunk) -> "Layout":
        leaves = chunk.observations
        are_pixels = all(leaf.dtype == np.uint8 and leaf.ndim > 2 for leaf in leaves.values())
        seen, taken = ({k: v.shape[1:] for k, v in own.items()} for own in (leaves, chunk.actions))
        return cls(seen, taken, are_pixels)

    def sizes(self) -> list[dict[tuple[str, ...], int]]:
        """Return the flattened size of each part of the observation, and of the action."""
        both = (self.observations, self.actions)
        return [{keys: math.prod(shape) for keys, shape in parts.items()} for parts in both]

    def row_types(self) -> list[np.dtype[Any]]:
        """Return the dtype of one row of each column, in the order of `Steps`."""
        parts, action_parts = self.sizes()
        return [
            np.dtype((np.uint8 if self.are_pixels else np.float32, (sum(parts.values()),))),
            np.dtype((np.float32, (sum(action_parts.values()),))),
            np.dtype(np.float64),
        ]


def describe_shapes(shapes: Shapes) -> str:
    return ", ".join(f"{'.'.join(keys)} {shape}".strip() for keys, shape in shapes.items())


@dataclasses.dataclass(frozen=True)
class Summary:
    """The shapes and statistics of one policy's data, gathered when the cache is built."""

    layout: Layout
    first_place: str
    spaces: list[dict[str, Any]] | None
    """The observation and the action space, if the files state them."""
    observation_extremes: Extremes
    action_extremes: Extremes
    lengths: Array
    terminated: Array
    returns: Array
    largest_return_to_go: float
    moments: RunningMeanStd
    sha256: str
    has_final_observation: Array
    """For each episode, whether the cache holds the observation after its last step."""
    mixes_endings: bool
    """Whether `terminated` may also be true for an episode that a time limit ended."""
    endings_sha256: str
    is_ended: Array
    """For each episode, whether a flag marks its last step."""
    is_loose: bool
    """Whether the rows are loose transitions. The episodes are then only fragments of real ones."""
    names: dict[str, Names]
    has_action_probs: bool
    categories: dict[str, dict[int, list[str]]]
    """For `obs` and `action`, the texts of each entry that is an index into them."""
    unlisted: dict[str, tuple[str, str]]
    """By column, the first text that `data.categories` does not list, and its place."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Summary":
        kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        nested = {k: kinds[k](**v) for k, v in values.items() if dataclasses.is_dataclass(kinds[k])}
        return cls(**{**values, **nested})


class ColumnFiles:
    """The open column files. Each read maps only the rows it needs, to keep memory use low."""

    def __init__(self, folder: Path, layout: Layout, lengths: Array) -> None:
        self._types = layout.row_types()
        self._lengths = lengths
        self._starts = np.concatenate([[0], np.cumsum(lengths)])
        # Held open, so that training outlives a removal of the cache.
        self._files = [(folder / name).open("rb") for name in Steps._fields]
        self._finals = (folder / FINAL_OBSERVATIONS).open("rb")
        self._probs = (folder / ACTION_PROBS).open("rb")
        for file in (*self._files, self._finals, self._probs):
            weakref.finalize(self, file.close)

    def are_complete(self, summary: Summary) -> bool:
        if self._probs.seek(0, 2) != 8 * self._starts[-1] * summary.has_action_probs:
            return False
        sizes = [file.seek(0, 2) for file in (*self._files, self._finals)]
        finals = np.flatnonzero(summary.has_final_observation).max(initial=-1) + 1
        counts = zip([*[self._starts[-1]] * 3, finals], [*self._types, self._types[0]], strict=True)
        return sizes == [int(count) * kind.itemsize for count, kind in counts]

    def read(self, first: int, stop: int) -> Steps:
        """Return the steps of the episodes in `range(first, stop)`."""
        start, count = int(self._starts[first]), int(self._starts[stop] - self._starts[first])
        return Steps._make(
            np.array(np.memmap(file, kind, "r", start * kind.itemsize, (count,)))
            for file, kind in zip(self._files, self._types, strict=True)
        )

    def take(self, episodes: Array) -> Steps:
        """Return the steps of any episodes, one after the other."""
        rows = ranges(self._starts[episodes], self._lengths[episodes])
        pairs = zip(self._files, self._types, strict=True)
        return Steps._make(np.asarray(np.memmap(file, kind, "r")[rows]) for file, kind in pairs)

    def action_probs(self, episodes: Array) -> Array:
        rows = ranges(self._starts[episodes], self._lengths[episodes])
        probs = np.memmap(self._probs, np.float64, "r")[rows]
        return np.where(probs > 0, probs, np.nan)

    def final_observations(self, episodes: Array) -> Array:
        return np.asarray(np.memmap(self._finals, self._types[0], "r")[episodes])

    def batches(self, episodes: Array) -> list[Array]:
        """Split episodes into batches that are small enough to `take`."""
        sizes = self._lengths[episodes] * sum(kind.itemsize for kind in self._types)
        return np.split(episodes, np.flatnonzero(np.diff(np.cumsum(sizes) // CHUNK_BYTES)) + 1)

    def blocks(self) -> Iterator[tuple[Steps, Array]]:
        """Yield all steps in blocks of whole episodes, each with the lengths of its episodes."""
        rows = CHUNK_BYTES // sum(kind.itemsize for kind in self._types) + 1
        first = 0
        while first < len(self._lengths):
            stop = int(self._starts[:-1].searchsorted(self._starts[first] + rows))
            yield self.read(first, stop), self._lengths[first:stop]
            first = stop


@dataclasses.dataclass(frozen=True)
class Episodes:
    summary: Summary
    files: ColumnFiles

    def __len__(self) -> int:
        return len(self.summary.lengths)

    def __getitem__(self, index: int) -> Steps:
        return self.files.read(index, index + 1)
