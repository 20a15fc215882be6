"""Builds a dataset's cache and its statistics, in one pass over the files."""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.data import readers
from rollcast.data.assembly import EpisodeAssembler
from rollcast.data.chunks import CHUNK_BYTES, Chunk, Leaves
from rollcast.data.episodes import (
    FINAL_OBSERVATIONS,
    ColumnFiles,
    Layout,
    Steps,
    Summary,
    describe_shapes,
)
from rollcast.data.extremes import Extremes
from rollcast.data.files import File
from rollcast.data.sources import Source
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import DataSettings

_PLACES = "places"  # a temporary file with each row's episode and step, for sorting the rows
_PLACE_TYPE: np.dtype[Any] = np.dtype((np.int64, (2,)))
_MAX_POLICIES = 128


def index(sources: Sequence[Source], settings: DataSettings, folder: Path) -> dict[str, Any]:
    """Write each policy's columns to a numbered folder, and return what was found."""
    writers: dict[str, _PolicyWriter] = {}
    formats: dict[str, None] = {}
    notices: dict[str, str] = {}

    def notify(topic: str, notice: str) -> None:
        notices.setdefault(topic, notice)

    with contextlib.ExitStack() as opened:
        for source in sources:
            with source.local(folder) as path:
                file = File(path, source.name, settings, source.size, notify)
                for name, kind, chunk in readers.read(file, folder):
                    if chunk.policy_id not in writers:
                        _check_policy_count(len(writers) + 1, chunk)
                        writer = _PolicyWriter(folder / str(len(writers)), chunk, settings, notify)
                        writers[chunk.policy_id] = opened.enter_context(contextlib.closing(writer))
                    writers[chunk.policy_id].add(chunk, name)
                    formats[kind] = None
    policies = {name: dataclasses.asdict(writer.finish()) for name, writer in writers.items()}
    return {"policies": policies, "formats": list(formats), "notices": list(notices.values())}


def _check_policy_count(count: int, chunk: Chunk) -> None:
    if count > _MAX_POLICIES:
        raise InputError(
            f"{chunk.locate(0)}: there are over {_MAX_POLICIES} policy ids. To train one policy "
            "on all rows, set `data.columns.policy_id` to false."
        )


class _PolicyWriter:
    def __init__(
        self, folder: Path, first: Chunk, settings: DataSettings, notify: Callable[[str, str], None]
    ) -> None:
        self._layout = Layout.of(first)
        self._types = self._layout.row_types()
        self._folder = folder
        self._first_place = first.locate(0)
        self._spaces = first.spaces
        self._extremes = [Extremes.empty(kind.shape[0]) for kind in self._types[:2]]
        self._assembler = EpisodeAssembler(settings.episodes_span_files, notify)
        folder.mkdir()
        self._files = [(folder / name).open("wb") for name in (*Steps._fields, _PLACES)]
        self._finals = (folder / FINAL_OBSERVATIONS).open("wb")
        self._final_steps: dict[int, int] = {}  # by episode, the step that its row there follows
        self._keeps_finals = settings.columns.next_obs is not False
        self._mixes_endings = False

    def add(self, chunk: Chunk, file: str) -> None:
        self._check_matches(chunk)
        if chunk.spaces != self._spaces:
            self._spaces = None
        parts = [chunk.observations[k].reshape(len(chunk), -1) for k in self._layout.observations]
        observations = np.concatenate(parts, 1, dtype=self._types[0].base)
        parts = [chunk.actions[keys].reshape(len(chunk), -1) for keys in self._layout.actions]
        actions = np.concatenate(parts, 1, dtype=np.float32)
        self._extremes[0].add(observations, chunk.locate)
        self._extremes[1].add(actions, chunk.locate)
        places = np.stack(self._assembler.add(chunk, file), 1)
        columns: list[Array] = [observations, actions, chunk.rewards.astype(np.float64), places]
        for target, column in zip(self._files, columns, strict=True):
            target.write(column.tobytes())
        self._mixes_endings |= chunk.mixes_endings
        if self._keeps_finals and chunk.next_observations:
            self._add_finals(chunk, chunk.next_observations, places)

    def _add_finals(self, chunk: Chunk, following: Leaves, places: Array) -> None:
        """Keep the observation after the latest step that has been seen of each episode."""
        by_step = np.lexsort((places[:, 1], places[:, 0]))
        rows = by_step[np.diff(places[by_step, 0], append=-1) != 0]
        has_same_parts = following.keys() == self._layout.observations.keys()
        order = self._layout.observations if has_same_parts else following
        finals = np.concatenate([following[k][rows].reshape(len(rows), -1) for k in order], 1)
        kind = self._types[0]
        if finals.shape[1:] != kind.shape or not np.can_cast(finals.dtype, kind.base, "same_kind"):
            raise InputError(f"{chunk.locate(0)}: the next observation is unlike the observation.")
        for (episode, step), final in zip(places[rows].tolist(), finals, strict=True):
            if step > self._final_steps.get(episode, -math.inf) and np.isfinite(final).all():
                self._final_steps[episode] = step
                self._finals.seek(episode * kind.itemsize)
                self._finals.write(final.astype(kind.base).tobytes())

    def close(self) -> None:
        for file in (*self._files, self._finals):
            file.close()

    def finish(self) -> Summary:
        first_steps, lengths, terminated = self._assembler.finish()
        if not self._assembler.is_in_order:
            offsets = np.cumsum(lengths) - lengths - first_steps
            for name, kind in zip(Steps._fields, self._types, strict=True):
                self._put_in_order(self._folder / name, kind, offsets, int(lengths.sum()))
        (self._folder / _PLACES).unlink()

        moments = RunningMeanStd.empty(self._types[0].shape)
        digest = hashlib.sha256(lengths.tobytes())
        returns, largest = [], 0.0
        for steps, own_lengths in ColumnFiles(self._folder, self._layout, lengths).blocks():
            moments += RunningMeanStd.of(steps.observations)
            starts = np.cumsum(own_lengths) - own_lengths
            returns.append(np.add.reduceat(steps.rewards, starts))
            so_far = np.cumsum(steps.rewards)
            at_ends = np.repeat(so_far[starts + own_lengths - 1], own_lengths)
            largest = max(largest, float(np.abs(at_ends - so_far + steps.rewards).max()))
            # Row by row, so that the digest does not depend on the size of a block.
            rows = [column.view(np.uint8).reshape(len(column), -1) for column in steps]
            digest.update(np.concatenate(rows, 1).data)
        last_steps = enumerate((first_steps + lengths - 1).tolist())
        has_final = np.array([self._final_steps.get(index) == step for index, step in last_steps])
        with (self._folder / FINAL_OBSERVATIONS).open("rb") as finals:
            endings = hashlib.file_digest(finals, "sha256")
        endings.update(terminated.tobytes() + has_final.tobytes())
        stated = [spaces.describe(space) for space in self._spaces] if self._spaces else None
        return Summary(
            layout=self._layout,
            first_place=self._first_place,
            spaces=stated,
            observation_extremes=self._extremes[0],
            action_extremes=self._extremes[1],
            lengths=lengths,
            terminated=terminated,
            returns=np.concatenate(returns),
            largest_return_to_go=largest,
            moments=moments,
            sha256=digest.hexdigest(),
            has_final_observation=has_final,
            mixes_endings=self._mixes_endings,
            endings_sha256=endings.hexdigest(),
        )

    def _check_matches(self, chunk: Chunk) -> None:
        first, own = self._layout, Layout.of(chunk)
        if own.sizes() != first.sizes():
            raise InputError(
                f"{chunk.locate(0)} has observations of shape {describe_shapes(own.observations)} "
                f"and actions of shape {describe_shapes(own.actions)}, but {self._first_place} has "
                f"{describe_shapes(first.observations)} and {describe_shapes(first.actions)}."
            )
        if first.are_pixels and any(v.dtype != np.uint8 for v in chunk.observations.values()):
            raise InputError(f"{chunk.locate(0)} has no uint8 images, as {self._first_place} has.")

    def _put_in_order(self, path: Path, kind: np.dtype[Any], offsets: Array, total: int) -> None:
        unsorted = path.rename(path.with_suffix(".unsorted"))
        # Allocate the file first: on a full disk, a write through a memory map kills the process.
        with path.open("wb") as ordered:
            for _ in range(0, total * kind.itemsize, CHUNK_BYTES):
                ordered.write(bytes(min(CHUNK_BYTES, total * kind.itemsize - ordered.tell())))
        count = CHUNK_BYTES // max(kind.itemsize, _PLACE_TYPE.itemsize) + 1
        with unsorted.open("rb") as rows, (self._folder / _PLACES).open("rb") as places:
            while len(block := np.fromfile(places, _PLACE_TYPE, count)):
                target = np.memmap(path, kind, "r+", shape=(total,))
                target[offsets[block[:, 0]] + block[:, 1]] = np.fromfile(rows, kind, count)
        unsorted.unlink()
