"""Where runs are kept. This is the local form, on which the object store builds."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

from rollcast.errors import notices
from rollcast.storage import atomic, locks, parts

T = TypeVar("T")
R = TypeVar("R")

Role = Literal["driver", "trial", "reader"]
"""Each role has its own working copy of a bucket, so that none disturbs another's files."""

hurry = threading.Event()
"""Set after a signal, so that nothing in this process waits long for an outage to end."""


def looks_like_a_run(entries: Collection[str]) -> bool:
    """A damaged run may lack one of these names, and other programs write one of them too."""
    return sum(name in entries for name in ("run.json", "experiment.yaml", "trials")) > 1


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

    def read_end(self, file: Path, size: int) -> bytes:
        """Return the last bytes of a file that grows, or of its last part. It may not exist."""
        with contextlib.suppress(FileNotFoundError), parts.of(file)[-1].open("rb") as source:
            source.seek(max(source.seek(0, os.SEEK_END) - size, 0))
            return source.read(size)
        return b""

    def find_runs(self, folder: Path) -> list[Path]:
        """Return the runs at any depth, with their and their trials' documents ready to be read.

        Hidden folders are left out. A folder that links lead to again counts once.
        """

        def tell(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                notices.warning("%s is skipped: %s.", error.filename, error.strerror)

        runs, seen = [], set()
        for place, folders, files in os.walk(folder, onerror=tell, followlinks=True):
            status = Path(place).stat()
            if (identity := (status.st_dev, status.st_ino)) in seen:
                folders.clear()
            elif looks_like_a_run(folders + files):
                runs.append(Path(place))
                folders.clear()
            seen.add(identity)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
        return runs

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Call a function that reads this store on each item, in whichever way is faster."""
        return map(function, items)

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
