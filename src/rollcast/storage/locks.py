"""File locks, which the system releases when their process dies, however it dies."""

import time
from pathlib import Path
from typing import IO

from rollcast.errors import InputError

_LOCK_FILE = ".lock"


def acquire(folder: Path, patience_s: float, name: str | None = None) -> IO[str]:
    """Lock `folder` until the returned file is closed. Errors call it `name`, if that is given."""
    try:
        file = (folder / _LOCK_FILE).open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {name or folder}: {error.strerror}.") from None
    deadline = time.monotonic() + patience_s
    while not _try_lock(file, exclusive=True):
        if time.monotonic() >= deadline:
            file.close()
            raise InputError(f"{name or folder} is being trained by another process.")
        time.sleep(0.05)
    return file


def is_held(folder: Path) -> bool:
    try:
        with (folder / _LOCK_FILE).open() as file:
            return not _try_lock(file, exclusive=False)
    except OSError:
        return False


def _try_lock(file: IO[str], exclusive: bool) -> bool:
    import fcntl  # Windows has none, and needs no lock to load a policy

    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
