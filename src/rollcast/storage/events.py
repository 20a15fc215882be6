"""A trial's metrics as TensorBoard events, on an env-step axis."""

import functools
import itertools
import struct
import time
from array import array
from collections.abc import Iterable
from pathlib import Path

import google_crc32c
import numpy as np
from numpy.typing import NDArray
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from rollcast.metrics import ENV_STEPS
from rollcast.storage.history import Row


class EventFile:
    """It is open only while it is written, since one process may train a thousand trials."""

    def __init__(self, folder: Path, iteration: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{iteration:06d}"
        self._path.write_bytes(_record(Event(file_version="brain.Event:2").SerializeToString()))

    def extend(self, rows: Iterable[Row]) -> None:
        with self._path.open("ab") as file:
            for shape, alike in itertools.groupby(rows, _shape):
                file.write(_records(list(alike), *_layout(*shape)))


def _shape(row: Row) -> tuple[tuple[str, ...], tuple[type, ...]]:
    return tuple(row), tuple(map(type, row.values()))


def _records(
    rows: list[Row], template: NDArray[np.uint8], places: NDArray[np.intp], tags: list[str]
) -> bytes:
    numbers = array("f", [row[tag] for row in rows for tag in tags])
    summaries = np.tile(template, (len(rows), 1))
    summaries[:, places] = np.frombuffer(numbers, np.uint8).reshape(len(rows), -1)
    heads = (Event(wall_time=row["timestamp"], step=row[ENV_STEPS]) for row in rows)
    pairs = zip(heads, summaries, strict=True)  # two encoded messages in a row are read as one
    return b"".join([_record(head.SerializeToString() + own.tobytes()) for head, own in pairs])


@functools.lru_cache(256)
def _layout(
    keys: tuple[str, ...], kinds: tuple[type, ...]
) -> tuple[NDArray[np.uint8], NDArray[np.intp], list[str]]:
    """Return an encoded summary, the places of its numbers' bytes, and their tags.

    Filling those in is ten times as fast as building a message for each number.
    """
    numbers = (key for key, kind in zip(keys, kinds, strict=True) if issubclass(kind, int | float))
    tags = [key for key in numbers if key != "timestamp"]
    values = [Summary.Value(tag=tag, simple_value=0) for tag in tags]  # each ends with its number
    encoded = Event(summary=Summary(value=values)).SerializeToString()
    ends = np.cumsum([Summary(value=[value]).ByteSize() for value in values])
    places = (ends + len(encoded) - ends[-1])[:, None] + np.arange(-4, 0)
    return np.frombuffer(encoded, np.uint8), places.ravel(), tags


def _record(content: bytes) -> bytes:
    """Frame it as a TFRecord."""
    return _header(len(content)) + content + _checksum(content)


@functools.lru_cache(256)
def _header(length: int) -> bytes:
    encoded = struct.pack("<Q", length)
    return encoded + _checksum(encoded)


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
