"""One module for each dataset format, whose `read` takes a `File` and yields `Chunk`s."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from rollcast.data import files
from rollcast.data.chunks import Chunk
from rollcast.data.files import File
from rollcast.errors import InputError

# Imported on demand, since h5py and minari are slow to load.
_MODULES = {
    "minari": "minari_datasets",
    "hdf5": "hdf5",
    "npz": "npz",
    "json": "rllib_json",
    "parquet": "parquet",
    "csv": "csv_tables",
    "served_log": "served_log",
}
_MAX_ARCHIVE_DEPTH = 2


def read(file: File, scratch: Path, depth: int = 0) -> Iterator[tuple[str, str, Chunk]]:
    """Yield each chunk with the name and the format of its file, which may be in an archive."""
    kind = files.detect_format(file)
    if kind not in _MODULES:
        if depth == _MAX_ARCHIVE_DEPTH:
            raise InputError(f"{file.name} is an archive inside two others. Unpack it first.")
        for member in files.members(file, kind, scratch):
            yield from read(member, scratch, depth + 1)
        return
    if file.settings.format not in (None, kind):
        raise InputError(f"{file.name} is {kind}, but `format` says {file.settings.format}.")
    rows = 0
    for chunk in importlib.import_module(f"{__name__}.{_MODULES[kind]}").read(file):
        if len(chunk):
            rows += len(chunk)
            yield file.name, kind, chunk
    if not rows:
        raise InputError(f"{file.name} is empty: it holds no steps.")
