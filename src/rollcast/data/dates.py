"""Parses a column of dates or timestamps, as databases and spreadsheets write them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollcast.data.chunks import IMPOSSIBLE, Times
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]?\s+)?"
_CLOCK = (
    r"(?:(?:t|,?\s+)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))?"
    r"\s*(?P<half>am|pm)?\s*(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
_DATES = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<first>\d\d?)[-/](?P<other>\d\d?)[-/]{_YEAR}",
    rf"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?{_YEAR}",  # no locale puts the month first here
    rf"{_DAY}\.?[-/ ]?{_NAME}[-/, ]*{_YEAR}",
    rf"{_NAME}[-/ ]{_DAY}[-/, ]+{_YEAR}",
    r"(?P<year>\d{4})[-/](?P<month>\d\d?)",
    r"(?P<month>\d\d?)/(?P<year>\d{4})",
    rf"{_NAME}[-/ ]{_YEAR}",
)
_FORMS = [f"^{_WEEKDAY}{date}{_CLOCK}$" for date in _DATES]
_COMPACT = r"^(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)$"  # which also reads as a number
_SECOND = 1_000_000


def looks_like_date(cell: Any) -> bool:
    text = cell.strip().lower() if isinstance(cell, str) else ""
    return len(text) > 5 and any(re.match(form, text) for form in _FORMS)


def as_dates(numbers: Array) -> Times | None:
    """Return numbers like 20240131 as dates, or None if they are no such."""
    if not ((numbers > 19_000_000) & (numbers < 21_000_000) & (numbers % 1 == 0)).all():
        return None
    year, rest = np.divmod(numbers.astype(np.int64), 10_000)
    times = _midnights(year, *np.divmod(rest, 100))
    return None if (times == IMPOSSIBLE).any() else Times(times, times)


def joined(dates: pa.Array, clock: pa.Array) -> pa.Array:
    """Return the texts of dates, each followed by its time of day."""
    if pa.types.is_temporal(dates.type):
        dates = dates.cast(pa.date32())
    return pc.binary_join_element_wise(dates.cast(pa.string()), clock.cast(pa.string()), " ")


def parse(cells: pa.Array, error: Callable[[int, str], InputError]) -> Times:
    """Take texts, or Arrow's dates or timestamps. A time with no zone counts as UTC."""
    if cells.null_count:
        raise error(pc.index(cells.is_null(), True).as_py(), "is empty")
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        times = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_numpy()
        return Times(times, times)
    cells = cells.cast(pa.string())
    encoded = cells.dictionary_encode()
    texts, rows = pc.utf8_lower(pc.utf8_trim_whitespace(encoded.dictionary)), encoded.indices
    both = np.full((2, len(texts)), IMPOSSIBLE)
    for form in (*_FORMS, _COMPACT):
        if not len(open_ := np.flatnonzero((both == IMPOSSIBLE).all(0))):
            break
        found = pc.extract_regex(texts.take(open_), form)
        if found.null_count < len(found):
            both[:, open_[found.is_valid().to_numpy(False)]] = _times(found.drop_null())
    both = both[:, rows.to_numpy()]
    if (is_bad := (both == IMPOSSIBLE).all(0)).any():
        text = cells[row := int(is_bad.argmax())].as_py().strip()
        raise error(row, f"should be a date like 2024-01-31, not {text!r}" if text else "is empty")
    return Times(both[0], both[1])


def _times(found: pa.StructArray) -> list[Array]:
    """Return the times that the parts of a form give, with the month and with the day first."""
    parts = dict(zip(found.type.names, found.flatten(), strict=True))

    def number(name: str, blank: str = "0", kind: Any = np.int64) -> Array:
        if name not in parts:
            return np.full(len(found), int(blank))
        filled = pc.if_else(pc.equal(parts[name], ""), blank, parts[name])
        return np.asarray(filled.cast(pa.float64()).to_numpy(), kind)

    def is_(name: str, start: str) -> Array:
        return np.asarray(pc.starts_with(parts[name], start) if name in parts else False)

    year, hour, minute = number("year"), number("hour"), number("minute")
    year = year + np.select([year < 69, year < 100], [2000, 1900])
    hour = np.where(is_("half", "am") | is_("half", "pm"), hour % 12 + 12 * is_("half", "pm"), hour)
    second = number("second", kind=float)
    zone = 60 * number("zone") + np.where(is_("zone", "-"), -1, 1) * number("zone_minute")
    clock = (60 * hour + minute - zone) * 60 * _SECOND + np.round(second * _SECOND).astype(np.int64)
    if "first" in parts:
        pair = [number("first"), number("other")]
        orders = [pair, pair[::-1]]
    else:
        named = "name" in parts and pc.index_in(parts["name"], pa.array(_MONTHS))
        month = number("month") if named is False else named.to_numpy() + 1
        orders = [[month, number("day", "1")]]
    days = [_midnights(year, *order) for order in orders]
    is_clock = (hour <= 24) & (minute < 60) & (second < 61)
    times = [np.where(is_clock & (own != IMPOSSIBLE), own + clock, IMPOSSIBLE) for own in days]
    return [times[0], times[-1]]


def _midnights(year: Array, month: Array, day: Array) -> Array:
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    exists = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(exists, days.astype("datetime64[us]").astype(np.int64), IMPOSSIBLE)
