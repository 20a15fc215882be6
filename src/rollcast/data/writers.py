"""Writes recorded episodes atomically, as a Minari dataset or a Parquet file."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Array, Space
from rollcast.storage import atomic
from rollcast.storage.locations import is_url


class Recording(NamedTuple):
    observations: Any
    """An array, or a dict or tuple of them, with one row more than there are steps."""
    actions: Any
    rewards: Array
    is_terminated: bool

    def flags(self) -> tuple[Array, Array]:
        """Return the `terminated` and the `truncated` flag of each step."""
        is_last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        return is_last & self.is_terminated, is_last & (not self.is_terminated)


def write(
    out: Path, episodes: Iterable[Recording], observations: Space, actions: Space, origin: str
) -> None:
    """Parquet if the name ends in .parquet. `origin` says in words who played where."""
    if is_url(out):
        raise InputError("--out is a URL, but a dataset is written to a local or mounted folder.")
    is_parquet = out.suffix.lower() == ".parquet"
    if out.suffix.lower() in (".csv", ".json", ".h5", ".hdf5", ".npz", ".zip"):
        raise InputError(
            f"Cannot write {out.suffix}. Name a .parquet file, or a folder for Minari."
        )
    if out.exists() and (is_parquet or not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Choose another --out.")
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot create {out}: {nearest} is not a writable folder.")
    write_format = _write_parquet if is_parquet else _write_minari
    write_format(out, episodes, observations, actions, origin)


def _write_minari(
    out: Path, episodes: Iterable[Recording], observations: Space, actions: Space, origin: str
) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    name = re.sub(r"[^-\w]", "_", out.absolute().name, flags=re.ASCII)
    with atomic.new_folder(out, "data") as draft:
        storage = MinariStorage.new(
            draft.absolute() / "data", observations, actions, jpeg_encoding=False
        )
        for index, episode in enumerate(episodes):
            terminated, truncated = episode.flags()
            buffer = EpisodeBuffer(
                id=index,
                observations=episode.observations,
                actions=episode.actions,
                rewards=episode.rewards.tolist(),
                terminations=terminated.tolist(),
                truncations=truncated.tolist(),
            )
            storage.update_episodes([buffer])
        storage.update_metadata(
            {
                "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "description": origin,
            }
        )


def _write_parquet(
    out: Path, episodes: Iterable[Recording], observations: Space, actions: Space, origin: str
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from rollcast.data.readers.parquet import FORMAT_VERSION, METADATA_KEY

    stated = {
        "format_version": FORMAT_VERSION,
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "description": origin,
    }
    tables = (_table(index, episode) for index, episode in enumerate(episodes))
    with atomic.new_file(out) as draft:
        pending = [next(tables)]
        schema = pending[0].schema.with_metadata({METADATA_KEY: json.dumps(stated)})
        with pq.ParquetWriter(draft, schema, write_page_checksum=True) as writer:
            size = 0
            for table in tables:
                if size > CHUNK_BYTES:
                    writer.write_table(pa.concat_tables(pending))
                    pending, size = [], 0
                pending.append(table)
                size += table.nbytes
            writer.write_table(pa.concat_tables(pending))


def _table(index: int, episode: Recording) -> Any:
    import pyarrow as pa

    def column(values: Any, rows: slice = slice(None)) -> Any:
        if isinstance(values, dict | tuple):
            parts = values if isinstance(values, dict) else dict(enumerate(values))
            arrays = [column(part, rows) for part in parts.values()]
            return pa.StructArray.from_arrays(arrays, list(map(str, parts)))
        array = pa.array(values[rows].ravel())
        for size in reversed(values.shape[1:]):
            array = pa.FixedSizeListArray.from_arrays(array, size)
        return array

    terminated, truncated = episode.flags()
    return pa.table(
        {
            "episode_id": np.full(len(terminated), index),
            "t": np.arange(len(terminated)),
            "obs": column(episode.observations, slice(None, -1)),
            "action": column(episode.actions),
            "reward": episode.rewards,
            "next_obs": column(episode.observations, slice(1, None)),
            "terminated": terminated,
            "truncated": truncated,
        }
    )
