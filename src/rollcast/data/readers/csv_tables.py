"""CSV as spreadsheets save it."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO

from rollcast.data import columns
from rollcast.data.chunks import Chunk
from rollcast.data.files import File
from rollcast.data.readers.csv_numbers import NumberReader
from rollcast.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50  # lines
_CELLS_PER_CHUNK = 100_000


def read(file: File) -> Iterator[Chunk]:
    with file.parsing(), _as_text(file) as text:
        skipped, delimiter = _find_header(list(itertools.islice(text, _HEADER_WITHIN)), file)
        text.seek(0)
        rows = _rows(itertools.islice(text, skipped, None), skipped, delimiter, file)
        header = [name.strip() for name in next(rows)[1]]
        while not header[-1]:
            header.pop()
        roles = columns.Roles.among([name for name in header if name], file)
        numbers, ids = NumberReader(file, delimiter), roles.names(*columns.IDS)
        while block := list(itertools.islice(rows, _CELLS_PER_CHUNK // len(header) + 1)):
            places = [f"{file.name}, row {number}" for number, _ in block]
            cells = list(zip(*(_fitted(row, header, file) for row in block), strict=True))
            table: dict[str, object] = {}
            for name in roles.names():
                own = cells[header.index(name)]
                is_id = name in ids
                table[name] = _ids(own) if is_id else numbers.read(name, own, places.__getitem__)
            yield from roles.chunks(table, places.__getitem__, file)
        numbers.check_was_unambiguous()


def _as_text(file: File) -> IO[str]:
    with file.path.open("rb") as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # What is not UTF-8 is in a title or a name, and stays distinct as an escape.
    encoding = "utf-16" if is_wide else "utf-8-sig"
    return file.path.open(encoding=encoding, errors="backslashreplace", newline="")


def _find_header(lines: list[str], file: File) -> tuple[int, str]:
    """The line and the delimiter that give the most known names."""

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        try:
            names = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1]), [])
        except csv.Error:
            return 0, 0
        filled = [name for name in names if name.strip()]
        return columns.count_known(filled, file.settings.columns), len(filled)

    index, delimiter = max(itertools.product(range(len(lines)), _DELIMITERS), key=score)
    if not score((index, delimiter))[1]:
        raise InputError(f"{file.name} is empty.")
    for number, line in enumerate(lines[:index], start=1):
        if line.strip(f'{_DELIMITERS} "\r\n') and not line.lower().startswith("sep="):
            notice = f"{file.name}, row {number} is above the header, and is not read."
            file.tell(notice, notice)
    return index, delimiter


def _rows(
    lines: Iterator[str], skipped: int, delimiter: str, file: File
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the number of the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file.name}, row {number} is damaged: {error}.") from None


def _fitted(numbered: tuple[int, list[str]], header: list[str], file: File) -> list[str]:
    number, row = numbered
    if len(row) == len(header):
        return row
    if len(row) < len(header) or "".join(row[len(header) :]).strip():
        hint = " Are there decimal commas without quotes?" if len(row) > len(header) else ""
        raise InputError(
            f"{file.name}, row {number} has {len(row)} cells, but the header has {len(header)}."
            f"{hint}"
        )
    return row[: len(header)]


def _ids(cells: tuple[str, ...]) -> list[str]:
    """A spreadsheet may have turned the id 7 into 7.0 or 7,00."""
    plain = {cell: re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", cell.strip()) for cell in set(cells)}
    return [plain[cell] for cell in cells]
