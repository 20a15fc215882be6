"""The folder that `serve --log` writes, and how to list it while servers change it.

A series is a folder of Parquet files that one process appends to. Each write is a numbered segment,
and a file is named for the segments that it holds. Files are never changed: several are merged into
a new one before they are removed, so a file whose segments are also in a longer one is ignored.
"""

import contextlib
import json
import re
import shutil
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pyarrow import fs

from rollcast.errors import InputError
from rollcast.storage.formats import SERVED_LOG

DECISIONS, FEEDBACK, GAPS, WRITERS = "decisions", "feedback", "gaps", "writers"
SEGMENT = "segment"  # the column that says which write a row came with
POSITION_FILE = "position.json"  # in a reader's copy of the folder
_PART = re.compile(r"([0-9]+)-([0-9]+)\.parquet")
_NOTE = re.compile(rb"([0-9]{20}) ([0-9]{20})\n")
_COPY_ATTEMPTS = 20

Gap = tuple[int, int]
"""A time in which requests may be missing from the log, in microseconds since 1970."""
Position = dict[str, int]
"""The last segment of each series, and the two ends of each writer's `Gap`, if it is busy."""


class Part(NamedTuple):
    series: str
    first: int
    last: int
    size: int = 0

    @property
    def path(self) -> str:
        return f"{self.series}/{self.first:010}-{self.last:010}.parquet"


def series_of(kind: str, policy_id: str) -> str:
    """Return the folder that has a policy's decisions or feedback, in a series for each writer."""
    return f"{kind}/policy_id={urllib.parse.quote(policy_id, safe='')}"


def note_of(gap: Gap | None) -> bytes:
    """A writer's note of what it may not have written yet. Its size never changes."""
    return b"%020d %020d\n" % (gap or (0, 0))


def gap_in(note: bytes) -> Gap | None:
    match = _NOTE.fullmatch(note)
    return (int(match[1]), int(match[2])) if match and int(match[1]) else None


def listed(filesystem: fs.FileSystem, folder: str, below: str = "") -> list[Part]:
    selector = fs.FileSelector(f"{folder}/{below}".rstrip("/"), True, recursive=True)
    return [
        Part(info.path[len(folder) + 1 :].rpartition("/")[0], *map(int, match.groups()), info.size)  # type: ignore[call-arg]
        for info in filesystem.get_file_info(selector)
        if info.is_file and (match := _PART.fullmatch(info.base_name))
    ]


def without_merged(parts: Iterable[Part]) -> list[Part]:
    """Return, in order, the files that hold each segment once."""
    kept: list[Part] = []
    for part in sorted(parts, key=lambda part: (part.series, part.first, -part.last)):
        if not (kept and kept[-1].series == part.series and part.last <= kept[-1].last):
            kept.append(part)
    return kept


def parts_up_to(filesystem: fs.FileSystem, folder: str, position: Position | None) -> list[Part]:
    # A listing can miss both sides of a merge that happens during it. The next one has the result.
    parts = without_merged([*listed(filesystem, folder), *listed(filesystem, folder)])
    return [p for p in parts if position is None or p.first <= position.get(p.series, 0)]


def current_position(filesystem: fs.FileSystem, folder: str) -> Position:
    position: Position = {}
    for info in filesystem.get_file_info(fs.FileSelector(f"{folder}/{WRITERS}", True)):
        if info.is_file and (gap := gap_in(_content(filesystem, info.path))):
            name = f"{WRITERS}/{info.base_name}"
            position |= {f"{name}/since": gap[0], f"{name}/until": gap[1]}
    position |= {part.series: part.last for part in parts_up_to(filesystem, folder, None)}
    return dict(sorted(position.items()))


def gaps_at(position: Position) -> list[Gap]:
    names = (key.removesuffix("since") for key in position if key.endswith("/since"))
    return [(position[f"{name}since"], position.get(f"{name}until", 0)) for name in names]


def id_of(filesystem: fs.FileSystem, folder: str) -> str:
    """The reader checks the rest of the file, so a damaged one only has no id."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(_content(filesystem, f"{folder}/{SERVED_LOG.file}"))["id"])
    return ""


def copy(filesystem: fs.FileSystem, folder: str, position: Position, target: Path) -> None:
    """Copy the files that hold the segments up to `position`, which servers may be merging."""
    (target / SERVED_LOG.file).write_bytes(_content(filesystem, f"{folder}/{SERVED_LOG.file}"))
    (target / POSITION_FILE).write_text(json.dumps(position))
    copied = set[str]()
    for _ in range(_COPY_ATTEMPTS):
        with contextlib.suppress(FileNotFoundError):
            # The smallest first, since they are merged soonest.
            for part in sorted(parts_up_to(filesystem, folder, position), key=lambda p: p.size):
                if part.path not in copied and ".." not in part.series.split("/"):
                    (target / part.series).mkdir(parents=True, exist_ok=True)
                    with (
                        filesystem.open_input_file(f"{folder}/{part.path}") as source,
                        (target / part.path).open("wb") as file,
                    ):
                        shutil.copyfileobj(source, file, 32 << 20)
                    copied.add(part.path)
            return
    raise InputError(f"{folder} changed again and again while it was being read.")


def _content(filesystem: fs.FileSystem, path: str) -> bytes:
    with filesystem.open_input_file(path) as stream:
        return bytes(stream.read())
