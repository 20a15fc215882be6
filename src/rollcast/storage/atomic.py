"""Atomic writes: after a crash, a file or a folder is either as it was or complete."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_UNFINISHED = ".unfinished-"


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: str) -> None:
    draft = _draft_name(path)
    try:
        write_synced(draft, content.encode(errors="replace"))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a hidden name, whose file takes the name `path` once the block has written it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_name(path)
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)


@contextlib.contextmanager
def new_folder(path: Path, last_file: str) -> Iterator[Path]:
    """Yield a hidden folder that takes the name `path` once the block has filled it.

    An existing `path` that is empty keeps its identity, since it may be a mount or somebody's
    working directory. The content moves into it, and `last_file` marks it as complete.
    """
    in_place = path.is_dir() and not any(path.iterdir())
    draft = _draft_name(path / "content" if in_place else path)
    draft.mkdir(parents=True)
    try:
        yield draft
        _sync(draft)
        if in_place:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == last_file):
                entry.rename(path / entry.name)
        elif path.exists():
            old = path.rename(path.with_name(f"{path.name}.replaced-{secrets.token_hex(4)}"))
            draft.rename(path)
            remove_folder(old)
        else:
            draft.rename(path)
        _sync(draft.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename first, so that no half-deleted folder ever has a real name."""
    shutil.rmtree(path.rename(_draft_name(path)))


def remove_unfinished(folder: Path) -> None:
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def _draft_name(path: Path) -> Path:
    return path.with_name(f"{_UNFINISHED}{secrets.token_hex(4)}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
