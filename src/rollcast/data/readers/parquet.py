"""Reads Parquet files, where each row is a step or one of RLlib's episode records."""

import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollcast.data.chunks import CHUNK_BYTES, Chunk, rows_from
from rollcast.data.columns import ColumnRoles
from rollcast.data.files import File
from rollcast.data.readers import rllib_episodes
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Space

METADATA_KEY = b"rollcast"  # under which `rollcast collect` stores the spaces and the version
FORMAT_VERSION = 1


def read(file: File) -> Iterator[Chunk]:
    with file.parsing(pa.ArrowException, KeyError, TypeError), _opened(file) as content:
        schema, metadata = content.schema_arrow, content.metadata
        size = unpacked_size(metadata)
        file.check_expansion(size)
        # Arrow takes several times a batch's size to decode it.
        rows = min(max(CHUNK_BYTES // 4 * metadata.num_rows // max(size, 1), 1), 1 << 16)
        is_episodes = schema.names == [rllib_episodes.COLUMN]
        partitions = {k: v for k, v in _partitions(file).items() if k not in schema.names}
        roles = None if is_episodes else ColumnRoles.among([*schema.names, *partitions], file)
        names = [name for name in roles.names() if name not in partitions] if roles else None
        stated = _stated_spaces(schema, file)
        start = 0
        for batch in content.iter_batches(rows, columns=names, use_threads=False):
            locate = rows_from(file.name, start)
            start += len(batch)
            if roles:
                table = {name: _cells(batch.column(name)) for name in names or ()}
                table |= {name: [value] * len(batch) for name, value in partitions.items()}
                yield from roles.chunks(table, locate, file, spaces=stated)
                continue
            for index, record in enumerate(batch.column(0).to_pylist()):
                yield rllib_episodes.chunk_of(record, locate(index), file)
        if start < metadata.num_rows:  # Arrow stops without a word where a row group says to
            raise InputError(
                f"{file.name} is damaged: it says that it has {metadata.num_rows:,} rows, but only "
                f"{start:,} can be read."
            )


def _partitions(file: File) -> dict[str, str]:
    """Return the columns that Hive partitioning keeps in folder names, like `policy_id=left`."""
    pairs = (folder.partition("=") for folder in file.name.split("/")[:-1])
    return {key: urllib.parse.unquote(value) for key, equals, value in pairs if equals}


def _opened(file: File) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )


def unpacked_size(metadata: pq.FileMetaData) -> int:
    """Estimate the size in memory. Run-length encoding hides it, so values are counted too."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = (group.column(index) for group in groups for index in range(group.num_columns))
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def _stated_spaces(schema: pa.Schema, file: File) -> tuple[Space, Space] | None:
    if METADATA_KEY not in (schema.metadata or {}):
        return None
    stated = json.loads(schema.metadata[METADATA_KEY])
    if stated["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{file.name} has format version {stated['format_version']}, which is newer than this "
            f"Rollcast reads ({FORMAT_VERSION}). Upgrade Rollcast."
        )
    return spaces.build(stated["observation_space"]), spaces.build(stated["action_space"])


def _cells(column: pa.Array) -> Any:
    """Convert a column to a NumPy array if it is rectangular, and otherwise to a slower list."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    kind = column.type
    if column.null_count:
        return column.to_pylist()
    if pa.types.is_struct(kind):
        parts = zip(kind, column.flatten(), strict=True)
        return {field.name: _cells(part) for field, part in parts}
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return column.to_numpy(zero_copy_only=False)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        widths = pc.list_value_length(column).to_numpy()
        inner = _cells(column.flatten())
        if isinstance(inner, np.ndarray) and len(widths) and (widths == widths[0]).all():
            return inner.reshape(len(widths), widths[0], *inner.shape[1:])
    return column.to_pylist()
