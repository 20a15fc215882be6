"""Appends tables to the folder of `serve --log`, which `data/served_log.py` describes."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from rollcast.data import served_log
from rollcast.data.served_log import Gap, Part
from rollcast.data.writers import ParquetFile
from rollcast.errors import InputError, notices
from rollcast.storage import atomic, locks
from rollcast.storage.formats import SERVED_LOG

_MERGED_AT_ONCE = 8  # so a row is written again once for each factor of 8 in the number of writes
_LARGE_BYTES = 4 << 20  # a file of this size is not merged again
_WRITING: dict[str, Any] = {"use_dictionary": False}  # ids, times and real numbers do not repeat


def prepare(folder: Path, policies: dict[str, Any]) -> None:
    """Begin a log of policies with these spaces, or refuse a folder that holds something else."""
    folder.mkdir(parents=True, exist_ok=True)
    if not SERVED_LOG.is_in(folder):
        others = {each.name for each in folder.glob("[!.]*")} - {"lost+found"}
        if others and not SERVED_LOG.is_in(folder):  # another server may have just begun it
            raise InputError(f"{folder} holds other files, such as {min(others)}. Change --log.")
        with locks.acquire(folder, patience_s=10):
            if not SERVED_LOG.is_in(folder):
                SERVED_LOG.write(folder, {"id": secrets.token_hex(6), "policies": policies})
    if json.dumps(SERVED_LOG.read(folder)["policies"]) != json.dumps(policies):
        raise InputError(
            f"{folder} is the log of a policy with other spaces, columns or policy ids. Change "
            "--log. A dataset can list both folders, if their steps fit together."
        )


class LogFiles:
    """The series of one writer. It takes the lowest number that no living process holds.

    So a server that is started again goes on with the same series, and merges their files.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._last: dict[str, int] = {}
        self._damaged = set[Part]()
        (folder / served_log.WRITERS).mkdir(exist_ok=True)
        for number in itertools.count():
            self._number, self._note = number, folder / served_log.WRITERS / str(number)
            self._file = os.fdopen(os.open(self._note, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            self._file.close()
        self.inherited_gap = served_log.gap_in(self._file.read())
        """What the process before may have lost, if it was killed."""

    def is_in_place(self) -> bool:
        """Whether the folder is still there. Somebody may have moved it, to begin a new log."""
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(self._note.stat(), os.fstat(self._file.fileno()))
        return False

    def note(self, gap: Gap | None) -> None:
        """Say what a crash would lose now. It is written in place, so a full disk takes it."""
        os.pwrite(self._file.fileno(), served_log.note_of(gap), 0)

    def append(self, folder: str, table: pa.Table) -> None:
        series = f"{folder}/{self._number}"
        if series not in self._last:
            atomic.remove_unfinished(self._folder / series)
            self._last[series] = max((part.last for part in self._parts(series)), default=0)
        segment = self._last[series] + 1
        path = self._folder / Part(series, segment, segment).path
        table = table.append_column(served_log.SEGMENT, pa.array(np.full(len(table), segment)))
        try:
            with atomic.new_file(path) as draft, ParquetFile(draft, **_WRITING) as file:
                file.add(table)
        except OSError:
            if not path.exists():  # otherwise only its folder's sync failed, and readers have it
                raise
        self._last[series] = segment

    def merge(self) -> None:
        """Merge small files. Another thread may `append` meanwhile."""
        for series in list(self._last):
            found = self._parts(series)
            parts = served_log.without_merged(found)
            self._remove(set(found) - set(parts))  # which a crash has left
            if group := self._due(parts):
                self._merge(group)

    def close(self) -> None:
        self._file.close()

    def _parts(self, series: str) -> list[Part]:
        return served_log.listed(fs.LocalFileSystem(), str(self._folder), series)

    def _due(self, parts: list[Part]) -> list[Part]:
        """Return the newest files, if enough of them are about as long as the oldest of those."""
        small = itertools.takewhile(
            lambda part: part.size < _LARGE_BYTES and part not in self._damaged, reversed(parts)
        )
        newest = list(small)[::-1]
        for index, part in enumerate(newest):
            if newest[-1].last - part.first + 1 >= _MERGED_AT_ONCE * (part.last - part.first + 1):
                return newest[index:]
        return []

    def _merge(self, parts: list[Part]) -> None:
        merged = Part(parts[0].series, parts[0].first, parts[-1].last)
        with (
            atomic.new_file(self._folder / merged.path) as draft,
            ParquetFile(draft, **_WRITING) as file,
        ):
            for part in parts:
                for table in self._row_groups(part):
                    file.add(table)
        self._remove(set(parts))

    def _row_groups(self, part: Part) -> Any:
        path = self._folder / part.path
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as content:
                for group in range(content.num_row_groups):
                    yield content.read_row_group(group, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            self._damaged.add(part)
            notices.warning("%s cannot be read, and is not merged: %s", path, error)
            raise OSError from error

    def _remove(self, parts: set[Part]) -> None:
        for part in parts:
            (self._folder / part.path).unlink(missing_ok=True)
