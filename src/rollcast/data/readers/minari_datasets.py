"""Reads Minari datasets with the `minari` package."""

import json
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import pyarrow.dataset
from gymnasium import spaces as gym_spaces
from minari.dataset._storages.arrow_storage import ArrowStorage, _decode_space
from minari.dataset.minari_storage import MinariStorage

from rollcast.data.cells import Column
from rollcast.data.chunks import Chunk, leaves_of, rows_from
from rollcast.data.files import File
from rollcast.data.readers.hdf5 import datasets_in
from rollcast.errors import InputError
from rollcast.preprocessing.observations import leaves

# What `data.columns` may say of a Minari dataset, apart from `obs`.
_OWN_COLUMNS = {
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_PROBS = "action_prob"  # among an episode's `infos`


def read(file: File) -> Iterator[Chunk]:
    with file.parsing(KeyError, TypeError, RuntimeError, AssertionError, IndexError):
        _check_is_safe(file)
        storage = MinariStorage.read(file.path)
        _check_columns(file)
        observation_space, parts = _chosen_observations(storage.observation_space, file)
        _check_has_no_text(observation_space, file)
        steps = 0
        for episode in _episodes(storage):
            place = f"{file.name}, episode {episode['id']}"
            locate = rows_from(place, 0, "step")
            columns = {
                name: Column(name, cells, locate, file.max_unpacked_bytes)
                for name, cells in episode.items()
            }
            rewards, actions = columns["rewards"].scalars(), columns["actions"].action_leaves()
            stored = leaves_of(episode["observations"])
            observations = {
                keys: columns["observations"].part(keys, stored[keys]).numbers()
                for part in parts
                for keys in stored
                if keys[: len(part)] == part
            }
            steps += len(rewards)
            probs = (episode.get("infos") or {}).get(_PROBS)
            if probs is not None and file.reads_action_probs():
                probs = Column(f"infos.{_PROBS}", probs, locate, file.max_unpacked_bytes)
                probs = probs.probabilities()
                probs = probs[len(probs) == len(rewards) + 1 :]  # the first info is the reset's
            else:
                probs = None
            yield Chunk.of_episode(
                place,
                observations,
                actions,
                rewards,
                ends=np.arange(len(rewards)) == len(rewards) - 1,
                terminated=columns["terminations"].flags(),
                action_probs=probs,
                spaces=(observation_space, storage.action_space),
            )
        if steps != (stated := storage.metadata.get("total_steps", steps)):
            notice = f"{file.name} says that it has {stated:,} steps, but it holds {steps:,}."
            file.notify("total_steps", notice)


def _episodes(storage: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(storage, ArrowStorage):
        yield from storage.get_episodes(range(storage.total_episodes))
        return
    # minari takes each record batch for an episode, but a long episode is stored in several.
    jpeg = storage.jpeg_encoding
    for number in range(storage.total_episodes):
        files = pyarrow.dataset.dataset(
            storage.data_path / str(number),
            format=storage.FORMAT,
            ignore_prefixes=["_", ".", "metadata.json"],
        )
        names = ("observations", "actions", "rewards", "terminations")
        read = {name: pyarrow.dataset.field(name) for name in names}
        if "infos" in files.schema.names and _PROBS in files.schema.field("infos").type.names:
            read[_PROBS] = pyarrow.dataset.field("infos", _PROBS)
        table = files.to_table(columns=read)
        rows = {name: table[name].combine_chunks() for name in table.column_names}
        yield {
            "id": number,
            "observations": _decode_space(storage.observation_space, rows["observations"], jpeg),
            # The last row holds only the final observation.
            "actions": _decode_space(storage.action_space, rows["actions"][:-1], jpeg),
            "rewards": np.asarray(rows["rewards"])[:-1],
            "terminations": np.asarray(rows["terminations"])[:-1],
            "infos": {_PROBS: rows[_PROBS].to_pylist()} if _PROBS in rows else {},
        }


def _check_columns(file: File) -> None:
    for role, named in file.settings.columns:
        is_absent_anyway = named is False and role not in _OWN_COLUMNS
        if role == named == _PROBS:
            continue
        if not (role == "obs" or named in (None, _OWN_COLUMNS.get(role)) or is_absent_anyway):
            raise InputError(
                f"`data.columns.{role}` cannot be {named!r} for {file.name}: a Minari dataset has "
                "fixed columns. Only `data.columns.obs` can choose, among the observation's parts."
            )


def _chosen_observations(space: Any, file: File) -> tuple[Any, list[tuple[str, ...]]]:
    """Return the space of what `data.columns.obs` chooses, and the key path of each chosen part."""
    named = file.settings.columns.obs or "observations"
    names = [named] if isinstance(named, str) else named
    if names == ["observations"]:
        return space, [()]
    parts = getattr(space, "spaces", {})
    pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
    known = {f"observations.{key}": (str(key), part) for key, part in pairs}
    for name in names:
        if name not in known:
            raise InputError(
                f"`data.columns.obs`: {file.name} has no `{name}`. Choose from: "
                f"{', '.join(known) or 'observations'}."
            )
    chosen = [known[name] for name in names]
    return gym_spaces.Dict(chosen), [(key,) for key, _ in chosen]


def _check_has_no_text(space: Any, file: File) -> None:
    for keys, part in leaves(space).items():
        if isinstance(part, gym_spaces.Text):
            name = ".".join(map(str, ("observations", *keys)))
            raise InputError(
                f"{file.name}: `{name}` is text, which a policy cannot read. List the other parts "
                "in `data.columns.obs`, as in `[observations.image, observations.direction]`."
            )


def _check_is_safe(file: File) -> None:
    metadata = json.loads((file.path / "metadata.json").read_bytes())
    if not all(metadata.get(space) for space in ("observation_space", "action_space")):
        raise InputError(
            f"{file.name} does not state its spaces. To learn them, minari would import and run "
            "the env that the dataset names."
        )
    if (episodes := file.path / "main_data.hdf5").exists():
        with h5py.File(episodes, "r") as content:
            size = 0
            for name in content:  # an episode at a time, since an open dataset takes memory
                if not isinstance(content.get(name, getlink=True), h5py.HardLink):
                    raise InputError(f"{file.name}: `{name}` is a link, which is not followed.")
                size += sum(array.nbytes for array in datasets_in(content[name], file).values())
                file.check_expansion(size)
