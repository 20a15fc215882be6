"""Groups a dataset's rows into episodes, which may be interleaved or split across files.

A run is a set of rows in one chunk that are consecutive steps of one episode.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollcast.data.categories import Texts
from rollcast.data.chunks import Chunk
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import DataSettings

Key = tuple[Any, ...]  # the episode id or None, then the env and agent ids
_SETTING = "`data.episodes_span_files`"


@dataclasses.dataclass(slots=True)
class _Episode:
    index: int
    group: int
    last_file: str
    start: int
    stop: int
    """The rows that have come in order cover the steps from `start` to before `stop`."""
    ended_at: int | None = None
    unordered_runs: list[tuple[int, int, str]] = dataclasses.field(default_factory=list)
    """The start, stop and place of each run of rows that came out of order."""


class EpisodeAssembler:
    """Assigns an episode and a step to each of one policy's rows, without storing the rows."""

    def __init__(self, settings: DataSettings, notify: Callable[[str, str], None]) -> None:
        self._span_files, self._notify = settings.episodes_span_files, notify
        self._goes_on = settings.horizon is not None
        self._episodes: list[_Episode] = []
        self._by_key: dict[Key, _Episode] = {}
        self._groups: dict[Key, int] = {}
        self._latest: _Episode | None = None
        self._file = ""
        self._is_interleaved = False
        self._has_boundaries = False
        self._reuses_ids = False

    def add(self, chunk: Chunk, file: str) -> tuple[Array, Array]:
        """Return the episode index and the step of each row."""
        runs = list(_runs(chunk))
        if file != self._file:
            self._begin_file(file, chunk)
            if (
                self._span_files is None
                and chunk.t is None
                and self._is_separate_recording(chunk, runs)
            ):
                self._by_key.clear()
        has_ends = chunk.ends is not None and bool(chunk.ends.any())
        self._has_boundaries |= has_ends or _shows_boundaries_without_flags(chunk)
        episodes, steps = np.empty(len(chunk), np.int64), np.empty(len(chunk), np.int64)
        for key, rows in runs:
            first, last = int(rows[0]), int(rows[-1])
            episode = self._continued(key, chunk, first) or self._begin(key, chunk, first)
            start = episode.stop if chunk.t is None else int(chunk.t[first])
            self._extend(episode, start, len(rows), chunk, first)
            if chunk.ends is not None and chunk.ends[last]:
                episode.ended_at = start + len(rows)
            episodes[rows], steps[rows] = episode.index, np.arange(start, start + len(rows))
            if last - first >= len(rows):
                self._is_interleaved = True
                self._notify_of_returning_id(
                    key, chunk, int(rows[np.argmax(np.diff(rows) > 1) + 1])
                )
        return episodes, steps

    def groups(self) -> Array:
        """Return a number for each episode, which is the same for those that have the same ids."""
        return np.array([episode.group for episode in self._episodes], np.int64)

    def check(self) -> None:
        """Refuse rows that do not make up episodes."""
        if self._file:
            self._check_had_boundaries()
        for episode in self._episodes:
            _check_unordered_runs(episode)

    def _check_had_boundaries(self) -> None:
        if not (self._has_boundaries or self._goes_on) and self._span_files is not False:
            raise no_boundaries(self._file)

    def _begin_file(self, file: str, chunk: Chunk) -> None:
        if self._file and chunk.is_self_contained and not self._span_files:
            self._check_had_boundaries()
        if chunk.ends is None or (chunk.is_self_contained and not self._span_files):
            self._has_boundaries = False
        self._file = file
        if self._span_files is False:
            self._by_key.clear()
        if chunk.ends is None and not _shows_boundaries_without_flags(chunk):
            self._check_had_boundaries()

    def _continued(self, key: Key, chunk: Chunk, row: int) -> _Episode | None:
        """Return the episode that the run at `row` continues, or None if it begins a new one."""
        episode = self._by_key.get(key)
        if episode is None:
            return None
        has_id = key[0] is not None
        is_closed = episode.ended_at is not None
        if chunk.t is not None:
            t = int(chunk.t[row])
            if not has_id:
                return episode if not is_closed and t >= episode.stop else None
            if t == episode.start and (is_closed or episode.last_file != self._file):
                return None
            is_closed = episode.ended_at is not None and t >= episode.ended_at
        elif episode is not self._latest:
            self._notify_of_returning_id(key, chunk, row)
        if not is_closed:
            return episode
        if has_id and episode.last_file == self._file:
            self._reuses_ids = True
            self._notify(
                "reused id",
                f"{chunk.locate(row)}: the episode id {key[0]} comes again after its episode has "
                "ended. Such rows begin a new episode.",
            )
        return None

    def _notify_of_returning_id(self, key: Key, chunk: Chunk, row: int) -> None:
        if chunk.t is None and chunk.ends is None and not (self._goes_on or _looks_random(key[0])):
            self._notify(
                "returning id",
                f"{chunk.locate(row)}: the episode id {key[0]} comes back after other rows. Such "
                "rows are joined to their id's episode, as no end flag or timestep says otherwise.",
            )

    def _is_separate_recording(self, chunk: Chunk, runs: list[tuple[Key, Array]]) -> bool:
        """Guess from a file's first chunk whether its episodes are separate from earlier ones."""
        if self._goes_on and chunk.ends is None and not chunk.is_self_contained:
            return False
        seen = {key: self._by_key[key] for key, _ in runs if key in self._by_key}
        seen = {key: episode for key, episode in seen.items() if not _looks_random(key[0])}
        unfinished = [key for key, episode in seen.items() if episode.ended_at is None]
        has_ids = chunk.episode_ids is not None and not self._reuses_ids
        repeats_ids = has_ids and len(unfinished) < len(seen)
        if not unfinished:
            return repeats_ids
        key = unfinished[0]
        is_mixed = self._is_interleaved or any(rows[-1] - rows[0] >= len(rows) for _, rows in runs)
        is_seamless = unfinished == [runs[0][0]] and seen[key] is self._latest and not is_mixed
        if not has_ids:
            goes_on = not chunk.is_self_contained
        elif not (is_mixed or is_seamless):  # separate, unless no earlier episode has ended
            ends_here = chunk.ends is not None and bool(chunk.ends.any())
            goes_on = ends_here and all(e.ended_at is None for e in self._by_key.values())
        elif repeats_ids or (chunk.ends is None and (is_mixed or len(self._by_key) == 1)):
            if chunk.next_observations:  # which will show whether it goes on
                return False
            row = next(rows[0] for own, rows in runs if own == key)
            raise InputError(
                f"{chunk.locate(row)}: the episode id {key[0]} is also in {seen[key].last_file}, "
                f"and nothing shows whether it is the same episode. Set {_SETTING} to true or "
                "false."
            )
        else:
            goes_on = True
        verdict = f"taken to go on in {self._file}" if goes_on else "kept as truncated"
        self._notify(
            f"goes on: {goes_on}",
            f"{seen[key].last_file} has an unfinished episode, which is {verdict}. If that is "
            f"wrong, set {_SETTING} to {str(not goes_on).lower()}.",
        )
        return not goes_on

    def _begin(self, key: Key, chunk: Chunk, row: int) -> _Episode:
        start = 0 if chunk.t is None else int(chunk.t[row])
        group = self._groups.setdefault(key, len(self._groups))
        episode = _Episode(len(self._episodes), group, self._file, start, start)
        self._by_key[key] = episode
        self._episodes.append(episode)
        self._latest = episode
        return episode

    def _extend(self, episode: _Episode, start: int, count: int, chunk: Chunk, row: int) -> None:
        if episode is not self._latest:
            self._is_interleaved = True
        self._latest = episode
        episode.last_file = self._file
        if start == episode.stop:
            episode.stop += count
            return
        episode.unordered_runs.append((start, start + count, chunk.locate(row)))


def no_boundaries(file: str) -> InputError:
    return InputError(
        f"{file} has no episode boundaries: from row 1 on, no row is marked as done, and there is "
        "no episode id and no timestep. If the log just goes on, give a horizon: `data.horizon: "
        "30` cuts it into episodes of 30 steps. Otherwise add a `done` or an `episode_id` column, "
        f"or name yours in `data.columns`. If a file is an episode, set {_SETTING} to false."
    )


def _shows_boundaries_without_flags(chunk: Chunk) -> bool:
    return any(c is not None for c in (chunk.episode_ids, chunk.t, chunk.next_observations))


def _check_unordered_runs(episode: _Episode) -> None:
    if not episode.unordered_runs:
        return
    runs = sorted([(episode.start, episode.stop, ""), *episode.unordered_runs])
    for (_, stop, place_before), (start, _, place) in itertools.pairwise(runs):
        if start != stop:
            problem = f"no step {stop}" if start > stop else f"step {start} twice"
            raise InputError(
                f"{place or place_before}: this row's episode has {problem}. If the column is no "
                "timestep, set `data.columns.t` to false. If it is the time in a log that goes on, "
                "give a `data.horizon`."
            )
    if episode.ended_at not in (None, runs[-1][1]):
        place = episode.unordered_runs[-1][2]
        raise InputError(f"{place}: this row's episode has steps after the one marked as done.")


def _looks_random(episode_id: Any) -> bool:
    """Whether an id is long enough to be random, as RLlib's are, and so unique across files."""
    text = str(episode_id)
    return len(text) >= (9 if text.isdecimal() else 16)


def _runs(chunk: Chunk) -> Iterator[tuple[Key, Array]]:
    """Split a chunk into runs of one episode's consecutive steps, in the order that they begin."""
    labels = [c for c in (chunk.episode_ids, *chunk.actor_ids) if c is not None]
    codes = [_factorize(column) for column in labels]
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


def _factorize(labels: Array) -> Array:
    return Texts.of(labels.tolist()).indices if labels.dtype == object else labels
