"""Runs on S3 and Google Cloud Storage."""

import collections
import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pyarrow import fs

from rollcast.storage import atomic, parts
from rollcast.storage.buckets import Buckets
from rollcast.storage.leases import Lease
from rollcast.storage.retries import in_parallel
from rollcast.storage.store import R, Role, Store, T, looks_like_a_run

_MARKER = "checkpoint.json"
_CHECKPOINT = re.compile(r"/trials/\d+/(checkpoints/\d+|inherited)$")
_LOCAL_ONLY = re.compile(r"(^|/)(\.|wandb/|upload\.json$)")
_READ_ON_DEMAND = re.compile(r"\.safetensors$|/trials/\d+/(checkpoints/\d+|inherited)/rllib")
_DOCUMENT = re.compile(r"(run|sweep|study|trials/[^/]+/trial)\.json|experiment\.yaml")
_SETTLED_S = 5.0  # S3's times are in whole seconds, so a file this new may change unnoticed


class ObjectStore(Store):
    """Buckets, with a working copy in a local folder, since objects cannot be appended to.

    Every path is one in the working copy: `root/BUCKET/KEY`. Objects cannot be renamed either, so
    a checkpoint counts once its `checkpoint.json` exists, which is uploaded last and deleted first.
    """

    poll_interval_s = 5.0

    def __init__(self, scheme: str, root: Path, role: Role) -> None:
        # Every command begins as a reader, so the other roles have a bucket that was checked.
        self._buckets = Buckets(scheme, root, is_known_to_work=role != "reader")
        self._role = role
        self._stored: dict[Path, tuple[int, int]] = {}
        """For each file, where its last part in the bucket starts and ends."""
        self._last_parts: dict[Path, Path] = {}
        """For each file that `find_runs` has seen in parts, the last of them."""

    def name_of(self, path: Path) -> str:
        return self._buckets.url(path)

    def is_file(self, path: Path) -> bool:
        return bool(self._buckets.info(path).is_file)

    def holds_anything(self, path: Path) -> bool:
        return bool(self._listing(path))

    exists = holds_anything  # a bucket has no empty folders

    def read_bytes(self, file: Path) -> bytes:
        """What `download` leaves out is read from the bucket."""
        content = None if file.exists() else self._get(file)
        return file.read_bytes() if content is None else content

    def read_end(self, file: Path, size: int) -> bytes:
        return self._buckets.get_end(self._last_parts.get(file, file), size)

    def find_runs(self, folder: Path) -> list[Path]:
        """One listing finds them, and only documents that have changed are downloaded."""
        listing = self._listing(folder)
        entries: dict[Path, set[str]] = collections.defaultdict(set)
        for file in listing:
            while file != folder and file.name not in entries[file.parent]:
                entries[file.parent].add(file.name)
                file = file.parent
        found = {place for place, names in entries.items() if looks_like_a_run(names)}
        runs = {place for place in found if found.isdisjoint(place.parents)}
        documents = [
            file
            for file in listing
            if file.suffix in (".json", ".yaml")
            for run in runs.intersection(file.parents[:3])
            if _DOCUMENT.fullmatch(str(file.relative_to(run)))
        ]
        current = self._copy(documents, listing)
        for run in runs:  # an earlier run of that name may have left files here
            for file in set(run.glob("*.*")) - current:
                if _DOCUMENT.fullmatch(file.name):
                    file.unlink(missing_ok=True)
            for trial in run.glob("trials/*"):
                if trial / "trial.json" not in current:
                    shutil.rmtree(trial, ignore_errors=True)
        later = sorted(file for file in listing if parts.first_of(file) != file)
        self._last_parts = {parts.first_of(part): part for part in later}
        return sorted(runs)

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        return in_parallel(function, items)

    def _get(self, file: Path) -> bytes | None:
        is_in_checkpoint = any(_CHECKPOINT.search(str(folder)) for folder in file.parents[:2])
        return self._buckets.get(file, may_be_replaced=not is_in_checkpoint)

    def upload(self, path: Path) -> None:
        if path.is_file():
            self._stored[path] = (0, path.stat().st_size)
        files = [path] if path.is_file() else [f for f in path.rglob("[!.]*") if f.is_file()]
        for group in _markers_last(files):
            list(in_parallel(lambda file: self._buckets.put(file, file.read_bytes()), group))

    def upload_appended(self, files: Sequence[Path]) -> None:
        def upload(file: Path) -> None:
            start, end = self._stored.get(file, (0, 0))
            start = end if end - start >= parts.FULL_BYTES else start
            with file.open("rb") as source:
                source.seek(start)
                content = source.read()
            self._buckets.put(parts.after(file, start), content)
            self._stored[file] = (start, start + len(content))

        grown = [file for file in files if file.stat().st_size > self._stored.get(file, (0, 0))[1]]
        list(in_parallel(upload, grown))

    def download(self, path: Path) -> None:
        """Make the working copy equal to the bucket, less arrays and half-uploaded checkpoints."""
        listing = self._listing(path)
        wanted = [f for f in listing if self._is_needed(f) and _is_complete(f, path, listing)]
        others, markers = _markers_last(sorted(wanted))
        current = self._copy(others + markers, listing)
        if self._role == "trial":
            self._stored |= {file: (0, file.stat().st_size) for file in current}
        for entry in sorted(path.rglob("*"), reverse=True):
            if entry not in current and not _LOCAL_ONLY.search(str(entry.relative_to(path))):
                with contextlib.suppress(OSError):  # a folder that still holds something
                    entry.rmdir() if entry.is_dir() else entry.unlink()

    def _copy(self, files: list[Path], listing: dict[Path, fs.FileInfo]) -> set[Path]:
        """Download those that have changed, in this order, and return all that still exist."""
        stale = [file for file in files if not _is_current(file, listing[file])]
        current = set(files)
        for file, content in zip(stale, in_parallel(self._get, stale), strict=True):
            if content is None:
                current.remove(file)  # a live trial has pruned it
            else:
                _save(file, content, listing[file])
        return current

    def download_appended(self, file: Path) -> None:
        part = parts.of(file)[-1]
        while True:
            content = None if _is_full(part) else self._buckets.get(part, may_be_replaced=False)
            if content is not None:
                _save(part, content)
            if not _is_full(part):
                return
            part = parts.after(part, part.stat().st_size)

    def remove(self, path: Path) -> None:
        kind = fs.FileType.Directory if path.is_dir() else self._buckets.info(path).type
        if kind == fs.FileType.File:
            self._buckets.delete(path)
        elif kind == fs.FileType.Directory:
            self._buckets.delete(path / _MARKER)
            self._buckets.delete_folder(path)
        self._stored.pop(path, None)
        super().remove(path)

    def prepare(self, run: Path) -> None:
        shutil.rmtree(run, ignore_errors=True)  # the working copy of an earlier run of that name

    def check_writable(self, run: Path) -> None:
        """To a listing, a bucket that is missing or read-only looks like an empty one."""
        self._buckets.put(run / ".probe", b"")
        self._buckets.delete(run / ".probe")

    @contextlib.contextmanager
    def lock(self, run: Path) -> Iterator[None]:
        run.mkdir(parents=True, exist_ok=True)
        with super().lock(run), Lease(self._buckets, run).held():
            yield

    def is_locked(self, run_or_trial: Path) -> bool:
        is_trial = run_or_trial.parent.name == "trials"
        return Lease(self._buckets, run_or_trial.parents[1] if is_trial else run_or_trial).is_held()

    def check_usable(self) -> None:
        self._buckets.retries.check()

    def _is_needed(self, file: Path) -> bool:
        if ".tfevents." in file.name:
            return self._role == "trial"  # which may have to replace them
        return not _READ_ON_DEMAND.search(str(file))

    def _listing(self, path: Path) -> dict[Path, fs.FileInfo]:
        """The file at `path`, or the files below it."""
        found = self._buckets.files(path, recursive=True)
        if not found and (single := self._buckets.info(path)).is_file:
            return {path: single}
        return {f: i for f, i in found.items() if not _LOCAL_ONLY.search(str(f.relative_to(path)))}


def _markers_last(files: list[Path]) -> tuple[list[Path], list[Path]]:
    return [f for f in files if f.name != _MARKER], [f for f in files if f.name == _MARKER]


def _save(file: Path, content: bytes, info: fs.FileInfo | None = None) -> None:
    with atomic.new_file(file) as draft:
        draft.write_bytes(content)
    if info and time.time() - info.mtime_ns / 1e9 > _SETTLED_S:
        os.utime(file, ns=(info.mtime_ns, info.mtime_ns))


def _is_current(file: Path, info: fs.FileInfo) -> bool:
    own = file.stat() if file.is_file() else None
    return own is not None and (own.st_size, own.st_mtime_ns) == (info.size, info.mtime_ns)


def _is_full(part: Path) -> bool:
    return part.exists() and part.stat().st_size >= parts.FULL_BYTES


def _is_complete(file: Path, top: Path, listing: dict[Path, fs.FileInfo]) -> bool:
    """False for the files of a checkpoint below `top` whose upload has not ended."""
    return all(
        folder / _MARKER in listing
        for folder in file.parents[:2]
        if folder.is_relative_to(top) and _CHECKPOINT.search(str(folder))
    )
