"""One policy's episodes in the cache: a file for each column, with the episodes end to end."""

import dataclasses
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES
from rollcast.data.extremes import Extremes
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array


class Steps(NamedTuple):
    observations: Array
    actions: Array
    rewards: Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """In the files each column is flat, with an observation's parts side by side."""

    observations: dict[tuple[str, ...], tuple[int, ...]]
    """The shape of each part, by its keys."""
    action: tuple[int, ...]
    are_pixels: bool

    def row_types(self) -> list[np.dtype[Any]]:
        """In the order of `Steps`."""
        width = sum(map(math.prod, self.observations.values()))
        return [
            np.dtype((np.uint8 if self.are_pixels else np.float32, (width,))),
            np.dtype((np.float32, (math.prod(self.action),))),
            np.dtype(np.float64),
        ]

    def describe_observations(self) -> str:
        parts = (f"{'.'.join(keys)} {shape}".strip() for keys, shape in self.observations.items())
        return ", ".join(parts)


@dataclasses.dataclass(frozen=True)
class Summary:
    """All that is known without reading a step."""

    layout: Layout
    first_place: str
    spaces: list[dict[str, Any]] | None
    """Of observations and actions, if the files state them."""
    observation_extremes: Extremes
    action_extremes: Extremes
    lengths: Array
    terminated: Array
    returns: Array
    largest_return_to_go: float
    moments: RunningMeanStd
    sha256: str

    def as_dict(self) -> dict[str, Any]:
        return {k: vars(v) if dataclasses.is_dataclass(v) else v for k, v in vars(self).items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Summary":
        kinds: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls)}
        nested = {k: kinds[k](**v) for k, v in values.items() if dataclasses.is_dataclass(kinds[k])}
        return cls(**{**values, **nested})


class ColumnFiles:
    """Each read maps only its own rows, and so leaves nothing of them in memory."""

    def __init__(self, folder: Path, layout: Layout, lengths: Array) -> None:
        self._types, self._lengths = layout.row_types(), lengths
        self._starts = np.concatenate([[0], np.cumsum(lengths)])
        # Held open, so that training outlives a removal of the cache.
        self._files = [(folder / name).open("rb") for name in Steps._fields]
        for file in self._files:
            weakref.finalize(self, file.close)

    def are_whole(self) -> bool:
        sizes = [file.seek(0, 2) for file in self._files]
        return sizes == [int(self._starts[-1]) * kind.itemsize for kind in self._types]

    def read(self, first: int, stop: int) -> Steps:
        """The steps of the episodes from `first` to before `stop`."""
        start, count = int(self._starts[first]), int(self._starts[stop] - self._starts[first])
        return Steps(
            *(
                np.array(np.memmap(file, kind, "r", start * kind.itemsize, (count,)))
                for file, kind in zip(self._files, self._types, strict=True)
            )
        )

    def blocks(self) -> Iterator[tuple[Steps, Array]]:
        """Everything, in blocks of whole episodes, each block with its episodes' lengths."""
        rows = CHUNK_BYTES // sum(kind.itemsize for kind in self._types) + 1
        first = 0
        while first < len(self._lengths):
            stop = min(
                int(self._starts.searchsorted(self._starts[first] + rows)), len(self._lengths)
            )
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
