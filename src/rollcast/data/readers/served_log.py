"""Reads a copy of the folder that `serve --log` writes, by way of a table of its steps."""

import dataclasses
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from rollcast.data import served_log, served_steps
from rollcast.data.chunks import CHUNK_BYTES, Chunk
from rollcast.data.files import File
from rollcast.data.readers import parquet
from rollcast.data.served_log import DECISIONS, FEEDBACK, GAPS, SEGMENT
from rollcast.data.served_steps import NONE
from rollcast.data.writers import ParquetFile
from rollcast.errors import InputError
from rollcast.preprocessing.named_columns import COLUMNS
from rollcast.preprocessing.spaces import Array
from rollcast.preprocessing.spec import DEFAULT_POLICY
from rollcast.storage.formats import SERVED_LOG

_IDS = {
    "time": pa.int64(),
    **dict.fromkeys(("decision_id", "episode_id", "agent_id"), pa.string()),
    "t": pa.float64(),
}
_OF_FEEDBACK = {"reward": pa.float64(), "terminated": pa.bool_(), "truncated": pa.bool_()}


def read(file: File) -> Iterator[Chunk]:
    try:
        log = SERVED_LOG.read(file.path)
    except InputError as error:  # which names the copy
        raise InputError(str(error).replace(str(file.path), file.name)) from None
    lost = _Rows(file, GAPS).frame({"since": pa.int64(), "until": pa.int64()})
    gaps = [*lost.itertuples(index=False, name=None), *served_log.gaps_at(_position(file))]
    # Other files of the dataset may number their episodes from 0.
    first_episode, logged, kept = zlib.crc32(log["id"].encode()) << 30, 0, 0
    for policy_id, stated in log["policies"].items():
        decisions, feedback = (
            _Rows(file, served_log.series_of(kind, policy_id)) for kind in (DECISIONS, FEEDBACK)
        )
        if not len(decisions):
            continue
        joined = served_steps.join(
            decisions.frame(_IDS | {"prev_reward": pa.float64()}),
            feedback.frame(_IDS | _OF_FEEDBACK, present=("action", "next_obs")),
            gaps,
            file.settings.missing_reward,
            keeps_stretches=file.settings.horizon is not None,
        )
        _tell_of(joined, len(decisions), policy_id, file)
        steps = joined.steps.assign(episode=joined.steps.episode + first_episode)
        logged, kept = logged + len(decisions), kept + len(steps)
        if len(steps):
            path, count = file.path / "steps.parquet", decisions.rows_in(CHUNK_BYTES)
            with ParquetFile(path, {COLUMNS: {}} | stated) as target:
                for start in range(0, len(steps), count):
                    target.add(_table(steps[start : start + count], decisions, feedback, policy_id))
            for chunk in parquet.read(dataclasses.replace(file, path=path)):
                yield dataclasses.replace(chunk, is_under_way=True)
    if not kept:
        raise InputError(
            f"{file.name} has {logged:,} decisions, and no episode whose first step has a reward "
            "yet. Send rewards to /feedback, or set `data.missing_reward`."
            if logged
            else f"{file.name} has no decisions yet."
        )


def _table(steps: pd.DataFrame, decisions: "_Rows", feedback: "_Rows", policy_id: str) -> pa.Table:
    own, following = steps.decision.to_numpy(), steps.next.to_numpy()

    def first_of(*sources: tuple["_Rows", str, Array]) -> pa.Array:
        found = [rows.take(name, at) for rows, name, at in sources if len(rows)]
        return pc.coalesce(*found)

    answered = decisions.take("action", own)
    told = first_of(
        (feedback, "action", steps.action.to_numpy()), (decisions, "prev_action", following)
    )
    is_replaced = told.is_valid().to_numpy(zero_copy_only=False)
    pairs = (each.filter(is_replaced).to_pylist() for each in (told, answered))
    is_replaced[is_replaced] = [taken != given for taken, given in zip(*pairs, strict=True)]
    columns = {
        "episode_id": steps.episode.to_numpy(),
        "obs": decisions.take("obs", own),
        "action": pc.coalesce(told, answered),
        "action_prob": decisions.take("action_prob", np.where(is_replaced, NONE, own)),
        "next_obs": first_of(
            (decisions, "obs", following), (feedback, "next_obs", steps.next_obs.to_numpy())
        ),
        **{name: steps[name].to_numpy() for name in ("t", "reward", "terminated", "truncated")},
    }
    named = {} if policy_id == DEFAULT_POLICY else {"policy_id": [policy_id] * len(steps)}
    return pa.table(columns | named)


def _tell_of(joined: served_steps.Joined, total: int, policy_id: str, file: File) -> None:
    place = file.name + ("" if policy_id == DEFAULT_POLICY else f", policy `{policy_id}`")
    notices = {
        "unrewarded": f"of {total:,} decisions have no reward, and are left out. If no feedback "
        "means a reward of 0, set `data.missing_reward` to that.",
        "waiting": "episodes are waiting for the reward of their latest decision.",
        "cut_off": "decisions are left out, since an earlier step of their episode has no reward "
        "or may be missing from the log.",
        "unmatched": "pieces of feedback cannot be matched with a decision in the log.",
        "corrected": "decisions got rewards that differ. The last counts, or the last with a "
        "`decision_id` or a `t`.",
        "alone": "decisions have no `episode_id`, so each is an episode of one step.",
    }
    for name, text in notices.items():
        if count := getattr(joined, name):
            file.notify(f"{place} {name}", f"{place}: {count:,} {text}")


def _position(file: File) -> served_log.Position:
    return dict(json.loads((file.path / served_log.POSITION_FILE).read_bytes()))


class _Rows:
    """The rows of all series in a folder. They are unpacked to a file, and mapped into memory."""

    def __init__(self, file: File, folder: str) -> None:
        self._batches: list[pa.RecordBatch] = []
        parts = served_log.listed(fs.LocalFileSystem(), str(file.path), folder)
        position, size, schema = _position(file), 0, None
        for part in served_log.without_merged(parts):
            path, own = (
                file.path / part.path,
                dataclasses.replace(file, name=f"{file.name}/{part.path}"),
            )
            unpacked = str(path.with_suffix(".arrow"))
            with (
                own.parsing(pa.ArrowException, KeyError),
                pq.ParquetFile(path, page_checksum_verification=True) as content,
            ):
                file.check_expansion(size := size + parquet.unpacked_size(content.metadata))
                schema = schema or content.schema_arrow
                with pa.ipc.new_file(unpacked, schema) as target:
                    for group in range(content.num_row_groups):
                        table = content.read_row_group(group, use_threads=False)
                        target.write(table.filter(pc.field(SEGMENT) <= position[part.series]))
            self._batches += pa.ipc.open_file(pa.memory_map(unpacked)).read_all().to_batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def rows_in(self, size: int) -> int:
        return size * len(self) // sum(batch.nbytes for batch in self._batches) + 1

    def frame(self, kinds: dict[str, Any], present: Sequence[str] = ()) -> pd.DataFrame:
        """Return these columns, and for each in `present` whether its cell is filled."""
        columns = {
            name: pa.chunked_array([batch[name].cast(kind) for batch in self._batches], kind)
            for name, kind in kinds.items()
        }
        for name in present:
            filled = [batch[name].is_valid() for batch in self._batches]
            columns[f"has_{name}"] = pa.chunked_array(filled, pa.bool_())
        return pa.table(columns).to_pandas(
            types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get
        )

    def take(self, name: str, rows: Array) -> pa.Array:
        """Return a column's cells in these rows, and null for `NONE`.

        Arrow's own `take` would first join all batches in memory.
        """
        asked = np.unique(rows[rows != NONE])
        groups = np.split(asked, asked.searchsorted(self._starts[1:-1]))
        found = [
            batch[name].take(own - start)
            for batch, start, own in zip(self._batches, self._starts, groups, strict=False)
            if len(own)
        ]
        joined = pa.concat_arrays(found or [self._batches[0][name][:0]])
        return joined.take(pa.array(asked.searchsorted(rows), mask=rows == NONE))
