"""Reads Parquet files, where each row is a step or one of RLlib's episode records."""

import dataclasses
import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollcast.data import rllib_arrays
from rollcast.data.categories import Texts
from rollcast.data.chunks import CHUNK_BYTES, Chunk, rows_from
from rollcast.data.column_names import is_among
from rollcast.data.columns import ColumnRoles
from rollcast.data.dates import looks_like_date
from rollcast.data.files import File
from rollcast.data.readers import rllib_episodes
from rollcast.data.writers import FORMAT_VERSION, METADATA_KEY
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.named_columns import COLUMNS, Field, as_text
from rollcast.preprocessing.spaces import Space


def read(file: File) -> Iterator[Chunk]:
    with file.parsing(pa.ArrowException, KeyError, TypeError), _opened(file) as content:
        schema, metadata = content.schema_arrow, content.metadata
        size = unpacked_size(metadata)
        file.check_expansion(size)
        # Arrow takes several times a batch's size to decode it.
        rows = min(max(CHUNK_BYTES // 4 * metadata.num_rows // max(size, 1), 1), 1 << 16)
        is_episodes = schema.names == [rllib_episodes.COLUMN]
        partitions = {k: v for k, v in _partitions(file).items() if k not in schema.names}
        stated = _stated_spaces(schema, file)
        roles = None if is_episodes else _roles(schema, partitions, file)
        read = [name for name in roles.names() if name not in partitions] if roles else []
        # The name of a struct's field is that of the struct, a point, and its own.
        paths = {n: [n] if n in schema.names else n.split(".", 1) for n in read}
        names = list(dict.fromkeys(path[0] for path in paths.values())) if roles else None
        start = 0
        for batch in content.iter_batches(rows, columns=names, use_threads=False):
            locate = rows_from(file.name, start)
            start += len(batch)
            if roles:
                table, zeros = {}, np.zeros(len(batch), np.intp)
                for name, (top, *field) in paths.items():
                    column = pc.struct_field(batch[top], field) if field else batch[top]
                    table[name] = (_times if name in roles.names("t") else _cells)(column)
                table |= {name: Texts([value], zeros) for name, value in partitions.items()}
                yield from roles.chunks(table, locate, file, spaces=stated)
                continue
            for index, record in enumerate(batch.column(0).to_pylist()):
                yield rllib_episodes.chunk_of(record, locate(index), file)
        if start < metadata.num_rows:  # Arrow stops without a word where a row group says to
            raise InputError(
                f"{file.name} is damaged: it says that it has {metadata.num_rows:,} rows, but only "
                f"{start:,} can be read."
            )


def _roles(schema: pa.Schema, partitions: dict[str, str], file: File) -> ColumnRoles:
    """A served log states its named columns, and `obs` and `action` are structs of any such.

    `data.columns` may then still describe the logs that the policy learned from.
    """
    names = [*schema.names, *partitions]
    stated = json.loads((schema.metadata or {}).get(METADATA_KEY, "{}")).get(COLUMNS)
    if stated is None:
        return ColumnRoles.among(names, file)
    given: dict[str, Any] = {
        role: named if not named or (isinstance(named, str) and is_among(named, names)) else None
        for role, named in file.settings.columns
    }
    aliases: dict[str, str] = {}
    for role, described in stated.items():
        fields = [Field(**each) for each in described]
        for field in fields:
            if field.categories:
                file.categories.state(field.column(role), field.categories)
        if not pa.types.is_struct(schema.field(role).type) or fields[0].is_key:
            continue
        own, named = [field.name for field in fields], getattr(file.settings.columns, role)
        chosen = named if isinstance(named, list) else [named or ""]
        chosen = chosen if all(is_among(name, own) for name in chosen) else own
        chosen = [next(name for name in own if is_among(name, [each])) for each in chosen]
        has_next = role == "obs" and "next_obs" in names and given["next_obs"] is not False
        for struct in (role, "next_obs") if has_next else (role,):
            given[struct] = [f"{struct}.{name}" for name in chosen]
            names += given[struct]
        aliases |= dict(zip(given[role], chosen, strict=True))
    settings = file.settings.replace(columns=file.settings.columns.replace(**given))
    return ColumnRoles(
        ColumnRoles.among(names, dataclasses.replace(file, settings=settings)).parts, aliases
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


def _times(column: pa.Array) -> Any:
    """Dates stay in Arrow, where they are parsed."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    is_date = any(map(looks_like_date, column[:3].to_pylist())) if _is_text(column) else False
    return column if is_date or pa.types.is_temporal(column.type) else _cells(column)


def _is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def _cells(column: pa.Array) -> Any:
    """Convert a column to a NumPy array if it is rectangular, and otherwise to a slower list."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    kind = column.type
    if _is_text(column) and len(column) and not rllib_arrays.is_packed(column[0].as_py()):
        encoded = column.dictionary_encode(null_encoding="encode")
        return Texts(list(map(as_text, encoded.dictionary.to_pylist())), encoded.indices.to_numpy())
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
