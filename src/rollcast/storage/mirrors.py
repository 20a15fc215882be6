"""Runs on S3. Each process works in a local mirror, and says when to upload or download.

A mirror's path spells out its URL, so every function here leaves other paths alone. S3 has no
rename: a checkpoint counts once its JSON is there, which is uploaded last and deleted first.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rollcast.errors import InputError
from rollcast.storage import atomic, s3
from rollcast.storage.caches import cache_folder

Role = Literal["driver", "trial", "reader"]  # apart, so that none disturbs another's files
_URL = re.compile(r"([a-z][a-z0-9]+):/+(.*)")  # `Path` turns "//" into "/"
_MARKER, _ARRAYS = "checkpoint.json", ".safetensors"
_CHECKPOINT = re.compile(r"/trials/\d+/(checkpoints/\d+|inherited)$")
_LOCAL_ONLY = re.compile(r"(^|/)(\.|wandb/|upload\.json$)")
_SETTLED_S = 5.0  # S3's times are in whole seconds, so a file this new may change unnoticed


def is_url(location: object) -> bool:
    return bool(_URL.fullmatch(str(location)))


def local(location: str | os.PathLike[str], role: Role) -> Path:
    """A URL's mirror, or the path that is given."""
    match = _URL.fullmatch(os.fspath(location))
    if not match:
        return Path(location).expanduser()
    if match[1] != "s3" or not match[2] or ".." in match[2].split("/"):
        raise InputError(f"Cannot use {match[1]}://{match[2]}: give a folder or s3://BUCKET/NAME.")
    return cache_folder("runs") / role / match[2]


def opened(location: str | os.PathLike[str]) -> Path:
    """For reading: a mirror that is up to date, or the path that is given."""
    path = local(location, "reader")
    if is_url(location):
        download(path)
    return path


def shown(text: object) -> str:
    """`text`, with the URL in place of each mirror's path."""
    return re.sub(
        re.escape(str(cache_folder("runs"))) + "/(driver|trial|reader)/", "s3://", str(text)
    )


def is_mirror(path: Path) -> bool:
    return path.is_relative_to(cache_folder("runs"))


def holds_anything(path: Path) -> bool:
    return bool(_listing(path))


def check_writable(location: Path) -> None:
    """To a listing, a bucket that is missing or read-only looks like an empty one."""
    if is_url(location):
        with _remote(local(location, "driver")) as (filesystem, key):
            filesystem.open_output_stream(f"{key}/.probe", None).close()
            filesystem.delete_file(f"{key}/.probe")


def upload(path: Path) -> None:
    """A file, or all that a folder holds."""
    if not is_mirror(path):
        return
    files = [path] if path.is_file() else [f for f in path.rglob("[!.]*") if f.is_file()]
    for file in sorted(files, key=lambda file: file.name == _MARKER):
        with _remote(file) as (filesystem, key), filesystem.open_output_stream(key, None) as stream:
            stream.write(file.read_bytes())


def delete(path: Path) -> None:
    """From S3 only."""
    if is_mirror(path):
        for file in sorted(_listing(path), key=lambda file: file.name != _MARKER):
            with _remote(file) as (filesystem, key), contextlib.suppress(FileNotFoundError):
                filesystem.delete_file(key)


def download(path: Path, with_arrays: bool = False) -> None:
    """Make the mirror of a folder equal to S3. Arrays otherwise wait for `fetch`."""
    if not is_mirror(path):
        return
    listing = _listing(path)
    wanted = {file: info for file, info in listing.items() if _is_complete(file, path, listing)}
    for file in sorted(wanted, key=lambda file: file.name == _MARKER):
        info = wanted[file]
        own = file.stat() if file.is_file() else None
        if own and (own.st_size, own.st_mtime_ns) == (info.size, info.mtime_ns):
            continue
        if (file.suffix == _ARRAYS and not with_arrays) or not _copy(file):
            wanted.pop(file)
        elif time.time() - info.mtime_ns / 1e9 > _SETTLED_S:
            os.utime(file, ns=(info.mtime_ns, info.mtime_ns))
    for entry in sorted(path.rglob("*"), reverse=True):
        if entry not in wanted and not _LOCAL_ONLY.search(str(entry.relative_to(path))):
            with contextlib.suppress(OSError):  # a folder that still holds something
                entry.rmdir() if entry.is_dir() else entry.unlink()


def fetch(file: Path) -> None:
    if is_mirror(file) and not file.exists():
        _copy(file)


def read(file: Path) -> bytes | None:
    """What S3 holds now, if anything."""
    with (
        _remote(file) as (filesystem, key),
        contextlib.suppress(FileNotFoundError),
        filesystem.open_input_stream(key, None) as stream,
    ):
        return bytes(stream.read())
    return None


def modified_at(file: Path) -> float | None:
    with _remote(file) as (filesystem, key):
        info = filesystem.get_file_info(key)
        return float(info.mtime_ns / 1e9) if info.is_file else None


def _copy(file: Path) -> bool:
    if (content := read(file)) is None:
        return False  # a live trial has pruned it
    with atomic.new_file(file) as draft:
        draft.write_bytes(content)
    return True


def _is_complete(file: Path, top: Path, listing: dict[Path, Any]) -> bool:
    """False for the files of a checkpoint below `top` whose upload has not ended."""
    return all(
        folder / _MARKER in listing
        for folder in file.parents[:2]
        if folder.is_relative_to(top) and _CHECKPOINT.search(str(folder))
    )


def _listing(path: Path) -> dict[Path, Any]:
    from pyarrow import fs

    with _remote(path) as (filesystem, key):
        found = filesystem.get_file_info(fs.FileSelector(key, allow_not_found=True, recursive=True))
        if not found and (single := filesystem.get_file_info(key)).is_file:
            return {path: single}
    names = {info.path.removeprefix(f"{key}/"): info for info in found if info.is_file}
    return {
        path / name: info
        for name, info in names.items()
        if not _LOCAL_ONLY.search(name) and name[0] != "/"
    }


@contextlib.contextmanager
def _remote(path: Path) -> Iterator[tuple[Any, str]]:
    key = shown(path).removeprefix("s3://")
    try:
        yield s3.filesystem(key.partition("/")[0]), key
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot use s3://{key}: {str(error).rpartition('AWS Error ')[2]}"
        ) from None
