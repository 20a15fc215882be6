"""The log of `serve --log`. A request only joins a queue, which a thread writes twice a second."""

import collections
import contextlib
import errno
import os
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollcast.data.served_log import GAPS, Gap
from rollcast.errors import InputError, notices
from rollcast.serving import log_files, log_rows
from rollcast.serving.events import Decision, Feedback, decision_id
from rollcast.serving.log_rows import Entry

_INTERVAL_S = 0.5
_AT_RISK_US = 1_000_000  # how long after a note its writer may have died, with requests unwritten
_MEMORY_BYTES = 256 << 20  # for what waits while the disk is full or stalls
_ROWS_AT_ONCE = 20_000
_CLOSE_TIMEOUT_S = 10


class Log:
    """One process's share of a log. Its methods never wait for the disk, apart from `close`."""

    def __init__(self, folder: Path, policies: dict[str, Any]) -> None:
        """`policies` has the spaces and columns of each policy id, as the log states them."""
        self._folder, self._policies = folder, policies
        self._capacity = _MEMORY_BYTES // log_rows.entry_bytes(policies) + 1
        self._session, self._count, self._time = secrets.token_hex(6), 0, 0
        self._queue = collections.deque[Entry]()
        self._lock, self._has_news, self._closing = (
            threading.Lock(),
            threading.Event(),
            threading.Event(),
        )
        self._has_new_files = threading.Event()
        self._files: log_files.LogFiles | None = None
        self._tables: dict[str, pa.Table] = {}  # what has left the queue, by its folder
        self._gaps: list[Gap] = []  # those that are not in `_tables` yet
        self._is_dropping = False
        self._since = 0  # the time of the oldest request in `_tables`
        self._error: str | None = None
        self.written = self.dropped = 0
        try:
            self._open()
        except OSError as error:
            _refuse_unless_full(error, folder)
            self._fail(error)
        log_rows.table_of_gaps([(0, 0)])  # Arrow imports pandas now, and not in the first write
        self._threads = [
            threading.Thread(target=job, name="rollcast-log", daemon=True)
            for job in (self._keep_writing, self._keep_merging)
        ]
        for thread in self._threads:
            thread.start()

    def add_decision(self, decision: Decision) -> str:
        """Return the id by which feedback can name it. If there is no room, it is dropped."""
        with self._lock:
            self._count += 1
            name, now = decision_id(self._session, decision.source.number, self._count), self._now()
            if len(self._queue) < self._capacity:
                self._queue.append((now, name, decision))
                self._is_dropping = False
            else:
                self._drop(now)
        if not self._has_news.is_set():
            self._has_news.set()
        return name

    def add_feedback(self, pieces: Sequence[Feedback]) -> bool:
        """Take all of them, or none if there is no room."""
        with self._lock:
            if len(self._queue) >= self._capacity:
                return False
            self._queue.extend((self._now(), each.decision_id, each) for each in pieces)
        self._has_news.set()
        return True

    def health(self) -> dict[str, Any]:
        """It names no path, since `/healthz` needs no token."""
        waiting, error = self.waiting, self._error
        if error is None and waiting and time.time_ns() // 1000 - self._oldest() > 5 * _AT_RISK_US:
            error = "Writing is more than 5 seconds behind"
        return {
            "error": error,
            "written": self.written,
            "waiting": waiting,
            "dropped": self.dropped,
        }

    @property
    def waiting(self) -> int:
        return len(self._queue) + sum(len(t) for k, t in self._tables.copy().items() if k != GAPS)

    def close(self) -> None:
        if self._closing.is_set():
            return
        for event in (self._closing, self._has_news, self._has_new_files):
            event.set()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_S
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        if waiting := self.waiting:
            notices.warning("%s lacks the last %s rows.", self._folder, f"{waiting:,}")
        if self._files and not any(thread.is_alive() for thread in self._threads):
            self._files.close()

    def _now(self) -> int:
        """Each request is later than the one before, even if the clock is set back."""
        self._time = max(time.time_ns() // 1000, self._time + 1)
        return self._time

    def _oldest(self) -> int:
        with self._lock:
            return self._since or (self._queue[0][0] if self._queue else self._now())

    def _drop(self, now: int) -> None:
        self.dropped += 1
        since = self._gaps.pop()[0] if self._is_dropping and self._gaps else now
        self._gaps.append((since, now))
        self._is_dropping = True

    def _open(self) -> log_files.LogFiles:
        if self._files is None or not self._files.is_in_place():
            log_files.prepare(self._folder, self._policies)
            earlier, self._files = self._files, log_files.LogFiles(self._folder)
            if earlier:
                earlier.close()
            if gap := self._files.inherited_gap:
                with self._lock:
                    self._gaps.insert(0, gap)
        return self._files

    def _keep_writing(self) -> None:
        while True:
            is_last = self._closing.is_set()
            self._has_news.clear()
            if is_busy := bool(self._queue or self._tables or self._gaps or self._error):
                try:
                    self._write_all()
                except Exception as error:  # whatever it is, the answers go on
                    self._fail(error)
            if self._files and not self._error and (is_last or not is_busy):
                with contextlib.suppress(OSError):
                    self._files.note(None)
            if is_last:
                return
            if is_busy:
                self._closing.wait(_INTERVAL_S)
            elif not self._closing.is_set():
                self._has_news.wait()

    def _write_all(self) -> None:
        files, is_behind = self._open(), True
        while is_behind:
            is_behind = bool(self._tables) or len(self._queue) > _ROWS_AT_ONCE
            self._note(files)
            if not self._tables:
                self._take_from_queue()
            for folder, table in list(self._tables.items()):
                files.append(folder, table)
                self.written += len(table) * (folder != GAPS)
                del self._tables[folder]
            self._since = 0
        self._note(files)
        self._has_new_files.set()
        if self._error:
            self._error = None
            notices.warning("Logging to %s again.", self._folder)

    def _note(self, files: log_files.LogFiles) -> None:
        since = min([self._oldest(), *(gap[0] for gap in self._gaps.copy())])
        files.note((since, time.time_ns() // 1000 + _AT_RISK_US))

    def _take_from_queue(self) -> None:
        with self._lock:
            entries = [self._queue.popleft() for _ in range(min(len(self._queue), _ROWS_AT_ONCE))]
            gaps, self._gaps = self._gaps, []
            self._since = min([*(e[0] for e in entries[:1]), *(gap[0] for gap in gaps)], default=0)
        tables, unfit = log_rows.tables_of(entries)
        with self._lock:
            self.dropped += len(unfit)
        gaps += [(moment, moment) for moment in unfit]
        # A gap is written first, so that no reader sees what came after it without it.
        self._tables = ({GAPS: log_rows.table_of_gaps(gaps)} if gaps else {}) | tables

    def _fail(self, error: Exception) -> None:
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code else "The log cannot be written"
        if cause != self._error:
            notices.warning("Cannot log to %s. The answers go on. %s", self._folder, error)
        self._error = cause

    def _keep_merging(self) -> None:
        while self._has_new_files.wait() and not self._closing.is_set():
            self._has_new_files.clear()
            with contextlib.suppress(OSError):  # it is tried again after the next write
                if self._files:
                    self._files.merge()
            if self._closing.is_set():
                return


def begin(folder: Path, policies: dict[str, Any]) -> None:
    """Make the folder a log, for replicas to write to. Refuse one that they could not use."""
    log_rows.entry_bytes(policies)
    try:
        log_files.prepare(folder, policies)
    except OSError as error:
        _refuse_unless_full(error, folder)


def _refuse_unless_full(error: OSError, folder: Path) -> None:
    """A server starts on a full disk too, or one that is restarted could not answer."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        raise InputError(f"Cannot log to {folder}: {error.strerror}.") from None
