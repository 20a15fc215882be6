"""A trial's metrics: one JSON object a line, one line an iteration."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

from rollcast.errors import InputError
from rollcast.storage import atomic
from rollcast.storage.locations import Location

Row = dict[str, Any]
Position = tuple[int, int]  # the file's inode, which a rewind changes, and a byte offset


def flatten(result: Row, prefix: str = "") -> Row:
    """Join nested keys with "/", as Tune does, and turn what is not finite into None."""
    row = {}
    for key, value in result.items():
        if isinstance(value, dict):
            row.update(flatten(value, f"{prefix}{key}/"))
        else:
            is_missing = isinstance(value, float) and not math.isfinite(value)
            row[f"{prefix}{key}"] = None if is_missing else value
    return row


class History:
    def __init__(self, file: Location) -> None:
        self._file, self.path = file, file.path

    def __iter__(self) -> Iterator[Row]:
        return iter(self.read_from((0, 0))[0])

    def read_from(self, position: Position) -> tuple[list[Row], Position]:
        """Return the rows after `position`, and the next position. After a rewind, all rows."""
        if not self.path.exists():
            return [], position
        rows = []
        with self.path.open("rb") as file:
            identity = os.fstat(file.fileno()).st_ino
            offset = file.seek(position[1] if position[0] == identity else 0)
            for line in file:
                if not line.endswith(b"\n"):  # being written, or cut short by a crash
                    break
                try:
                    rows.append(json.loads(line))
                except ValueError:
                    raise InputError(f"{self._file} is damaged at byte {offset}.") from None
                offset += len(line)
        return rows, (identity, offset)

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint gets ahead of them."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def latest(self) -> Row:
        """The last value of every metric. Evaluation's are not in every row."""
        return {key: value for row in self for key, value in row.items()}

    def rewind(self, iteration: int) -> bool:
        """Drop the rows after `iteration`, which a resume writes again. True if there were any."""
        # Rows are counted, not parsed: after a power cut, the unsynced ones may be garbage.
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        if len(lines) <= iteration:
            return False
        kept = b"".join(line for line in lines[:iteration] if line.endswith(b"\n"))
        atomic.replace_file(self.path, kept.decode(errors="replace"))
        return True
