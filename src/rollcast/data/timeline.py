"""Puts the rows of a log in the order of their dates, stream by stream.

A stream is the rows that have the same ids, such as one shop's. Each is the step after the one
before it, however much time lies between them, up to `data.max_gap`.
"""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np

from rollcast.data.assembly import no_boundaries
from rollcast.data.categories import Texts
from rollcast.data.chunks import IMPOSSIBLE, Chunk, Locate
from rollcast.data.sources import in_name_order
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import DataSettings

_DAY = 86_400_000_000  # in microseconds
_MOST_GAPS = 0.2  # of the steps. With more, the times are just irregular, as those of events are


class Timeline:
    def __init__(self, settings: DataSettings, notify: Callable[[str, str], None]) -> None:
        self._settings, self._notify = settings, notify
        self._streams: dict[tuple[str, ...], int] = {}
        self._columns: list[tuple[Array, ...]] = []
        self._starts = [0]
        self._locates: list[Locate] = []
        self._file, self._are_dates = "", True
        self._has_boundaries = bool(settings.horizon or settings.max_gap)

    def __len__(self) -> int:
        return self._starts[-1]

    def add(self, chunk: Chunk, file: str) -> Array:
        """Return the rows' numbers, by which `finish` gives their episodes and steps."""
        assert chunk.times
        if self._file and chunk.times.are_dates != self._are_dates:
            raise InputError(
                f"{chunk.locate(0)} and {self._locate(0)}: one has a date as its time, and the "
                "other a number."
            )
        self._file, self._are_dates = self._file or file, chunk.times.are_dates
        ends = np.zeros(len(chunk), bool) if chunk.ends is None else chunk.ends
        is_apart = self._settings.episodes_span_files is False
        has_ids = chunk.episode_ids is not None
        self._has_boundaries |= bool(is_apart or has_ids or chunk.next_observations or ends.any())
        labels = [c for c in (chunk.episode_ids, *chunk.actor_ids) if c is not None]
        codes, firsts = np.zeros(len(chunk), np.int64), np.zeros(1, np.int64)
        for column in labels:
            codes = codes * len(chunk) + Texts.of(column.tolist()).indices
            _, firsts, codes = np.unique(codes, return_index=True, return_inverse=True)
        keys = [(file * is_apart, *(str(column[row]) for column in labels)) for row in firsts]
        streams = np.array([self._streams.setdefault(key, len(self._streams)) for key in keys])
        self._columns.append((streams[codes], *chunk.times[:2], ends))
        self._locates.append(chunk.locate)
        self._starts.append(len(self) + len(chunk))
        return np.arange(*self._starts[-2:])

    def finish(self) -> tuple[Array, Array, Array]:
        """Return each row's episode and its step, and each episode's stream."""
        if not self._has_boundaries:
            raise no_boundaries(self._file)
        streams, month_first, day_first, ends = map(
            np.concatenate, zip(*self._columns, strict=True)
        )
        times = self._one_reading(month_first, day_first)
        # Streams go by their ids, so that the order of the rows changes nothing.
        names = sorted(self._streams, key=lambda key: list(map(in_name_order, key)))
        ranks = np.argsort([self._streams[key] for key in names])
        order = np.lexsort((times, ranks[streams]))
        streams, times = ranks[streams[order]], times[order]
        waits, goes_on = np.diff(times), np.diff(streams) == 0
        if (is_twice := goes_on & (waits == 0)).any():
            at = int(is_twice.argmax())
            raise InputError(
                f"{self._locate(order[at + 1])} has the same time as {self._locate(order[at])}: "
                f"{self._shown(times[at])}. If the log has several streams, such as shops, name "
                "their id in `data.columns.env_id`. If the hour is in a column of its own, list "
                "both, as in `data.columns.t: [date, time]`. If the rows are in order as they are, "
                "set `data.columns.t` to false."
            )
        goes_on &= ~ends[order[:-1]]
        day = _DAY if self._are_dates else 1
        if self._settings.max_gap:
            # A day in which the clocks go back has 25 hours.
            slack = _DAY // 24 if self._are_dates and self._settings.max_gap >= 1 else 0
            goes_on &= waits <= self._settings.max_gap * day + slack
        elif goes_on.any():
            self._notify_of_gaps(times, np.flatnonzero(goes_on), order, day)
        is_first = np.append(True, ~goes_on)
        episodes, steps = np.empty((2, len(order)), np.int64)
        episodes[order], steps[order] = np.cumsum(is_first) - 1, np.arange(len(order))
        return episodes, steps, streams[is_first]

    def _one_reading(self, month_first: Array, day_first: Array) -> Array:
        """Return the times in the order of day and month that the settings or all rows decide."""
        readings, stated = {False: month_first, True: day_first}, self._settings.day_first
        names = {False: "with the month first", True: "with the day first"}
        not_at = {
            order: self._locate(int(is_impossible.argmax()))
            for order, times in readings.items()
            if (is_impossible := times == IMPOSSIBLE).any()
        }
        if stated in not_at:
            place = not_at[stated]
            raise InputError(f"{place} has no date {names[stated]}, as `data.day_first` has it.")
        if stated is not None:
            return readings[stated]
        if len(not_at) == 2:
            raise InputError(
                f"{not_at[False]} has a date {names[True]}, but {not_at[True]} one {names[False]}. "
                "Write all dates in one way, such as 2024-01-31."
            )
        if not not_at and (differs := month_first != day_first).any():
            row = int(differs.argmax())
            raise InputError(
                f"{self._locate(row)}: the date could be {self._shown(day_first[row])} or "
                f"{self._shown(month_first[row])}, and no row shows whether the day or the month "
                "comes first. Set `data.day_first` to true or false."
            )
        return readings[False in not_at]

    def _notify_of_gaps(self, times: Array, rows: Array, order: Array, day: int) -> None:
        """A gap is a wait that is unusual for its time of the week, so a weekend is none."""
        waits = times[rows + 1] - times[rows]
        typical = np.median(waits)
        hours = (times[rows] % (7 * day) * 24 // day).astype(np.int64)
        by_hour = np.lexsort((waits, hours))
        _, starts, counts = np.unique(hours[by_hour], return_index=True, return_counts=True)
        usual = np.where(counts > 1, waits[by_hour[starts + (counts - 1) // 2]], typical)
        excess = np.empty(len(rows))
        excess[by_hour] = waits[by_hour] - usual.repeat(counts)
        if 0 < (count := int((excess > typical / 2).sum())) <= _MOST_GAPS * len(rows):
            at = rows[excess.argmax()]
            self._notify(
                "gaps",
                f"{self._locate(order[at])}: after {self._shown(times[at])}, the log goes on only "
                f"at {self._shown(times[at + 1])}. That is the longest of {count:,} gap(s), across "
                "which rows count as consecutive steps. To end episodes there, set `data.max_gap`.",
            )

    def _locate(self, row: Any) -> str:
        chunk = bisect.bisect_right(self._starts, row) - 1
        return self._locates[chunk](int(row) - self._starts[chunk])

    def _shown(self, time: Any) -> str:
        if not self._are_dates:
            return f"{time:.15g}"
        return str(np.datetime_as_string(np.datetime64(int(time), "us"), "auto"))
