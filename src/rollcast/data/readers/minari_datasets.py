"""Reads Minari datasets with the `minari` package."""

import json
from collections.abc import Iterator

import h5py
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from rollcast.data.cells import Column
from rollcast.data.chunks import Chunk, rows_from, without_last_observation
from rollcast.data.files import File
from rollcast.data.readers.hdf5 import datasets_in
from rollcast.errors import InputError


def read(file: File) -> Iterator[Chunk]:
    with file.parsing(KeyError, TypeError, RuntimeError, AssertionError, IndexError):
        _check_is_safe(file)
        storage = MinariStorage.read(file.path)
        spaces = (storage.observation_space, storage.action_space)
        for episode in storage.get_episodes(range(storage.total_episodes)):
            place = f"{file.name}, episode {episode['id']}"
            locate = rows_from(place, 0, "step")
            columns = {
                name: Column(name, cells, locate, file.max_unpacked_bytes)
                for name, cells in episode.items()
            }
            rewards, actions = columns["rewards"].scalars(), columns["actions"].numbers()
            observations = columns["observations"].leaves()
            terminated = columns["terminations"].flags()
            yield Chunk(
                locate,
                without_last_observation(place, observations, actions, rewards, terminated),
                actions,
                rewards,
                ends=np.arange(len(rewards)) == len(rewards) - 1,
                terminated=terminated,
                spaces=spaces,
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
