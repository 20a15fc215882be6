"""Writes recorded episodes atomically, as a Minari dataset or a Parquet file."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rollcast.data.chunks import CHUNK_BYTES
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.spaces import Array, Space
from rollcast.storage import atomic
from rollcast.storage.locations import is_url

METADATA_KEY = b"rollcast"  # under which a Parquet file states its spaces and its version
FORMAT_VERSION = 1


class Recording(NamedTuple):
    observations: Any
    """An array, or a dict or tuple of them, with one row more than there are steps."""
    actions: Any
    rewards: Array
    is_terminated: bool
    action_probs: Array | None = None
    """How likely each action was to be taken, or NaN where that is unknown."""

    def flags(self) -> tuple[Array, Array]:
        """Return the `terminated` and the `truncated` flag of each step."""
        is_last = np.arange(len(self.rewards)) == len(self.rewards) - 1
        return is_last & self.is_terminated, is_last & (not self.is_terminated)


class AgentRecording(NamedTuple):
    episode: int
    agent_id: str
    policy_id: str
    steps: Recording


def write(
    out: Path, episodes: Iterable[Recording], observations: Space, actions: Space, origin: str
) -> None:
    """Parquet if the name ends in .parquet. `origin` says in words who played where."""
    if _check_new(out):
        with (
            atomic.new_file(out) as draft,
            ParquetFile(draft, _stated(observations, actions, origin)) as file,
        ):
            for index, episode in enumerate(episodes):
                file.add(_table(index, episode))
    else:
        _write_minari(out, episodes, observations, actions, origin)


def write_agents(
    out: Path,
    episodes: Iterable[AgentRecording],
    spaces_by_policy: Mapping[str, tuple[Space, Space]],
    origin: str,
) -> None:
    """Write Parquet, since Minari has no agents.

    A file has one pair of spaces. So unless `out` ends in .parquet and all policies have the same
    spaces, it becomes a folder with a file for each policy.
    """
    first, *others = spaces_by_policy.values()
    with contextlib.ExitStack() as stack:
        if _check_new(out) and all(pair == first for pair in others):
            file = ParquetFile(stack.enter_context(atomic.new_file(out)), _stated(*first, origin))
            files = dict.fromkeys(spaces_by_policy, stack.enter_context(file))
        else:
            folder = stack.enter_context(atomic.new_folder(out, ""))
            files = {
                name: stack.enter_context(
                    ParquetFile(folder / f"{name}.parquet", _stated(*pair, origin))
                )
                for name, pair in spaces_by_policy.items()
            }
        for index, agent_id, policy_id, steps in episodes:
            files[policy_id].add(_table(index, steps, agent_id=agent_id, policy_id=policy_id))


def _check_new(out: Path) -> bool:
    """Refuse a place that cannot be written, and return whether its name says Parquet."""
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
    return is_parquet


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
            (terminated, truncated), probs = episode.flags(), episode.action_probs
            buffer = EpisodeBuffer(
                id=index,
                observations=episode.observations,
                actions=episode.actions,
                rewards=episode.rewards.tolist(),
                terminations=terminated.tolist(),
                truncations=truncated.tolist(),
                # Minari's first info is the reset's.
                infos=None if probs is None else {"action_prob": np.append(np.nan, probs)},
            )
            storage.update_episodes([buffer])
        storage.update_metadata(
            {
                "dataset_id": name if re.search(r".-v\d+$", name) else f"{name}-v0",
                "minari_version": minari.__version__,
                "description": origin,
            }
        )


def _stated(observations: Space, actions: Space, origin: str) -> dict[str, Any]:
    return {
        "observation_space": spaces.describe(observations),
        "action_space": spaces.describe(actions),
        "description": origin,
    }


class ParquetFile:
    """Joins the tables that are added into row groups. With none, no file is written."""

    def __init__(self, path: Path, stated: Mapping[str, Any] | None = None, **options: Any) -> None:
        """`stated` describes the spaces of a table of steps. `options` are for Arrow's writer."""
        self._options = options | {"write_page_checksum": True}
        versioned = {"format_version": FORMAT_VERSION, **(stated or {})}
        self._path, self._metadata = path, {METADATA_KEY: json.dumps(versioned)} if stated else {}
        self._writer: Any = None
        self._pending: list[Any] = []
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def add(self, table: Any) -> None:
        import pyarrow.parquet as pq

        if self._writer is None:
            schema = table.schema.with_metadata(self._metadata)
            self._writer = pq.ParquetWriter(self._path, schema, **self._options)
        if self._size > CHUNK_BYTES:
            self._flush()
        self._pending.append(table)
        self._size += table.nbytes

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            with self._writer:
                self._flush()

    def _flush(self) -> None:
        import pyarrow as pa

        self._writer.write_table(pa.concat_tables(self._pending))
        self._pending, self._size = [], 0


def arrow_column(values: Any, rows: slice = slice(None)) -> Any:
    """Turn an array, or a dict or tuple of them, into a column of lists or structs."""
    import pyarrow as pa

    if isinstance(values, dict | tuple):
        parts = values if isinstance(values, dict) else dict(enumerate(values))
        arrays = [arrow_column(part, rows) for part in parts.values()]
        return pa.StructArray.from_arrays(arrays, list(map(str, parts)))
    array = pa.array(values[rows].ravel(), pa.string() if values.dtype == object else None)
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _table(index: int, episode: Recording, **ids: str) -> Any:
    import pyarrow as pa

    (terminated, truncated), probs = episode.flags(), episode.action_probs
    return pa.table(
        {
            "episode_id": np.full(len(terminated), index),
            **{name: [value] * len(terminated) for name, value in ids.items()},
            "t": np.arange(len(terminated)),
            "obs": arrow_column(episode.observations, slice(None, -1)),
            "action": arrow_column(episode.actions),
            **({} if probs is None else {"action_prob": pa.array(probs, from_pandas=True)}),
            "reward": episode.rewards,
            "next_obs": arrow_column(episode.observations, slice(1, None)),
            "terminated": terminated,
            "truncated": truncated,
        }
    )
