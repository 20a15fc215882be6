"""File locks, which the system releases when their process dies, however it dies."""

import contextlib
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rollcast.errors import InputError

_LOCK_FILE = ".lock"


def acquire(folder: Path, patience_s: float, name: str | None = None) -> IO[str]:
    """Lock `folder` until the returned file is closed. Errors call it `name`, if that is given."""
    try:
        file = (folder / _LOCK_FILE).open("a+")
    except OSError as error:
        raise InputError(f"Cannot write to {name or folder}: {error.strerror}.") from None
    deadline = time.monotonic() + patience_s
    while not _try_lock(file, exclusive=True) or _has_live_holder(file, folder):
        if time.monotonic() >= deadline:
            file.close()
            raise InputError(f"{name or folder} is being trained by another process.")
        time.sleep(0.05)
    if holder := _holder_named_in(file, folder):  # which was killed
        holder.unlink(missing_ok=True)
        file.truncate(0)
    return file


class Holder:
    """Locks any number of folders in `parent` with one file descriptor.

    It locks a file of its own there, and writes that file's name into each folder's lock file.
    """

    def __init__(self, parent: Path) -> None:
        self._path = parent / f"{_LOCK_FILE}-{secrets.token_hex(8)}"
        self._file = self._path.open("x")
        _try_lock(self._file, exclusive=True)

    @contextlib.contextmanager
    def acquire(self, folder: Path, patience_s: float, name: str | None = None) -> Iterator[None]:
        with acquire(folder, patience_s, name) as file:
            file.write(self._path.name)
        try:
            yield
        finally:
            with contextlib.suppress(FileNotFoundError):
                (folder / _LOCK_FILE).write_text("")

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def _holder_named_in(file: IO[str], folder: Path) -> Path | None:
    file.seek(0)
    name = file.read()
    return folder.parent / name if re.fullmatch(rf"\{_LOCK_FILE}-\w+", name) else None


def _has_live_holder(file: IO[str], folder: Path) -> bool:
    if holder := _holder_named_in(file, folder):
        with contextlib.suppress(FileNotFoundError), holder.open() as own:
            return not _try_lock(own, exclusive=False)
    return False


def is_held(folder: Path) -> bool:
    try:
        with (folder / _LOCK_FILE).open() as file:
            return not _try_lock(file, exclusive=False) or _has_live_holder(file, folder)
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
