"""Parses the numbers in CSV cells, with a point or a comma as the decimal mark."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.data.categories import Texts
from rollcast.data.chunks import Locate
from rollcast.data.files import File
from rollcast.errors import InputError
from rollcast.preprocessing.named_columns import parse_bool
from rollcast.preprocessing.spaces import Array

_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{_OTHER_MARK[mark]}\d*)?")
    for mark in _OTHER_MARK
}
# Money and percentages, as a spreadsheet shows them: -$1.50, (1.50), 1.50-, 1 234,50 € or 15%.
_FORMATTED = re.compile(
    r"(?:(?P<minus>-)|(?P<open>\())?(?:[$€£¥]\s*(?P<inner_minus>-)?)?"
    r"(?P<digits>(?:\d{1,3}(?:[\s']\d{3})+|\d+)(?:[.,]\d+)*)\s*(?P<unit>[%$€£¥])?(?(open)\)|(?P<last_minus>-)?)"
)
_ASK = 'Say which it is with `data.decimal: "."` or `data.decimal: ","`.'


class NumberReader:
    """Parses one file's cells. Without `data.decimal`, all must use the same decimal mark."""

    def __init__(self, file: File, delimiter: str) -> None:
        self._decimal: str | None = file.settings.decimal
        self._delimiter = delimiter
        self._examples: dict[str, str] = {}  # where each mark was first seen, for messages
        self._certain: set[str] = set()  # the marks that were seen where they cannot group digits

    def read_plain(self, cells: Sequence[str]) -> Array | None:
        """Return the numbers if none of them needs a closer look."""
        joined = "".join(cells)
        marks = {mark for mark in _OTHER_MARK if mark in joined}
        if marks <= ({self._decimal} if self._decimal else self._certain) and "_" not in joined:
            with contextlib.suppress(ValueError):
                plain = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
                return np.array(list(map(float, plain)))
        return None

    def read(self, name: str, cells: Texts, locate: Locate) -> list[Any]:
        """Bad cells stay text, for `Column` to report."""
        firsts = np.unique(cells.indices, return_index=True)[1].tolist()
        pairs = zip(cells.distinct, map(locate, firsts), strict=True)
        return list(cells.spread([self._parse_cell(text, name, place) for text, place in pairs]))

    def check_was_unambiguous(self) -> None:
        for mark, example in self._examples.items():
            # A point can group thousands only in a locale that separates cells with semicolons.
            if mark not in self._certain and (mark == "," or self._delimiter == ";"):
                raise InputError(
                    f"{example}, where `{mark}` could be a decimal mark or group thousands. {_ASK}"
                )

    def _parse_cell(self, text: str, name: str, place: str) -> Any:
        if (truth := parse_bool(text)) is not None:
            return truth
        if text.startswith("[") and text.endswith("]"):  # an array, as pandas or NumPy prints it
            has_decimal_commas = ";" in text or (self._decimal == "," and ", " not in text)
            inner = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
            items = re.split(r"[\s;\[\]]+" if has_decimal_commas else r"[\s,\[\]]+", inner)
            with contextlib.suppress(ValueError):
                return [float(item.replace(",", ".")) for item in items if item]
        number, factor = text.replace("\N{MINUS SIGN}", "-"), 1.0
        if formatted := _FORMATTED.fullmatch(number):
            number = re.sub(r"[\s']", "", formatted["digits"])
            is_negative = any(formatted.group("minus", "open", "inner_minus", "last_minus"))
            factor = (-1 if is_negative else 1) * (100 if formatted["unit"] == "%" else 1)
        example = f"{place}: `{name}` is {text}"
        if not self._decimal and number.count(".") + number.count(",") > 1:
            for grouping, pattern in _GROUPED.items():
                if pattern.fullmatch(number):  # as 1,234.5 does, it settles the file's mark
                    self._record_mark(_OTHER_MARK[grouping], example, is_certain=True)
                    self._decimal = _OTHER_MARK[grouping]
        if self._decimal:
            grouping = _OTHER_MARK[self._decimal]
            if grouping in number and not _GROUPED[grouping].fullmatch(number):
                return text
            number = number.replace(grouping, "")
        try:
            value = float(number.replace(",", ".").replace("_", "?"))
        except ValueError:
            return text
        for mark in _OTHER_MARK:
            if mark in number and not self._decimal:
                self._record_mark(mark, example, is_certain=not _GROUPED[mark].fullmatch(number))
        return value / factor

    def _record_mark(self, mark: str, example: str, is_certain: bool) -> None:
        if other := self._examples.get(_OTHER_MARK[mark]):
            raise InputError(f"The decimal mark is ambiguous. {other}, but {example}. {_ASK}")
        self._examples.setdefault(mark, example)
        if is_certain:
            self._certain.add(mark)
