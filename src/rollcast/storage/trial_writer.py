"""Write a trial's history, events and checkpoints, at once or beside training."""

import time
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from rollcast.settings.experiment import Checkpoints
from rollcast.storage.checkpoints import Checkpoint
from rollcast.storage.events import EventFile
from rollcast.storage.history import Row
from rollcast.storage.runs import TrialFolder, outdated


class TrialWriter:
    """Writes what it is given before it returns."""

    def __init__(self, folder: TrialFolder, iteration: int, limits: Checkpoints) -> None:
        """Go on after `iteration`. If that cuts the history, the events are written anew."""
        self._folder, self._history, self._limits = folder, folder.history, limits
        if is_cut := folder.rewind(iteration):
            folder.remove_event_files()
        self._events = EventFile(folder.path, iteration)
        if is_cut:
            self._events.extend(self._history)

    def add_row(self, row: Row) -> None:
        self._history.append(row)
        self._events.extend([row])

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._folder.add_checkpoint(checkpoint, self._limits.keep_best, self._limits.keep_latest)


class Snapshot(Protocol):
    """Stands for a checkpoint, which is made only if it comes to be written."""

    progress: dict[str, Any]

    def to_checkpoint(self) -> Checkpoint: ...


class BufferedWriter(TrialWriter):
    """Keeps rows and checkpoints until `start` hands them to a thread, which writes the rows first.

    A checkpoint that later ones outdate while it waits is never written, so the folder ends as it
    would have, and no more wait than a folder keeps.
    """

    def __init__(
        self, folder: TrialFolder, iteration: int, limits: Checkpoints, threads: Executor
    ) -> None:
        super().__init__(folder, iteration, limits)
        self._threads = threads
        self._rows: list[Row] = []
        self._checkpoints: dict[int, Checkpoint | Snapshot] = {}
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    def add_row(self, row: Row) -> None:
        self._rows.append(row)

    def add_checkpoint(self, checkpoint: Checkpoint | Snapshot) -> None:
        # Segments are a replay buffer's own memory, which training changes.
        if isinstance(checkpoint, Checkpoint) and checkpoint.segments:
            self.start()
            self.wait()
            super().add_checkpoint(checkpoint)
            return
        waiting, limits = self._checkpoints, self._limits
        waiting[checkpoint.progress["iterations"]] = checkpoint
        progress = {key: each.progress for key, each in reversed(waiting.items())}
        for iteration in outdated(progress, limits.keep_best, limits.keep_latest):
            del waiting[iteration]

    def offer(self, rest_s: float) -> None:
        """Like `start`, but never wait, and leave `rest_s` between two saves of checkpoints."""
        if not self._writing or self._writing.done():
            rest_s = min(rest_s, self._limits.interval_s)
            self.start(with_checkpoints=time.monotonic() - self._saved_at >= rest_s)

    def start(self, with_checkpoints: bool = True) -> None:
        """Begin to write, once the write before has ended. Its error is raised here."""
        self.wait()
        checkpoints = []
        if with_checkpoints and (waiting := self._checkpoints.values()):
            checkpoints = [c if isinstance(c, Checkpoint) else c.to_checkpoint() for c in waiting]
            self._checkpoints, self._saved_at = {}, time.monotonic()
        rows, self._rows = self._rows, []
        if rows or checkpoints:
            self._writing = self._threads.submit(self._write, rows, checkpoints)

    def wait(self) -> None:
        """After an error it always raises, so that nothing is written behind a gap."""
        if self._writing:
            self._writing.result()

    def _write(self, rows: list[Row], checkpoints: list[Checkpoint]) -> None:
        self._history.extend(rows)
        self._events.extend(rows)
        for checkpoint in checkpoints:
            super().add_checkpoint(checkpoint)
