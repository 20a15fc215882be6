"""One writer per folder. The system drops a lock when its process dies, however it dies."""

import contextlib
import fcntl
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from rollcast.errors import InputError
from rollcast.storage import mirrors

LOCK_FILE = ".lock"
_LEASE_FILE, _LEASE_LAPSES_S = ".lease", 10.0


def acquire(folder: Path, patience_s: float) -> IO[str]:
    """Lock `folder` until the returned file is closed."""
    try:
        file = (folder / LOCK_FILE).open("a")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    deadline = time.monotonic() + patience_s
    while not _try_lock(file, fcntl.LOCK_EX):
        if time.monotonic() >= deadline:
            file.close()
            raise InputError(f"{folder} is being trained by another process.")
        time.sleep(0.05)
    return file


@contextlib.contextmanager
def holding(run: Path) -> Iterator[None]:
    """Lock a run. On S3, other machines see a lease, which is renewed while the block runs."""
    with acquire(run, patience_s=1):
        if not mirrors.is_mirror(run):
            yield
            return
        lease, is_over = run / _LEASE_FILE, threading.Event()
        if (seen := mirrors.read(lease)) is not None:  # watched, since clocks may differ
            time.sleep(_LEASE_LAPSES_S)
            if mirrors.read(lease) not in (None, seen):
                raise InputError(f"{run} is being trained by another process.")

        def renew() -> None:
            lease.write_text(secrets.token_hex(8))
            mirrors.upload(lease)

        def keep_renewing() -> None:
            while not is_over.wait(_LEASE_LAPSES_S / 4):
                with contextlib.suppress(InputError):  # an outage shows in the run's own writes
                    renew()

        renew()
        renewing = threading.Thread(target=keep_renewing, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            is_over.set()
            renewing.join()
            mirrors.delete(lease)


def is_held(folder: Path) -> bool:
    if mirrors.is_mirror(folder):
        run = folder.parents[1] if folder.parent.name == "trials" else folder
        return time.time() - (mirrors.modified_at(run / _LEASE_FILE) or 0) < 3 * _LEASE_LAPSES_S
    try:
        with (folder / LOCK_FILE).open() as file:
            return not _try_lock(file, fcntl.LOCK_SH)
    except OSError:
        return False


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
