"""Put rows back together into episodes, however they were split, interleaved or numbered."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollcast.data.chunks import Chunk
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

Key = tuple[Any, ...]  # the episode id or None, then the env and agent ids
_SETTING = "`data.episodes_span_files`"


@dataclasses.dataclass(slots=True)
class _Episode:
    index: int
    file: str
    """The one that it was last seen in."""
    start: int
    stop: int
    """The rows that have come in order cover the steps from `start` to before `stop`."""
    ended_at: int | None = None
    is_terminated: bool = False
    strays: list[tuple[int, int, str]] | None = None
    """The start, stop and place of each run of rows that came out of order."""


class Assembler:
    """Gives each row of one policy its episode and its step. It keeps no rows itself."""

    def __init__(self, span_files: bool | None, tell: Callable[[str, str], None]) -> None:
        """`tell` takes a topic and a notice."""
        self._span_files, self._tell = span_files, tell
        self._episodes: list[_Episode] = []
        self._by_key: dict[Key, _Episode] = {}
        self._latest: _Episode | None = None
        self._file = ""
        self._is_interleaved = self._has_boundaries = self._reuses_ids = False
        self.is_in_order = True
        """Whether the rows came episode by episode and step by step."""

    def add(self, chunk: Chunk, file: str) -> tuple[Array, Array]:
        runs = list(_runs(chunk))
        if file != self._file:
            self._enter(file, chunk)
            if self._span_files is None and chunk.t is None and self._starts_afresh(chunk, runs):
                self._by_key.clear()
        has_ends = chunk.ends is not None and bool(chunk.ends.any())
        self._has_boundaries |= has_ends or chunk.episode_ids is not None or chunk.t is not None
        episodes, steps = np.empty(len(chunk), np.int64), np.empty(len(chunk), np.int64)
        for key, rows in runs:
            first, last = int(rows[0]), int(rows[-1])
            episode = self._continued(key, chunk, first) or self._begin(key, chunk, first)
            start = episode.stop if chunk.t is None else int(chunk.t[first])
            self._extend(episode, start, len(rows), chunk, first)
            if chunk.ends is not None and chunk.ends[last]:
                episode.ended_at = start + len(rows)
                episode.is_terminated = chunk.terminated is not None and bool(
                    chunk.terminated[last]
                )
            episodes[rows], steps[rows] = episode.index, np.arange(start, start + len(rows))
            if last - first >= len(rows):
                self._is_interleaved, self.is_in_order = True, False
                self._tell_of_return(key, chunk, int(rows[np.argmax(np.diff(rows) > 1) + 1]))
        return episodes, steps

    def finish(self) -> tuple[Array, Array, Array]:
        """Return each episode's first step, its length, and whether it terminated."""
        self._check_had_boundaries()
        for episode in self._episodes:
            _take_in_strays(episode)
        columns = [(e.start, e.stop - e.start, e.is_terminated) for e in self._episodes]
        starts, lengths, terminated = np.array(columns, np.int64).T
        return starts, lengths, terminated.astype(bool)

    def _check_had_boundaries(self) -> None:
        if not self._has_boundaries and self._span_files is not False:
            raise InputError(
                f"{self._file} has no episode boundaries: from row 1 on, no row is marked as done, "
                "and there is no episode id and no timestep. Add a `done` or an `episode_id` "
                f"column, or name yours in `data.columns`. If a file is an episode, set {_SETTING} "
                "to false."
            )

    def _enter(self, file: str, chunk: Chunk) -> None:
        if self._file and chunk.is_self_contained and not self._span_files:
            self._check_had_boundaries()
        if chunk.ends is None or (chunk.is_self_contained and not self._span_files):
            self._has_boundaries = False
        self._file = file
        if self._span_files is False:
            self._by_key.clear()
        if chunk.ends is None and chunk.episode_ids is None and chunk.t is None:
            self._check_had_boundaries()

    def _continued(self, key: Key, chunk: Chunk, row: int) -> _Episode | None:
        """The episode that the run from `row` on belongs to, unless it begins one."""
        episode = self._by_key.get(key)
        if episode is None:
            return None
        has_id, is_closed = key[0] is not None, episode.ended_at is not None
        if chunk.t is not None:
            t = int(chunk.t[row])
            if not has_id:
                return episode if not is_closed and t >= episode.stop else None
            if t == episode.start and (is_closed or episode.file != self._file):
                return None
            is_closed = episode.ended_at is not None and t >= episode.ended_at
        elif episode is not self._latest:
            self._tell_of_return(key, chunk, row)
        if not is_closed:
            return episode
        if has_id and episode.file == self._file:
            self._reuses_ids = True
            self._tell(
                "reused id",
                f"{chunk.locate(row)}: the episode id {key[0]} comes again after its episode has "
                "ended. Such rows begin a new episode.",
            )
        return None

    def _tell_of_return(self, key: Key, chunk: Chunk, row: int) -> None:
        if chunk.t is None and chunk.ends is None and not _is_unique(key[0]):
            self._tell(
                "returning id",
                f"{chunk.locate(row)}: the episode id {key[0]} comes back after other rows. Such "
                "rows are joined to their id's episode, as no end flag or timestep says otherwise.",
            )

    def _starts_afresh(self, chunk: Chunk, runs: list[tuple[Key, Array]]) -> bool:
        """From a file's first rows, tell a separate recording from one that goes on."""
        met = {key: self._by_key[key] for key, _ in runs if key in self._by_key}
        met = {key: episode for key, episode in met.items() if not _is_unique(key[0])}
        unfinished = [key for key, episode in met.items() if episode.ended_at is None]
        has_ids = chunk.episode_ids is not None and not self._reuses_ids
        repeats_ids = has_ids and len(unfinished) < len(met)
        if not unfinished:
            return repeats_ids
        key, is_mixed = unfinished[0], any(rows[-1] - rows[0] >= len(rows) for _, rows in runs)
        is_mixed |= self._is_interleaved
        is_seamless = unfinished == [runs[0][0]] and met[key] is self._latest and not is_mixed
        if not has_ids:
            goes_on = not chunk.is_self_contained
        elif not (is_mixed or is_seamless):  # unless only this file ends any episode
            ends_here = chunk.ends is not None and bool(chunk.ends.any())
            goes_on = ends_here and all(e.ended_at is None for e in self._by_key.values())
        elif repeats_ids or (chunk.ends is None and (is_mixed or len(self._by_key) == 1)):
            row = next(rows[0] for own, rows in runs if own == key)
            raise InputError(
                f"{chunk.locate(row)}: the episode id {key[0]} is also in {met[key].file}, and "
                f"nothing shows whether it is the same episode. Set {_SETTING} to true or false."
            )
        else:
            goes_on = True
        verdict = f"taken to go on in {self._file}" if goes_on else "kept as truncated"
        self._tell(
            f"goes on: {goes_on}",
            f"{met[key].file} has an unfinished episode, which is {verdict}. If that is wrong, set "
            f"{_SETTING} to {str(not goes_on).lower()}.",
        )
        return not goes_on

    def _begin(self, key: Key, chunk: Chunk, row: int) -> _Episode:
        start = 0 if chunk.t is None else int(chunk.t[row])
        episode = self._by_key[key] = _Episode(len(self._episodes), self._file, start, start)
        self._episodes.append(episode)
        self._latest = episode
        return episode

    def _extend(self, episode: _Episode, start: int, count: int, chunk: Chunk, row: int) -> None:
        if episode is not self._latest:
            self._is_interleaved, self.is_in_order = True, False
        self._latest, episode.file = episode, self._file
        if start == episode.stop:
            episode.stop += count
            return
        self.is_in_order = False
        episode.strays = episode.strays or []
        episode.strays.append((start, start + count, chunk.locate(row)))


def _take_in_strays(episode: _Episode) -> None:
    if not episode.strays:
        return
    runs = sorted([(episode.start, episode.stop, ""), *episode.strays])
    for (_, stop, place_before), (start, _, place) in itertools.pairwise(runs):
        if start != stop:
            problem = f"no step {stop}" if start > stop else f"step {start} twice"
            raise InputError(
                f"{place or place_before}: this row's episode has {problem}. If the column is no "
                "timestep, set `data.columns.t` to false."
            )
    episode.start, episode.stop = runs[0][0], runs[-1][1]
    if episode.ended_at not in (None, episode.stop):
        place = episode.strays[-1][2]
        raise InputError(f"{place}: this row's episode has steps after the one marked as done.")


def _is_unique(episode_id: Any) -> bool:
    """Whether it looks drawn at random, as RLlib's ids are, and not counted up."""
    text = str(episode_id)
    return len(text) >= (9 if text.isdecimal() else 16)


def _runs(chunk: Chunk) -> Iterator[tuple[Key, Array]]:
    """Split a chunk into runs of one episode's consecutive steps, in the order that they begin."""
    labels = [c for c in (chunk.episode_ids, *chunk.writers) if c is not None]
    codes = [_codes(column) for column in labels]
    order = np.lexsort(codes) if codes else np.arange(len(chunk))
    is_cut = np.zeros(len(chunk) - 1, bool)
    for code in codes:
        is_cut |= np.diff(code[order]) != 0
    if chunk.ends is not None:
        is_cut |= chunk.ends[order[:-1]]
    if chunk.t is not None:
        is_cut |= np.diff(chunk.t[order]) != 1
    no_id = (None,) if chunk.episode_ids is None else ()
    for rows in sorted(np.split(order, np.flatnonzero(is_cut) + 1), key=lambda rows: rows[0]):
        yield (*no_id, *(str(column[rows[0]]) for column in labels)), rows


def _codes(labels: Array) -> Array:
    if labels.dtype != object:
        return labels
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels])
