"""Where runs are kept. This is the local form, on which the object store builds."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from rollcast.storage import atomic, locks

Role = Literal["driver", "trial", "reader"]
"""Each role has its own working copy of a bucket, so that none disturbs another's files."""

hurry = threading.Event()
"""Set after a signal, so that nothing in this process waits long for an outage to end."""


class Store:
    """A local or mounted file system. Files are written in place, so nothing is transferred.

    It does not go through `pyarrow.fs`, which has neither `fsync` nor locks.
    """

    poll_interval_s = 0.0
    """How long to wait before asking again whether a file exists."""

    def name_of(self, path: Path) -> str:
        return str(path)

    def is_file(self, path: Path) -> bool:
        return path.is_file()

    def exists(self, path: Path) -> bool:
        return path.exists()

    def holds_anything(self, path: Path) -> bool:
        """Whether `path` is a file, or a folder that is not empty."""
        return any(path.iterdir()) if path.is_dir() else path.exists()

    def read_bytes(self, file: Path) -> bytes:
        return file.read_bytes()

    def upload(self, path: Path) -> None:
        """Let other machines see a file or a folder that this process has written."""

    def download(self, path: Path) -> None:
        """Let this process see what other machines have written to a file or a folder."""

    def upload_appended(self, files: Sequence[Path]) -> None:
        """Like `upload` for files that only grow, at a cost that does not depend on their size."""

    def download_appended(self, file: Path) -> None:
        """Like `download`, for a file that has only grown since it was last downloaded."""

    def remove(self, path: Path) -> None:
        if path.is_dir():
            atomic.remove_folder(path)
        else:
            path.unlink(missing_ok=True)

    def prepare(self, run: Path) -> None:
        """Make ready for a new run, at a path that holds nothing."""

    def check_writable(self, run: Path) -> None:
        """Refuse a place that cannot be written, if looking at it does not show that."""

    def lock(self, run: Path) -> contextlib.AbstractContextManager[object]:
        """Keep every other process from training the run while the block runs."""
        return locks.acquire(run, patience_s=1, name=self.name_of(run))

    def is_locked(self, run_or_trial: Path) -> bool:
        return locks.is_held(run_or_trial)

    def check_usable(self) -> None:
        """Raise if the lock has been lost, or if an outage has lasted too long."""
