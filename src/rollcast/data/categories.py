"""Tells the columns of text from those of numbers, and numbers each one's categories."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.data.chunks import Locate
from rollcast.data.dates import looks_like_date
from rollcast.errors import InputError, suggestion
from rollcast.preprocessing.named_columns import as_text, listed, parse_bool, plain_name
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import DataSettings

MAX_CATEGORIES = 1000  # more are ids or free text, unless the user says otherwise
_DIGITS = r"[-+\N{MINUS SIGN}(\s$€£¥]*[.,]?\d[\d.,'\s]*"
_NUMBER = re.compile(rf"(?i){_DIGITS}(e[-+]?\d+)?[-\s%$€£¥)]*|[-+]?inf|true|false|\[.*\]")
_WITH_UNIT = re.compile(rf"{_DIGITS}(\D+)|([A-Z]{{3}}\s){_DIGITS}")
_CODE = re.compile(r"0\d+")  # like 007
_MISSING = re.compile(
    r"(?i)|n[/.]?a\.?|nan|null|none|nil|missing|unknown|[-\N{EN DASH}?.]+|#.*[!?a]"
)


@dataclasses.dataclass(frozen=True)
class Texts:
    """A column's cells, as its distinct texts and an index into them for each row."""

    distinct: list[str]
    indices: Array

    @classmethod
    def of(cls, cells: Sequence[Any]) -> "Texts":
        numbers = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
        indices = np.fromiter(map(numbers.__getitem__, cells), np.intp, len(cells))
        return cls(list(map(as_text, numbers)), indices)

    def spread(self, values: Sequence[Any], dtype: Any = object) -> Array:
        """Give each row the value of its text."""
        return np.asarray(np.fromiter(values, dtype, len(values))[self.indices])

    def first_row(self, number: int) -> int:
        return int((self.indices == number).argmax())

    def counts(self) -> collections.Counter[str]:
        counts = collections.Counter[str]()
        for text, count in zip(self.distinct, np.bincount(self.indices).tolist(), strict=False):
            counts[text] += count
        return +counts


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def are_categories(counts: Mapping[str, int], are_typed: bool) -> bool:
    """Judge a column by how often it holds each text. If `are_typed`, its file calls it text.

    Numbers with a typo, an "n/a" or a unit are no categories, and are refused where they are read.
    """
    kinds, units = collections.Counter[str](), set()
    for text, count in counts.items():
        if _CODE.fullmatch(text):
            kinds["code"] += count
        elif is_number(text) or looks_like_date(text):
            kinds["number"] += count
        elif parse_bool(text) is not None:
            kinds["truth"] += count
        elif _MISSING.fullmatch(text):
            kinds["missing" if text else "blank"] += count
        else:
            kinds["word"] += count
            units.add((match := _WITH_UNIT.fullmatch(text)) and (match[1] or match[2]))
    total, digits = kinds.total(), kinds["code"] + kinds["number"]
    letters = {text.lower() for text in counts if len(text) == 1}
    if not digits and ({"f", "n"} <= letters or {"t", "y"} <= letters):
        return True  # as truth values, two different codes would become one
    if not (kinds["word"] or kinds["missing"]):
        return are_typed and bool(kinds["code"] or (kinds["truth"] and not digits))
    if digits > 0.9 * total or (len(units) == 1 and None not in units):
        return False
    return not kinds["number"] or kinds["word"] > kinds["number"]


class FoundLate(Exception):
    """A column turns out to be text, after its first rows were read as numbers."""


@dataclasses.dataclass
class _Vocabulary:
    name: str
    stated: list[str] | None
    """What `data.categories` lists, which may be nothing. None if it does not name the column."""
    codes: dict[str, int]
    """In the order in which the texts came."""
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    places: dict[str, str] = dataclasses.field(default_factory=dict)
    is_read: bool = False


class Categories:
    """The vocabularies of one dataset's columns of text, which grow as its files are read."""

    def __init__(self, settings: DataSettings, found: Iterable[str] = ()) -> None:
        self._columns: dict[str, _Vocabulary] = {}
        self._numeric: set[str] = set()
        for name in found:
            self._add(name, None)
        for name, texts in settings.categories.items():
            self._add(name, list(map(as_text, texts)))
        for name, texts in settings.kept_categories.items():
            self.state(name, texts)

    def _add(self, name: str, stated: list[str] | None) -> None:
        if plain_name(name) in map(plain_name, self._numeric):
            raise FoundLate(name)
        codes = {text: code for code, text in enumerate(dict.fromkeys(stated or ()))}
        self._columns[plain_name(name)] = _Vocabulary(name, stated and list(codes), codes)

    def __contains__(self, name: str) -> bool:
        return bool(self._columns) and plain_name(name) in self._columns

    def stated(self, name: str) -> list[str]:
        return self._columns[plain_name(name)].stated or []

    def note_numbers(self, name: str) -> None:
        self._numeric.add(name)

    def adopt(self, name: str, texts: Texts, are_typed: bool) -> bool:
        """Return whether a column holds categories. Its first cells with any text decide."""
        if name not in self and are_categories(texts.counts(), are_typed):
            self._add(name, None)
        return name in self

    def state(self, name: str, texts: Sequence[str]) -> None:
        """Take over the categories that a file states, whether or not its rows show them."""
        if name not in self:
            self._add(name, None)
        own = self._columns[plain_name(name)]
        own.stated = own.stated or []
        for text in texts:
            own.codes.setdefault(text, len(own.codes))

    def code(self, name: str, texts: Texts, locate: Locate, may_be_blank: bool) -> Array:
        """Return each row's number. With `may_be_blank`, a blank is NaN unless it is a category."""
        own = self._columns[plain_name(name)]
        own.is_read = True
        own.counts += texts.counts()
        for number, text in enumerate(texts.distinct):
            if text not in own.places and (text or not may_be_blank):
                own.codes.setdefault(text, len(own.codes))
                own.places[text] = place = locate(texts.first_row(number))
                if re.search(r"\\x[89a-f][0-9a-f]", text):  # as the CSV reader escapes such bytes
                    raise InputError(f"{place}: `{text}` is not UTF-8. Save the file as CSV UTF-8.")
                if len(own.codes) > MAX_CATEGORIES and own.stated is None:
                    raise InputError(
                        f"{place}: `{name}` has over {MAX_CATEGORIES:,} different texts, as ids or "
                        "remarks do. If they are categories, name the column in `data.categories`."
                    )
        return texts.spread([own.codes.get(text, np.nan) for text in texts.distinct], np.float32)

    def finish(self, notify: Callable[[str, str], None]) -> None:
        """Check each column as a whole."""
        for own in self._columns.values():
            if not own.is_read:
                read = [*self._numeric, *(v.name for v in self._columns.values() if v.is_read)]
                raise InputError(
                    f"`data.categories` names `{own.name}`, which is no column of the observation "
                    f"or the action.{suggestion(own.name, read)}"
                )
            if own.stated is None:
                _check_guess(own, notify)

    def vocabulary(self, name: str) -> tuple[list[str], Array, tuple[str, str] | None]:
        """Return a column's texts: the stated ones, and then the others in alphabetical order.

        Also return each code's index among them, and the first text that was not stated with its
        place. So the order of the rows does not matter.
        """
        own = self._columns[plain_name(name)]
        stated = own.stated or []
        texts = [*stated, *sorted(own.codes.keys() - stated)]
        indices = {text: index for index, text in enumerate(texts)}
        others = ((text, place) for text, place in own.places.items() if text not in stated)
        return texts, np.array([indices[text] for text in own.codes]), next(others, None)


def _check_guess(own: _Vocabulary, notify: Callable[[str, str], None]) -> None:
    name, texts = own.name, sorted(own.places)
    numbers = [text for text in texts if is_number(text)]
    if not are_categories(own.counts, are_typed=True):
        text = next((text for text in own.places if text not in numbers), texts[0])
        raise InputError(f"{own.places[text]}: `{name}` {no_numbers(text, name)}.")
    spellings = collections.Counter(text.casefold() for text in texts)
    if twins := [text for text in texts if spellings[text.casefold()] > 1]:
        notify(f"twins {name}", f"`{name}` has {listed(twins)}, which are different categories.")
    elif numbers or "" in texts or all(_MISSING.fullmatch(text) for text in texts):
        notify(f"text {name}", f"`{name}` is read as the categories {listed(texts)}.")


def no_numbers(cell: Any, name: str) -> str:
    return (
        f"should be numbers, not {cell!r:.60}. If the column holds categories, say so with "
        f"`data.categories: [{name}]`"
    )
