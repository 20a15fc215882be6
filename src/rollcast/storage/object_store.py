"""Runs on S3 and Google Cloud Storage, through `pyarrow.fs`."""

import contextlib
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from pyarrow import fs

from rollcast.errors import InputError
from rollcast.storage import atomic, filesystems
from rollcast.storage.store import Store

_MARKER = "checkpoint.json"
_CHECKPOINT = re.compile(r"/trials/\d+/(checkpoints/\d+|inherited)$")
_LOCAL_ONLY = re.compile(r"(^|/)(\.|wandb/|upload\.json$)")
_SETTLED_S = 5.0  # S3's times are in whole seconds, so a file this new may change unnoticed
_LEASE_FILE = ".lease"
_LEASE_LAPSES_S = 10.0


class ObjectStore(Store):
    """Buckets, with a working copy in a local folder, since objects cannot be appended to.

    Every path is one in the working copy: `root/BUCKET/KEY`. Objects cannot be renamed either, so
    a checkpoint counts once its `checkpoint.json` exists, which is uploaded last and deleted first.
    """

    poll_interval_s = 1.0

    def __init__(self, scheme: str, root: Path) -> None:
        self._scheme, self._root = scheme, root

    def name_of(self, path: Path) -> str:
        return f"{self._scheme}://{path.relative_to(self._root)}"

    def is_file(self, path: Path) -> bool:
        return bool(self._info(path).is_file)

    def holds_anything(self, path: Path) -> bool:
        return bool(self._listing(path))

    exists = holds_anything  # a bucket has no empty folders

    def read_bytes(self, file: Path) -> bytes:
        """What `download` leaves out is read from the bucket."""
        content = None if file.exists() else self._get(file)
        return file.read_bytes() if content is None else content

    def upload(self, path: Path) -> None:
        files = [path] if path.is_file() else [f for f in path.rglob("[!.]*") if f.is_file()]
        for file in sorted(files, key=lambda file: file.name == _MARKER):
            self._put(file, file.read_bytes())

    def download(self, path: Path) -> None:
        """Make the working copy equal to the bucket, less arrays and half-uploaded checkpoints."""
        listing = self._listing(path)
        current = set()
        for file in sorted(listing, key=lambda file: file.name == _MARKER):
            is_wanted = file.suffix != ".safetensors" and _is_complete(file, path, listing)
            if is_wanted and self._update(file, listing[file]):
                current.add(file)
        for entry in sorted(path.rglob("*"), reverse=True):
            if entry not in current and not _LOCAL_ONLY.search(str(entry.relative_to(path))):
                with contextlib.suppress(OSError):  # a folder that still holds something
                    entry.rmdir() if entry.is_dir() else entry.unlink()

    def remove(self, path: Path) -> None:
        for file in sorted(self._listing(path), key=lambda file: file.name != _MARKER):
            self._delete(file)
        super().remove(path)

    def prepare(self, run: Path) -> None:
        shutil.rmtree(run, ignore_errors=True)  # the working copy of an earlier run of that name

    def check_writable(self, run: Path) -> None:
        """To a listing, a bucket that is missing or read-only looks like an empty one."""
        with self._request(run) as (filesystem, key):
            filesystem.open_output_stream(f"{key}/.probe", compression=None).close()
            filesystem.delete_file(f"{key}/.probe")

    @contextlib.contextmanager
    def lock(self, run: Path) -> Iterator[None]:
        """Other machines see a lease: an object that is rewritten as long as the block runs."""
        lease, is_over = run / _LEASE_FILE, threading.Event()

        def renew() -> None:
            self._put(lease, secrets.token_hex(8).encode())

        def keep_renewing() -> None:
            while not is_over.wait(_LEASE_LAPSES_S / 4):
                with contextlib.suppress(InputError):  # an outage shows in the run's own writes
                    renew()

        run.mkdir(parents=True, exist_ok=True)
        with super().lock(run):
            if (seen := self._get(lease)) is not None:  # watched, since clocks may differ
                time.sleep(_LEASE_LAPSES_S)
                if self._get(lease) not in (None, seen):
                    raise InputError(f"{self.name_of(run)} is being trained by another process.")
            renew()
            renewing = threading.Thread(target=keep_renewing, daemon=True)
            renewing.start()
            try:
                yield
            finally:
                is_over.set()
                renewing.join()
                self._delete(lease)

    def is_locked(self, run_or_trial: Path) -> bool:
        is_trial = run_or_trial.parent.name == "trials"
        lease = self._info((run_or_trial.parents[1] if is_trial else run_or_trial) / _LEASE_FILE)
        return bool(lease.is_file and time.time() - lease.mtime_ns / 1e9 < 3 * _LEASE_LAPSES_S)

    def _update(self, file: Path, info: fs.FileInfo) -> bool:
        """Download a file unless the copy is current. Returns whether the bucket still has it."""
        own = file.stat() if file.is_file() else None
        if own and (own.st_size, own.st_mtime_ns) == (info.size, info.mtime_ns):
            return True
        if (content := self._get(file)) is None:
            return False  # a live trial has pruned it
        with atomic.new_file(file) as draft:
            draft.write_bytes(content)
        if time.time() - info.mtime_ns / 1e9 > _SETTLED_S:
            os.utime(file, ns=(info.mtime_ns, info.mtime_ns))
        return True

    def _listing(self, path: Path) -> dict[Path, fs.FileInfo]:
        """The file at `path`, or the files below it."""
        with self._request(path) as (filesystem, key):
            selector = fs.FileSelector(key, allow_not_found=True, recursive=True)
            found = filesystem.get_file_info(selector)
        if not found and (single := self._info(path)).is_file:
            return {path: single}
        names = {info.path.removeprefix(f"{key}/"): info for info in found if info.is_file}
        return {
            path / name: info
            for name, info in names.items()
            if not _LOCAL_ONLY.search(name) and not name.startswith("/")
        }

    def _info(self, path: Path) -> fs.FileInfo:
        with self._request(path) as (filesystem, key):
            return filesystem.get_file_info(key)

    def _get(self, file: Path) -> bytes | None:
        with (
            self._request(file) as (filesystem, key),
            contextlib.suppress(FileNotFoundError),
            filesystem.open_input_stream(key, compression=None) as stream,
        ):
            return bytes(stream.read())
        return None

    def _put(self, file: Path, content: bytes) -> None:
        with (
            self._request(file) as (filesystem, key),
            filesystem.open_output_stream(key, compression=None) as stream,
        ):
            stream.write(content)

    def _delete(self, file: Path) -> None:
        with self._request(file) as (filesystem, key), contextlib.suppress(FileNotFoundError):
            filesystem.delete_file(key)

    @contextlib.contextmanager
    def _request(self, path: Path) -> Iterator[tuple[fs.FileSystem, str]]:
        """Yield the file system and the key of `path`. Every request to a bucket is made in it."""
        key = path.relative_to(self._root)
        try:
            yield filesystems.connect(self._scheme, key.parts[0]), str(key)
        except (OSError, ValueError) as error:
            cause = filesystems.cause_of(error)
            raise InputError(f"Cannot use {self.name_of(path)}: {cause}") from None


def _is_complete(file: Path, top: Path, listing: dict[Path, fs.FileInfo]) -> bool:
    """False for the files of a checkpoint below `top` whose upload has not ended."""
    return all(
        folder / _MARKER in listing
        for folder in file.parents[:2]
        if folder.is_relative_to(top) and _CHECKPOINT.search(str(folder))
    )
