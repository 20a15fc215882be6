"""Put rows back together into episodes, however they were split, interleaved or numbered."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollcast.data.chunks import Chunk
from rollcast.errors import InputError
from rollcast.policy.spaces import Array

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
        self._file, self._earlier_files_are_settled = "", True
        self._is_interleaved = self._has_boundaries = False
        self.is_in_order = True
        """Whether the rows came episode by episode and step by step."""

    def add(self, chunk: Chunk, file: str) -> tuple[Array, Array]:
        if file != self._file:
            self._enter(file, chunk)
        has_ends = chunk.ends is not None and bool(chunk.ends.any())
        self._has_boundaries |= has_ends or chunk.episode_ids is not None or chunk.t is not None
        episodes, steps = np.empty(len(chunk), np.int64), np.empty(len(chunk), np.int64)
        for key, rows in _runs(chunk):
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
        if not self._has_boundaries:
            raise InputError(
                f"{self._file} has no episode boundaries: from row 1 on, no row is marked as done, "
                "and there is no episode id and no timestep. Add a `done` or an `episode_id` "
                "column, or name yours in `data.columns`."
            )

    def _enter(self, file: str, chunk: Chunk) -> None:
        if self._file and chunk.is_self_contained and not self._span_files:
            self._check_had_boundaries()
        if chunk.ends is None or (chunk.is_self_contained and not self._span_files):
            self._has_boundaries = False
        self._file, self._earlier_files_are_settled = file, self._span_files is not None
        if self._span_files is False:
            self._by_key.clear()
        if chunk.ends is None and chunk.episode_ids is None and chunk.t is None:
            self._check_had_boundaries()

    def _continued(self, key: Key, chunk: Chunk, row: int) -> _Episode | None:
        """The episode that the run from `row` on belongs to, unless it begins one."""
        episode = self._by_key.get(key)
        if episode is None:
            return None
        has_id, is_elsewhere = key[0] is not None, episode.file != self._file
        if chunk.t is not None:
            t = int(chunk.t[row])
            if not has_id:
                return episode if episode.ended_at is None and t >= episode.stop else None
            if episode.ended_at is not None and t >= episode.ended_at:
                return None
            starts_again = t == episode.start and (episode.ended_at is not None or is_elsewhere)
            return None if starts_again else episode
        if is_elsewhere and not self._earlier_files_are_settled and not _is_unique(key[0]):
            if not self._goes_on_here(episode, key, chunk, row):
                self._by_key = {k: e for k, e in self._by_key.items() if e.file == self._file}
                return None
            self._earlier_files_are_settled = True
        if episode.ended_at is None:
            return episode
        if has_id:
            self._tell(
                "reused id",
                f"{chunk.locate(row)}: the episode id {key[0]} comes again after its episode has "
                "ended. Such rows begin a new episode.",
            )
        return None

    def _goes_on_here(self, episode: _Episode, key: Key, chunk: Chunk, row: int) -> bool:
        """Tell an episode that spans two files from two files that each count from the start."""
        is_latest, has_id = episode is self._latest, key[0] is not None
        if episode.ended_at is not None or not (is_latest or self._is_interleaved):
            return False
        if not has_id and chunk.is_self_contained:
            self._tell(
                "not joined",
                f"{episode.file} ends in an unfinished episode, which is kept as truncated. If it "
                f"goes on in the next file, set {_SETTING} to true.",
            )
            return False
        if has_id and is_latest and not self._is_interleaved and len(self._by_key) > 1:
            return True
        if chunk.ends is None:
            raise InputError(
                f"{chunk.locate(row)}: the episode id {key[0]} is also in {episode.file}, and "
                f"nothing shows whether it is the same episode. Set {_SETTING} to true or false."
            )
        self._tell(
            "joined",
            f"{episode.file} ends in an unfinished episode, which is taken to go on in "
            f"{self._file}. If the files are separate recordings, set {_SETTING} to false.",
        )
        return True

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
    return len(text) >= (7 if text.isdecimal() else 16)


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
