"""A trial's metrics: one JSON object a line, one line an iteration."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from rollcast.errors import notices
from rollcast.metrics import ITERATION
from rollcast.storage import atomic, parts
from rollcast.storage.locations import Location

Row = dict[str, Any]
Position = tuple[int, int]  # the file's inode, which a rewind changes, and a byte offset
_END_BYTES = 16_384


def flatten(result: Row, prefix: str = "") -> Row:
    """Join nested keys with "/", as Tune does, and turn what is not finite into None.

    Only numbers and text are kept. Callbacks may also log lists, arrays and videos.
    """
    row = {}
    for key, value in result.items():
        if getattr(value, "shape", None) == ():  # one of NumPy's or torch's numbers
            value = value.item()
        if isinstance(value, dict):
            row.update(flatten(value, f"{prefix}{key}/"))
        elif isinstance(value, int | float | str | None):
            is_missing = isinstance(value, float) and not math.isfinite(value)
            row[f"{prefix}{key}"] = None if is_missing else value
    return row


class History:
    """In a bucket, or in a copy of one, a history that is still growing may be in `parts`."""

    def __init__(self, file: Location) -> None:
        self._file, self.path = file, file.path

    def __iter__(self) -> Iterator[Row]:
        return iter(self.read_from((0, 0))[0])

    def read_from(self, position: Position) -> tuple[list[Row], Position]:
        """Return the rows after `position`, and the next position. After a rewind, all rows."""
        if not self.path.exists():
            return [], position
        rows, identity = [], self.path.stat().st_ino
        offset = position[1] if position[0] == identity else 0
        for start, line in self._lines(offset):
            if not line.endswith(b"\n"):  # being written, or cut short by a crash
                continue
            if row := _parsed(line):
                rows.append(row)
            elif line.strip():
                notices.warning("%s: a damaged row at byte %d is skipped.", self._file, start)
            offset = start + len(line)
        return rows, (identity, offset)

    def _lines(self, offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """The lines from that byte on, each with its own. Parts overlap while they are joined."""
        with contextlib.suppress(FileNotFoundError):
            for part in parts.of(self.path):
                with part.open("rb") as file:
                    offset = max(offset, parts.start_of(part))
                    file.seek(offset - parts.start_of(part))
                    for line in file:
                        yield offset, line
                        offset += len(line)
                        if not line.endswith(b"\n"):  # or its rest might pass for a line
                            break

    @property
    def last_part(self) -> Path:
        return parts.of(self.path)[-1]

    def append(self, row: Row) -> None:
        with self.last_part.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def extend(self, rows: Iterable[Row]) -> None:
        """Append many rows of numbers, which pydantic formats several times as fast as `json`."""
        with self._growing_part.open("ab") as file:
            file.write(b"\n".join([*map(pydantic_core.to_json, rows), b""]))

    @functools.cached_property
    def _growing_part(self) -> Path:
        """Only the holder of the trial's lock extends it, and adds no part to its own copy."""
        return self.last_part

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint gets ahead of them."""
        with self.last_part.open("a") as file:
            os.fsync(file.fileno())

    def join_parts(self) -> None:
        """Make it one file, for other programs to read."""
        if self.last_part != self.path:
            self._replace(_joined(line for _, line in self._lines()))

    def _replace(self, content: bytes) -> None:
        with atomic.new_file(self.path) as draft:
            draft.write_bytes(content)
        self._file.store.upload(self.path)
        for part in parts.of(self.path)[1:]:
            self._file.store.remove(part)

    def latest(self) -> Row:
        """The last value of every metric. Evaluation's are not in every row."""
        return {key: value for row in self for key, value in row.items()}

    def last_row(self, key: str = ITERATION) -> Row:
        """Return the last row that has this key, or an empty one. It reads from the file's end."""
        size, quoted = _END_BYTES, json.dumps(key).encode()
        while True:
            content = self._file.store.read_end(self.path, size)
            rows = (_parsed(line) for line in reversed(content.split(b"\n")) if quoted in line)
            if (row := next((row for row in rows if key in row), {})) or len(content) < size:
                return row
            size *= 16

    def rewind(self, iteration: int) -> bool:
        """Drop the rows after `iteration`, which a resume writes again. True if there were any."""
        lines = [line for _, line in self._lines()]
        # After a power cut, the rows that were not yet synced may be garbage, so they go by count.
        # Earlier rows may be missing, so those that can be read go by their own number.
        kept = [line for line in lines[:iteration] if _parsed(line).get(ITERATION, 0) <= iteration]
        if (content := _joined(kept)) != b"".join(lines):
            self._replace(content)
        return len(kept) < len(lines)


def _joined(lines: Iterable[bytes]) -> bytes:
    """A row that was cut short stays, on a line of its own."""
    return b"".join(line if line.endswith(b"\n") else line + b"\n" for line in lines)


def _parsed(line: bytes) -> Row:
    """Empty if the line is damaged."""
    try:
        row = json.loads(line)
    except ValueError:
        return {}
    return row if isinstance(row, dict) else {}
