"""A lock on a run in a bucket, built on the fact that a listing shows every finished write.

The holder keeps rewriting `.lease`, to show that it is alive. Who the holder is follows from the
claims: each process writes an object of its own and then lists them, so of two that do this at
once, at least one sees the other.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rollcast.errors import GaveUp, InputError
from rollcast.storage.buckets import Buckets

_LEASE_FILE = ".lease"
_CLAIM_PREFIX = ".claim-"
_LAPSES_S = 10.0


class Lease:
    def __init__(self, buckets: Buckets, run: Path) -> None:
        self._buckets, self._run, self._file = buckets, run, run / _LEASE_FILE
        self._claim = run / f"{_CLAIM_PREFIX}{secrets.token_hex(8)}"
        self._is_over = threading.Event()

    def is_held(self) -> bool:
        lease = self._buckets.info(self._file)
        return bool(lease.is_file and time.time() - lease.mtime_ns / 1e9 < 3 * _LAPSES_S)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        renewing = threading.Thread(target=self._keep_renewing, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            self._is_over.set()
            self._buckets.retries.is_ending = True
            renewing.join()
            with contextlib.suppress(GaveUp):  # a lease that stays behind lapses
                self._check_is_own()
                self._buckets.delete(self._file)
                self._buckets.delete(self._claim)
            self._buckets.retries.is_ending = False

    def _acquire(self) -> None:
        buckets = self._buckets
        refusal = InputError(f"{buckets.url(self._run)} is being trained by another process.")
        earlier, seen = self._other_claims(), buckets.get(self._file)
        if earlier or seen is not None:  # watched, since clocks may differ
            time.sleep(_LAPSES_S)
            if buckets.get(self._file) not in (None, seen):
                raise refusal
        buckets.put(self._claim, b"")
        deadline = time.monotonic() + _LAPSES_S
        # If two see each other, the one with the lower name waits for the other to withdraw.
        while rivals := self._other_claims() - earlier:
            if min(rivals) < self._claim or time.monotonic() > deadline:
                buckets.delete(self._claim)
                raise refusal
            time.sleep(_LAPSES_S / 20)
        for claim in earlier:
            buckets.delete(claim)
        self._renew()

    def _other_claims(self) -> set[Path]:
        files = self._buckets.files(self._run, recursive=False)
        return {file for file in files if file.name.startswith(_CLAIM_PREFIX)} - {self._claim}

    def _keep_renewing(self) -> None:
        try:
            while not self._is_over.wait(0.4 * _LAPSES_S):
                self._renew()
        except GaveUp as error:
            self._buckets.retries.failure = str(error)

    def _renew(self) -> None:
        self._buckets.put(self._file, secrets.token_hex(8).encode())
        self._check_is_own()

    def _check_is_own(self) -> None:
        if not self._buckets.info(self._claim).is_file:
            raise GaveUp(
                f"Another process has taken over {self._buckets.url(self._run)}, after this one "
                f"did not renew its lease for {_LAPSES_S:g} s."
            )
