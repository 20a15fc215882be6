"""A trial's metrics: one JSON object a line, one line an iteration."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollcast.errors import InputError
from rollcast.storage import atomic

Row = dict[str, Any]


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
    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Row]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if not line.endswith(b"\n"):  # being written, or cut short by a crash
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    raise InputError(f"{self.path}, line {number}, is damaged.") from None

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")

    def sync(self) -> None:
        """Put the rows on disk, so that no checkpoint gets ahead of them."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def rewind(self, iteration: int) -> None:
        """Drop the rows after `iteration`, which a resumed trial is about to write again."""
        # Rows are counted, not parsed: after a power cut, the unsynced ones may be garbage.
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        kept = b"".join(line for line in lines[:iteration] if line.endswith(b"\n"))
        atomic.replace_file(self.path, kept.decode(errors="replace"))
