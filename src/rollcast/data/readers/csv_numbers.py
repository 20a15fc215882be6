"""Parses the numbers in CSV cells, with a point or a comma as the decimal mark."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.data.cells import parse_bool
from rollcast.data.chunks import Locate
from rollcast.data.files import File
from rollcast.errors import InputError

_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{_OTHER_MARK[mark]}\d*)?")
    for mark in _OTHER_MARK
}
_ASK = 'Say which it is with `data.decimal: "."` or `data.decimal: ","`.'


class NumberReader:
    """Parses one file's cells. Without `data.decimal`, all must use the same decimal mark."""

    def __init__(self, file: File, delimiter: str) -> None:
        self._decimal, self._delimiter = file.settings.decimal, delimiter
        self._examples: dict[str, str] = {}  # where each mark was first seen, for messages
        self._certain: set[str] = set()  # the marks that were seen where they cannot group digits

    def read(self, name: str, cells: Sequence[str], locate: Locate) -> Any:
        """Return an array, or a list in which bad cells stay text, for `Column` to report."""
        joined = "".join(cells)
        marks = {mark for mark in _OTHER_MARK if mark in joined}
        if marks <= ({self._decimal} if self._decimal else self._certain) and "_" not in joined:
            with contextlib.suppress(ValueError):
                plain = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
                return np.array(list(map(float, plain)))
        return [self._parse_cell(cell.strip(), name, locate(row)) for row, cell in enumerate(cells)]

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
        number = text.replace("\N{MINUS SIGN}", "-")
        if self._decimal:
            grouping = _OTHER_MARK[self._decimal]
            if grouping in number and not _GROUPED[grouping].fullmatch(number):
                return text
            number = number.replace(grouping, "")
        example = f"{place}: `{name}` is {text}"
        has_two_marks = not self._decimal and number.count(".") + number.count(",") > 1
        if has_two_marks and any(pattern.fullmatch(number) for pattern in _GROUPED.values()):
            raise InputError(f"{example}, with digits in groups. {_ASK}")
        try:
            value = float(number.replace(",", ".").replace("_", "?"))
        except ValueError:
            return text
        for mark in _OTHER_MARK:
            if mark in number and not self._decimal:
                self._record_mark(mark, example, is_certain=not _GROUPED[mark].fullmatch(number))
        return value

    def _record_mark(self, mark: str, example: str, is_certain: bool) -> None:
        if other := self._examples.get(_OTHER_MARK[mark]):
            raise InputError(f"The decimal mark is ambiguous. {other}, but {example}. {_ASK}")
        self._examples.setdefault(mark, example)
        if is_certain:
            self._certain.add(mark)
