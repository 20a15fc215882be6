"""Numbers in text, where "1,234" may be a little over one or well over a thousand."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.data.cells import truth_of
from rollcast.data.chunks import Locate
from rollcast.data.files import File
from rollcast.errors import InputError

_OTHER = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{_OTHER[mark]}\d*)?")
    for mark in _OTHER
}
_ASK = 'Say which it is with `data.decimal: "."` or `data.decimal: ","`.'


class NumberReader:
    """Reads one file's cells. Unless it is told the decimal mark, the whole file must agree."""

    def __init__(self, file: File, delimiter: str) -> None:
        self._stated, self._delimiter = file.settings.decimal, delimiter
        self._examples: dict[str, str] = {}  # of each mark's use
        self._certain: set[str] = set()  # the marks that were seen where they cannot group digits

    def read(self, name: str, cells: Sequence[str], locate: Locate) -> Any:
        """An array, or a list in which what is no number stays text, for `Column` to refuse."""
        joined = "".join(cells)
        marks = {mark for mark in _OTHER if mark in joined}
        if marks <= ({self._stated} if self._stated else self._certain) and "_" not in joined:
            with contextlib.suppress(ValueError):
                plain = [cell.replace(",", ".") for cell in cells] if "," in marks else cells
                return np.array(list(map(float, plain)))
        return [self._cell(cell.strip(), name, locate(row)) for row, cell in enumerate(cells)]

    def check_was_unambiguous(self) -> None:
        for mark, example in self._examples.items():
            # Points group digits only where commas are decimal marks, and so no delimiters.
            if mark not in self._certain and (mark == "," or self._delimiter == ";"):
                raise InputError(
                    f"{example}, where `{mark}` could be a decimal mark or group thousands. {_ASK}"
                )

    def _cell(self, text: str, name: str, place: str) -> Any:
        if (truth := truth_of(text)) is not None:
            return truth
        if text.startswith("[") and text.endswith("]"):  # an array, as pandas or NumPy prints it
            has_decimal_commas = ";" in text or (self._stated == "," and ", " not in text)
            inner = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
            items = re.split(r"[\s;\[\]]+" if has_decimal_commas else r"[\s,\[\]]+", inner)
            with contextlib.suppress(ValueError):
                return [float(item.replace(",", ".")) for item in items if item]
        number = text.replace("\N{MINUS SIGN}", "-")
        if self._stated:
            grouping = _OTHER[self._stated]
            if grouping in number and not _GROUPED[grouping].fullmatch(number):
                return text
            number = number.replace(grouping, "")
        example = f"{place}: `{name}` is {text}"
        has_two_marks = number.count(".") + number.count(",") > 1
        if (
            has_two_marks
            and not self._stated
            and any(g.fullmatch(number) for g in _GROUPED.values())
        ):
            raise InputError(f"{example}, with digits in groups. {_ASK}")
        try:
            value = float(number.replace(",", ".").replace("_", "?"))
        except ValueError:
            return text
        for mark in _OTHER if not self._stated else ():
            if mark in number:
                self._note(mark, example, is_certain=not _GROUPED[mark].fullmatch(number))
        return value

    def _note(self, mark: str, example: str, is_certain: bool) -> None:
        if other := self._examples.get(_OTHER[mark]):
            raise InputError(f"The decimal mark is ambiguous. {other}, but {example}. {_ASK}")
        self._examples.setdefault(mark, example)
        if is_certain:
            self._certain.add(mark)
