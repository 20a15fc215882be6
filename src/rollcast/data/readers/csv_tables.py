"""Reads CSV files, including those with another delimiter or a title above the header."""

import csv
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

from rollcast.data import column_names, columns
from rollcast.data.categories import Texts
from rollcast.data.chunks import Chunk, Locate, rows_at
from rollcast.data.dates import looks_like_date
from rollcast.data.files import File
from rollcast.data.readers.csv_numbers import NumberReader
from rollcast.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 50
_CELLS_PER_CHUNK = 100_000


def read(file: File) -> Iterator[Chunk]:
    encoding = json.detect_encoding(file.head())
    # In a title, a name or an id, escapes keep the bytes of another encoding distinct.
    with (
        file.parsing(),
        file.path.open(encoding=encoding, errors="backslashreplace", newline="") as text,
    ):
        skipped, delimiter = _find_header(list(itertools.islice(text, _MAX_HEADER_LINE)), file)
        text.seek(0)
        rows = _rows(itertools.islice(text, skipped, None), skipped, delimiter, file)
        header = [name.strip() for name in next(rows)[1]]
        while not header[-1]:
            header.pop()
        roles = columns.ColumnRoles.among([name for name in header if name], file)
        numbers = NumberReader(file, delimiter)
        for lines, block in _blocks(rows, header, file):
            locate = rows_at(file.name, np.array(lines))
            cells = {name: block[header.index(name) :: len(header)] for name in roles.names()}
            yield from roles.chunks(_table(cells, roles, numbers, locate, file), locate, file)
        numbers.check_was_unambiguous()


def _table(
    by_name: dict[str, list[str]],
    roles: columns.ColumnRoles,
    numbers: NumberReader,
    locate: Locate,
    file: File,
) -> dict[str, object]:
    """Read each column as what it holds: categories, ids, dates or numbers."""
    keys, ids, times = roles.category_keys(), roles.names(*column_names.IDS), roles.names("t")
    table: dict[str, object] = {}
    for name, cells in by_name.items():
        role, key, _ = keys.get(name, ("", "", ""))
        if key in file.categories:
            table[name] = Texts.of(cells)
        elif name in ids and not role:
            table[name] = _ids(Texts.of(cells))
        elif name in times and (len(times) > 1 or any(map(looks_like_date, cells[:3]))):
            table[name] = cells
        elif (plain := numbers.read_plain(cells)) is not None:
            table[name] = plain
        else:
            texts = Texts.of(cells)
            is_text = role in ("obs", "action") and file.categories.adopt(key, texts, False)
            table[name] = texts if is_text else numbers.read(name, texts, locate)
    return table


def _find_header(lines: list[str], file: File) -> tuple[int, str]:
    """Return the line index and the delimiter that give the most known column names."""

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        try:
            names = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1]), [])
        except csv.Error:
            return 0, 0
        filled = [name for name in names if name.strip()]
        return column_names.count_known(filled, file.settings.columns), len(filled)

    index, delimiter = max(itertools.product(range(len(lines)), _DELIMITERS), key=score)
    if not score((index, delimiter))[1]:
        raise InputError(f"{file.name} is empty.")
    for number, line in enumerate(lines[:index], start=1):
        if line.strip(f'{_DELIMITERS} "\r\n') and not line.lower().startswith("sep="):
            notice = f"{file.name}, row {number} is above the header, and is not read."
            file.notify(notice, notice)
    return index, delimiter


def _rows(
    lines: Iterator[str], skipped: int, delimiter: str, file: File
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, with the number of the line on which it starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield number, row
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file.name}, row {number} is damaged: {error}.") from None


def _blocks(
    rows: Iterator[tuple[int, list[str]]], header: list[str], file: File
) -> Iterator[tuple[list[int], list[str]]]:
    """Yield some rows' line numbers, and all their cells in one list.

    A list for each row would keep the garbage collector busy for longer than parsing takes.
    """
    width = len(header)
    while True:
        lines, cells = [], []
        for number, row in itertools.islice(rows, _CELLS_PER_CHUNK // width + 1):
            lines.append(number)
            cells += row if len(row) == width else _trimmed(number, row, header, file)
        if not lines:
            return
        yield lines, cells


def _trimmed(number: int, row: list[str], header: list[str], file: File) -> list[str]:
    """Drop empty cells beyond the header's width, and refuse any other difference in width."""
    if len(row) < len(header) or "".join(row[len(header) :]).strip():
        hint = " Are there decimal commas without quotes?" if len(row) > len(header) else ""
        raise InputError(
            f"{file.name}, row {number} has {len(row)} cells, but the header has {len(header)}."
            f"{hint}"
        )
    return row[: len(header)]


def _ids(cells: Texts) -> Texts:
    """Undo a spreadsheet's number format, which may have turned the id 7 into 7.0 or 7,00."""
    plain = [re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", cell) for cell in cells.distinct]
    return Texts(plain, cells.indices)
