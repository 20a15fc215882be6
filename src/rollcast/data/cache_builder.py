"""Builds a dataset's cache and its statistics, in one pass over the files."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from rollcast.data import readers
from rollcast.data.assembly import EpisodeAssembler
from rollcast.data.categories import Categories, FoundLate
from rollcast.data.chunks import CHUNK_BYTES, Chunk
from rollcast.data.episodes import (
    ACTION_PROBS,
    FINAL_OBSERVATIONS,
    ColumnFiles,
    Layout,
    Steps,
    Summary,
    describe_shapes,
)
from rollcast.data.extremes import Extremes
from rollcast.data.files import File
from rollcast.data.horizon import Cuts, ranges
from rollcast.data.linking import Chains, Linker, blocks_of
from rollcast.data.sources import Source
from rollcast.data.timeline import Timeline
from rollcast.errors import InputError
from rollcast.preprocessing import spaces
from rollcast.preprocessing.named_columns import ROLES, plain_name
from rollcast.preprocessing.running_mean_std import RunningMeanStd
from rollcast.preprocessing.spaces import Array
from rollcast.settings.data import DataSettings

_PLACES = "places"  # a temporary file with each row's piece and its place in it, for sorting
_TAILS = "tails"  # a temporary file of the `Linker`
_PLACE_TYPE: np.dtype[Any] = np.dtype((np.int64, (2,)))
_MAX_POLICIES = 128


def index(
    sources: Sequence[Source], settings: DataSettings, folder: Path, roles: set[str]
) -> dict[str, Any]:
    """Write each policy's columns to a numbered folder, and return what was found.

    The `roles` of optional columns that the files have are added, also if reading then fails.
    """
    texts: list[str] = []
    while True:
        try:
            return _index(sources, settings, folder, roles, Categories(settings, texts))
        except FoundLate as late:
            texts += late.args
            for written in folder.iterdir():
                shutil.rmtree(written)


def _index(
    sources: Sequence[Source],
    settings: DataSettings,
    folder: Path,
    roles: set[str],
    categories: Categories,
) -> dict[str, Any]:
    writers: dict[str, _PolicyWriter] = {}
    formats: dict[str, None] = {}
    notices: dict[str, str] = {}

    def notify(topic: str, notice: str) -> None:
        notices.setdefault(topic, notice)

    with contextlib.ExitStack() as opened:
        for source in sources:
            with source.local(folder) as path:
                file = File(path, source.name, settings, source.size, notify, roles, categories)
                for name, kind, chunk in readers.read(file, folder):
                    if chunk.policy_id not in writers:
                        _check_policy_count(len(writers) + 1, chunk)
                        writer = _PolicyWriter(folder / str(len(writers)), chunk, settings, notify)
                        writers[chunk.policy_id] = opened.enter_context(contextlib.closing(writer))
                    writers[chunk.policy_id].add(chunk, name)
                    formats[kind] = None
    categories.finish(notify)
    # A served log is read with the settings of the logs that its policy learned from.
    is_dated = "served_log" in formats or any(len(own.timeline) for own in writers.values())
    if settings.max_gap and not is_dated:
        raise InputError("`data.max_gap` needs dates. Name their column in `data.columns.t`.")
    policies = {name: dataclasses.asdict(own.finish(categories)) for name, own in writers.items()}
    return {"policies": policies, "formats": list(formats), "notices": list(notices.values())}


def _check_policy_count(count: int, chunk: Chunk) -> None:
    if count > _MAX_POLICIES:
        raise InputError(
            f"{chunk.locate(0)}: there are over {_MAX_POLICIES} policy ids. To train one policy "
            "on all rows, set `data.columns.policy_id` to false."
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield where a file now is, and a new file at its path. The old one is then removed."""
    old = path.rename(path.with_suffix(".old"))
    with path.open("wb") as new:
        yield old, new
    old.unlink()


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
        self._names = first.names
        self._notify = notify
        self._guesses: dict[str, str] = {}  # the notices about which rows make up an episode
        self._assembler = EpisodeAssembler(settings, self._note_guess)
        self.timeline = Timeline(settings, notify)
        self._texts = first.texts
        folder.mkdir()
        self._files = [(folder / name).open("wb") for name in (*Steps._fields, _PLACES)]
        self._linker = Linker(folder / _TAILS, self._types[0])
        self._reads_next_obs = settings.columns.next_obs is not False
        self._mixes_endings = False
        self._horizon = settings.horizon
        self._probs = (folder / ACTION_PROBS).open("wb")
        self._rows = 0
        self._kinds = dict(zip(Steps._fields, self._types, strict=True))  # of the steps' files

    def _note_guess(self, topic: str, notice: str) -> None:
        self._guesses.setdefault(topic, notice)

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
        if chunk.times:  # any later row may come between these
            episodes, steps = ~self.timeline.add(chunk, file), np.zeros(len(chunk), np.int64)
        else:
            episodes, steps = self._assembler.add(chunk, file)
        places = self._linker.add(chunk, episodes, steps, observations, self._following(chunk))
        columns: list[Array] = [observations, actions, chunk.rewards.astype(np.float64), places]
        for target, column in zip(self._files, columns, strict=True):
            target.write(column.tobytes())
        self._mixes_endings |= chunk.mixes_endings
        if chunk.action_probs is not None:
            self._kinds[ACTION_PROBS] = kind = np.dtype(np.float64)
            self._probs.seek(self._rows * kind.itemsize)
            self._probs.write(np.nan_to_num(chunk.action_probs).tobytes())
        self._rows += len(chunk)

    def _following(self, chunk: Chunk) -> Array | None:
        """Return each row's flat `next_obs`, which is NaN where the data leaves it blank."""
        if not (self._reads_next_obs and (leaves := chunk.next_observations)):
            return None
        order = self._layout.observations
        keys = order if leaves.keys() == order.keys() else leaves
        flat = np.concatenate([leaves[k].reshape(len(chunk), -1) for k in keys], 1)
        kind, is_blank = self._types[0], ~np.isfinite(flat)
        is_missed = is_blank.any(1) if chunk.ends is None else is_blank.any(1) & ~chunk.ends
        if is_missed.any() and not chunk.is_under_way:
            place = chunk.locate(int(is_missed.argmax()))
            notice = "Such a row is followed by the next only if the other rows are in order."
            self._notify("blank", f"{place}: `next_obs` is blank, or no finite numbers. {notice}")
        if is_blank.all():
            return np.full((len(chunk), *kind.shape), np.nan, np.float32)
        fits = is_blank.any() or np.can_cast(flat.dtype, kind.base, "same_kind")
        if flat.shape[1:] != kind.shape or not fits:
            raise InputError(f"{chunk.locate(0)}: the next observation is unlike the observation.")
        is_unmarked = chunk.ends is None and chunk.episode_ids is None and chunk.t is None
        if is_unmarked and not self._horizon:
            self._notify(
                "no flags",
                f"{chunk.locate(0)} has no end flag, so no step counts as a termination. If there "
                "is such a column, name it in `data.columns.terminated`.",
            )
        return flat.astype(np.float32 if is_blank.any() else kind.base, copy=False)

    def close(self) -> None:
        self._linker.close()
        if ACTION_PROBS in self._kinds:
            self._probs.truncate(self._rows * self._kinds[ACTION_PROBS].itemsize)
        for file in (*self._files, self._probs):
            file.close()

    def _link(self) -> Chains:
        """Put the rows in the order of their episodes, and write the final observations."""
        linker, folder = self._linker, self._folder
        if not linker.sees_every_row:
            self._assembler.check()
        groups = self._assembler.groups()
        if len(self.timeline):
            episodes, steps, streams = self.timeline.finish()
            linker.place(len(groups) + episodes, steps)
            groups = np.append(groups, len(groups) + streams)
        chains = linker.finish(folder / Steps._fields[0], groups)
        total = int(chains.lengths.sum())
        if not (chains.breaks and linker.sees_every_row):
            for topic, notice in self._guesses.items():
                self._notify(topic, notice)
        if chains.breaks:
            outcome = f"make up {len(chains.lengths):,} episodes"
            self._notify(
                "breaks",
                f"{linker.first_break or self._first_place}: in {chains.breaks:,} of {total:,} "
                "rows from here on, `next_obs` is not the observation of the next step. "
                "Going by `next_obs`, the rows "
                f"{'are loose transitions' if chains.is_loose else outcome}. If that column is "
                "wrong, set `data.columns.next_obs` to false.",
            )
        if not self._is_in_order(chains.offsets):
            for name, kind in self._kinds.items():
                self._put_in_order(folder / name, kind, chains.offsets, total)
        with (folder / FINAL_OBSERVATIONS).open("wb") as finals:
            finals.writelines(block.tobytes() for block in linker.final_observations(chains))
        for name in (_PLACES, _TAILS):
            (folder / name).unlink()
        return chains

    def _is_in_order(self, offsets: Array) -> bool:
        with (self._folder / _PLACES).open("rb") as places:
            start = 0
            while len(block := np.fromfile(places, _PLACE_TYPE, CHUNK_BYTES // 16)):
                expected = np.arange(start, start := start + len(block))
                if (offsets[block[:, 0]] + block[:, 1] != expected).any():
                    return False
        return True

    def _cut(self, chains: Chains, horizon: int) -> Chains:
        """Cut each chain into episodes, which end with the observation of the row after them."""
        if chains.is_loose:
            raise InputError(
                f"`data.horizon` needs steps that follow each other, but going by `next_obs`, the "
                f"data from {self._first_place} on is loose transitions. If that column is wrong, "
                "set `data.columns.next_obs` to false."
            )
        cuts = Cuts.of(chains.lengths, chains.is_ended, horizon)
        if not len(cuts.lengths):
            raise InputError(
                f"`data.horizon` is {horizon:,}, but from {self._first_place} on, at most "
                f"{chains.lengths.max():,} steps follow each other."
            )
        has_final = ~cuts.is_last | chains.has_final[cuts.streams]
        count, kind = np.flatnonzero(has_final).max(initial=-1) + 1, self._types[0]
        with _replacing(self._folder / FINAL_OBSERVATIONS) as (old, new):
            for block in blocks_of(np.arange(count), kind):
                rows, is_last = np.zeros(len(block), kind), cuts.is_last[block]
                following = (cuts.starts + cuts.lengths)[block][~is_last]
                rows[~is_last] = np.memmap(self._folder / Steps._fields[0], kind, "r")[following]
                if (is_own := is_last & has_final[block]).any():
                    rows[is_own] = np.memmap(old, kind, "r")[cuts.streams[block][is_own]]
                new.write(rows.tobytes())
        if left_out := self._rows - int(cuts.lengths.sum()):
            self._notify(
                "left over",
                f"{left_out:,} of {self._rows:,} steps are left out: they are the last of their "
                f"streams, and too few for an episode of {horizon:,}.",
            )
            kept = ranges(cuts.starts, cuts.lengths)
            for name, kind in self._kinds.items():
                with _replacing(self._folder / name) as (old, new):
                    for block in blocks_of(kept, kind):
                        new.write(np.memmap(old, kind, "r")[block].tobytes())
        return dataclasses.replace(
            chains,
            lengths=cuts.lengths,
            is_ended=np.ones(len(cuts.lengths), bool),
            terminated=cuts.is_last & chains.terminated[cuts.streams],
            has_final=has_final,
        )

    def _number(self, role: str, entry: int, indices: Array, has_final: Array) -> None:
        """Replace the codes of a column's categories by their indices in its vocabulary."""
        number = ROLES.index(role)
        files = {Steps._fields[number]: np.arange(self._rows)}
        if role == "obs":
            files[FINAL_OBSERVATIONS] = np.flatnonzero(has_final)
        for name, rows in files.items():
            for block in blocks_of(rows, self._types[number]):
                stored = np.memmap(self._folder / name, self._types[number], "r+")
                stored[block, entry] = indices[stored[block, entry].astype(np.int64)]
        seen = self._extremes[number]
        seen.low[entry], seen.high[entry] = 0, len(indices) - 1

    def finish(self, categories: Categories) -> Summary:
        chains = self._link()
        vocabularies: dict[str, dict[int, list[str]]] = {role: {} for role in self._texts}
        unlisted: dict[str, tuple[str, str]] = {}
        for role, columns in self._texts.items():
            for entry, name in columns.items():
                vocabularies[role][entry], indices, other = categories.vocabulary(name)
                unlisted |= {name: other} if other else {}
                self._number(role, entry, indices, chains.has_final)
        if self._horizon:
            chains = self._cut(chains, self._horizon)
        lengths, terminated, has_final = chains.lengths, chains.terminated, chains.has_final
        moments = RunningMeanStd.empty(self._types[0].shape)
        digest = hashlib.sha256(lengths.tobytes())
        digest.update(json.dumps(vocabularies).encode() if vocabularies else b"")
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
            is_ended=chains.is_ended,
            is_loose=chains.is_loose,
            names=self._names,
            has_action_probs=ACTION_PROBS in self._kinds,
            categories=vocabularies,
            unlisted=unlisted,
        )

    def _check_matches(self, chunk: Chunk) -> None:
        first, own = self._layout, Layout.of(chunk)
        if own.sizes() != first.sizes():
            raise InputError(
                f"{chunk.locate(0)} has observations of shape {describe_shapes(own.observations)} "
                f"and actions of shape {describe_shapes(own.actions)}, but {self._first_place} has "
                f"{describe_shapes(first.observations)} and {describe_shapes(first.actions)}."
            )
        both = [
            {plain_name(n) for own in c.values() for n in own.values()}
            for c in (chunk.texts, self._texts)
        ]
        if both[0] != both[1]:
            raise InputError(
                f"{chunk.locate(0)} and {self._first_place}: only one of them has categories in a "
                f"column `{min(both[0] ^ both[1])}`."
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
