"""Segments: the parts of a replay buffer, each in a file that is named by its checksum.

A segment never changes, so a trial's checkpoints share them, and a save writes only the new ones.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollcast.errors import InputError
from rollcast.storage import atomic
from rollcast.storage.locations import Location

FOLDER = "replay"


class Segments(Mapping[str, NDArray[Any]]):
    """Maps checksums to bytes, and fetches those only when they are asked for."""

    def __init__(self, checksums: Iterable[str], fetch: Callable[[str], NDArray[Any]]) -> None:
        self._checksums, self._fetch = dict.fromkeys(checksums), fetch

    def __getitem__(self, sha256: str) -> NDArray[Any]:
        if sha256 not in self._checksums:
            raise KeyError(sha256)
        return self._fetch(sha256)

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)


def stored_in(holder: Location, checksums: Iterable[str]) -> Segments:
    """`holder` is the checkpoint or the trial that has the folder of segments."""

    def read(sha256: str) -> NDArray[Any]:
        file = holder / _name(sha256)
        try:
            content = file.read_bytes()
            if hashlib.sha256(content).hexdigest() != sha256:
                raise InputError(f"{file} is truncated or damaged: its checksum does not match.")
        except InputError as error:
            raise InputError(
                f"{error} It is part of the replay buffer, which a trial's checkpoints share. To "
                "go on with an empty buffer, set `store_buffer_in_checkpoints` to false."
            ) from None
        return np.frombuffer(content, np.uint8)

    return Segments(checksums, read)


def add(segments: Mapping[str, NDArray[Any]], trial: Location, stored: Container[str]) -> None:
    """Write those that are not `stored` yet to the trial's folder."""
    for sha256 in segments:
        if sha256 not in stored:
            file = trial.path / _name(sha256)
            with atomic.new_file(file) as draft:
                draft.write_bytes(segments[sha256].data)
            trial.store.upload(file)


def files_in(trial: Location) -> set[str]:
    """Return the checksums of the segments that this machine has of the trial."""
    return {file.stem for file in trial.path.glob(f"{FOLDER}/{'[0-9a-f]' * 64}.safetensors")}


def remove(checksums: Iterable[str], trial: Location) -> None:
    for sha256 in checksums:
        (trial / _name(sha256)).remove()


def write_beside(segments: Mapping[str, NDArray[Any]], draft: Path, earlier: Path) -> None:
    """Write them into a new checkpoint. Those of the `earlier` one that it replaces are linked."""
    for sha256 in segments:
        file = draft / _name(sha256)
        file.parent.mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            file.hardlink_to(earlier / _name(sha256))
        if not file.exists():
            atomic.write_synced(file, segments[sha256].tobytes())


def _name(sha256: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", str(sha256)):
        raise InputError(f"The checkpoint is damaged: it names the segment {sha256!r}.")
    return f"{FOLDER}/{sha256}.safetensors"
