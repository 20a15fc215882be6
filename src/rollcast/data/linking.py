"""Decides which row follows which, by comparing each `next_obs` with the other rows' observations.

A piece is a set of rows in one chunk that are known to follow each other. Only the `next_obs` of
its last row is kept, so data that is in order costs a few rows for each episode.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES, Chunk
from rollcast.preprocessing.spaces import Array

_TOLERANCE = 1e-6  # relative: the two columns may have been rounded to float32 in different ways
_MOST_FRAGMENTS = 0.1  # the share of episodes that may lack their end, if they are to count as such
_PIECE = np.dtype(
    [(name, np.int64) for name in ("episode", "step", "length", "first_row")]
    + [(name, bool) for name in ("ends", "terminated", "has_column", "has_next")]
)


@dataclasses.dataclass(frozen=True)
class Chains:
    """The episodes that the pieces make up."""

    offsets: Array
    """For each piece, the place of its first row once all rows are in order."""
    lengths: Array
    last_pieces: Array
    is_ended: Array
    terminated: Array
    has_final: Array
    breaks: int
    """How many rows are not followed by the row that their order, ids and timesteps suggest."""
    is_loose: bool


class Linker:
    def __init__(self, file: Path, kind: np.dtype[Any]) -> None:
        """`file` is a temporary one, and `kind` the dtype of a flat observation."""
        self._file, self._kind = file, kind
        self._tails = file.open("wb")
        self._pieces: list[Array] = []
        self._count = self._rows = 0
        self.first_break: str | None = None
        self.sees_every_row = True
        """Whether all chunks had a `next_obs` column."""

    def add(
        self, chunk: Chunk, episodes: Array, steps: Array, own: Array, following: Array | None
    ) -> Array:
        """Return each row's piece and its place in it. An unknown row of `following` is NaN."""
        order = np.lexsort((steps, episodes))
        earlier, later = order[:-1], order[1:]
        ends = np.zeros(len(chunk), bool) if chunk.ends is None else chunk.ends
        goes_on = (episodes[earlier] == episodes[later]) & ~ends[earlier]
        is_linked = goes_on & (steps[later] - steps[earlier] == 1)
        has_next: Any = np.zeros(len(chunk), bool)
        if following is not None:
            has_next = np.isfinite(following).all(1)
            is_linked &= _are_same(following[earlier], own[later])
            if (
                not self.first_break
                and (is_break := goes_on & has_next[earlier] & ~is_linked).any()
            ):
                self.first_break = chunk.locate(int(earlier[is_break].min()))
        starts = np.flatnonzero(np.append(True, ~is_linked))
        lengths = np.diff(starts, append=len(chunk))
        first, last = order[starts], order[starts + lengths - 1]

        pieces = np.zeros(len(starts), _PIECE)
        pieces["episode"], pieces["step"] = episodes[first], steps[first]
        pieces["length"], pieces["first_row"] = lengths, self._rows + first
        pieces["ends"], pieces["has_next"] = ends[last], has_next[last]
        pieces["has_column"] = following is not None
        if chunk.terminated is not None:
            pieces["terminated"] = ends[last] & chunk.terminated[last]
        if following is not None:
            self._tails.seek(self._count * self._kind.itemsize)
            tails = np.where(has_next[last, None], following[last], 0)
            self._tails.write(tails.astype(self._kind.base).tobytes())

        places = np.empty((len(chunk), 2), np.int64)
        places[order, 0] = self._count + np.arange(len(starts)).repeat(lengths)
        places[order, 1] = np.arange(len(chunk)) - starts.repeat(lengths)
        self._pieces.append(pieces)
        self._count, self._rows = self._count + len(pieces), self._rows + len(chunk)
        self.sees_every_row &= following is not None
        return places

    def close(self) -> None:
        if not self._tails.closed:
            self._tails.truncate(self._count * self._kind.itemsize)
            self._tails.close()

    def place(self, episodes: Array, steps: Array) -> None:
        """Give their episode and step to the rows that were added with the episode `~number`."""
        for pieces in self._pieces:
            is_open = pieces["episode"] < 0
            numbers = ~pieces["episode"][is_open]
            pieces["episode"][is_open], pieces["step"][is_open] = episodes[numbers], steps[numbers]

    def finish(self, observations: Path, groups: Array) -> Chains:
        """`observations` has the rows as they came. `groups` numbers each episode's ids."""
        pieces = np.concatenate(self._pieces)
        numbers = np.lexsort((pieces["step"], pieces["episode"]))
        pieces = pieces[numbers]
        earlier, later = pieces[:-1], pieces[1:]
        is_suggested = earlier["episode"] == later["episode"]
        holds = is_suggested & ~earlier["ends"]
        holds &= earlier["step"] + earlier["length"] == later["step"]
        checked = np.flatnonzero(holds & earlier["has_next"])
        tails = self._blocks(self._file, numbers[checked])
        heads = self._blocks(observations, later["first_row"][checked])
        holds[checked] = np.concatenate([holds[:0], *map(_are_same, tails, heads)])

        if breaks := int((is_suggested & ~holds).sum()):
            holds &= earlier["has_next"] | ~earlier["has_column"]  # the order is no evidence
        successors = np.append(np.where(holds, np.arange(1, len(pieces)), -1), -1)
        group = groups[pieces["episode"]]
        if breaks:
            open_ends = np.flatnonzero((successors < 0) & pieces["has_next"] & ~pieces["ends"])
            beginnings = np.flatnonzero(np.append(True, ~holds))
            end, beginning = _only_matches(
                self._hashes(self._file, numbers[open_ends]) ^ group[open_ends],
                self._hashes(observations, pieces["first_row"][beginnings]) ^ group[beginnings],
            )
            successors[open_ends[end]] = beginnings[beginning]

        order, starts = _walk(successors)
        sizes, last = pieces["length"][order], order[np.append(starts[1:], len(order)) - 1]
        offsets = np.empty(len(pieces), np.int64)
        offsets[numbers[order]] = np.cumsum(sizes) - sizes
        lengths, is_ended = np.add.reduceat(sizes, starts), pieces["ends"][last]
        # The longest may have met a time limit, and each env's latest may be still under way.
        is_fragment = ~is_ended & (lengths < max(lengths.max(), 2))
        fragments = is_fragment.sum() - len(np.unique(group[last][is_fragment]))
        return Chains(
            offsets=offsets,
            lengths=lengths,
            last_pieces=numbers[last],
            is_ended=is_ended,
            terminated=pieces["terminated"][last],
            has_final=pieces["has_next"][last],
            breaks=breaks,
            is_loose=bool(breaks and fragments > _MOST_FRAGMENTS * len(lengths)),
        )

    def final_observations(self, chains: Chains) -> Iterator[Array]:
        """Yield a row for each episode up to the last that has one. The others' rows are zeros."""
        count = np.flatnonzero(chains.has_final).max(initial=-1) + 1
        return self._blocks(self._file, chains.last_pieces[:count])

    def _blocks(self, file: Path, rows: Array) -> Iterator[Array]:
        for block in blocks_of(rows, self._kind):
            yield np.asarray(np.memmap(file, self._kind, "r")[block])

    def _hashes(self, file: Path, rows: Array) -> Array:
        blocks = (block + 0 for block in self._blocks(file, rows))  # which turns -0.0 into 0.0
        return np.fromiter((hash(row.tobytes()) for block in blocks for row in block), np.int64)


def blocks_of(rows: Array, kind: np.dtype[Any]) -> Iterator[Array]:
    """Split indices into blocks whose rows, of the dtype `kind`, are few enough to hold."""
    count = CHUNK_BYTES // kind.itemsize + 1
    return (rows[start : start + count] for start in range(0, len(rows), count))


def _are_same(following: Array, observations: Array) -> Array:
    is_same: Array = (following == observations).all(1)
    if observations.dtype.kind == "f" and len(rest := np.flatnonzero(~is_same)):
        is_same[rest] = np.isclose(following[rest], observations[rest], _TOLERANCE, 0).all(1)
    return is_same


def _only_matches(left: Array, right: Array) -> tuple[Array, Array]:
    """Return the indices of the values that are in both arrays, and just once in each."""
    once = []
    for values in (left, right):
        _, indices, counts = np.unique(values, return_index=True, return_counts=True)
        once.append(indices[counts == 1])
    _, in_left, in_right = np.intersect1d(left[once[0]], right[once[1]], return_indices=True)
    return once[0][in_left], once[1][in_right]


def _walk(successors: Array) -> tuple[Array, Array]:
    """Return the pieces chain by chain, and where each chain starts. A cycle is cut open."""
    count = len(successors)
    if ((successors < 0) | (successors == np.arange(1, count + 1))).all():
        return np.arange(count), np.flatnonzero(np.append(True, successors[:-1] < 0))
    after = successors.tolist()
    order: list[int] = []
    starts, is_seen = [], [False] * count
    for first in [*np.setdiff1d(np.arange(count), successors).tolist(), *range(count)]:
        if not is_seen[piece := first]:
            starts.append(len(order))
            while piece >= 0 and not is_seen[piece]:
                is_seen[piece] = True
                order.append(piece)
                piece = after[piece]
    return np.array(order), np.array(starts)
