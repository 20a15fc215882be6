"""Reads the layout of D4RL, with one array for each column, for the HDF5 and NPZ readers."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from rollcast.data.chunks import CHUNK_BYTES, Chunk, rows_from
from rollcast.data.columns import ColumnRoles
from rollcast.data.files import File
from rollcast.errors import InputError


def chunks_of(arrays: Mapping[str, Any], file: File) -> Iterator[Chunk]:
    """Each array needs only a `shape`, a `dtype`, and to give consecutive slices in order."""
    roles = ColumnRoles.among([name for name, array in arrays.items() if array.shape], file)
    arrays = {name: arrays[name] for name in roles.names()}
    lengths = {name: array.shape[0] for name, array in arrays.items()}
    short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    if lengths[short] != lengths[long]:
        raise InputError(
            f"{file.name}, row {lengths[short] + 1}: `{short}` has {lengths[short]} rows, but "
            f"`{long}` has {lengths[long]}."
        )
    row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays.values())
    file.check_expansion(row_bytes * lengths[long])
    step = max(CHUNK_BYTES // max(row_bytes, 64), 1)
    for start in range(0, lengths[long], step):
        table = {name: array[start : start + step] for name, array in arrays.items()}
        table = {name: a.tolist() if a.dtype.kind == "O" else a for name, a in table.items()}
        yield from roles.chunks(table, rows_from(file.name, start), file, is_self_contained=True)
