"""Reads JSON lines, where each line is one of RLlib's sample batches or a single step."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollcast.data.chunks import Chunk, rows_at, rows_from
from rollcast.data.columns import ColumnRoles
from rollcast.data.files import File
from rollcast.errors import InputError
from rollcast.preprocessing.spec import DEFAULT_POLICY

_STEPS_PER_CHUNK = 4096


def read(file: File) -> Iterator[Chunk]:
    roles_of = functools.cache(lambda names: ColumnRoles.among(names, file))

    def step_keys(numbered: tuple[int, dict[str, Any]]) -> tuple[str, ...] | None:
        """Return the keys of a record that is a single step, or None for a batch."""
        line, record = numbered
        if "policy_batches" in record:
            return None
        try:
            reward = record[roles_of(tuple(record)).names("reward")[0]]
        except InputError as error:
            message = str(error).replace(file.name, f"{file.name}, line {line}", 1)
            raise InputError(message) from None
        return None if isinstance(reward, list | str) else tuple(record)

    for names, group in itertools.groupby(_records(file), step_keys):
        if names is None:
            for line, record in group:
                yield from _batches(record, f"{file.name}, line {line}", file)
            continue
        while steps := list(itertools.islice(group, _STEPS_PER_CHUNK)):
            table = {name: [record[name] for _, record in steps] for name in names}
            locate = rows_at(file.name, np.array([line for line, _ in steps]), "line")
            yield from roles_of(names).chunks(table, locate, file)


def _records(file: File) -> Iterator[tuple[int, dict[str, Any]]]:
    with file.parsing(), file.path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise InputError(
                    f"{file.name}, line {number} is damaged, or not one whole JSON object: {cause}."
                ) from None
            if not isinstance(record, dict):
                raise InputError(f"{file.name}, line {number} should be one JSON object.")
            yield number, record


def _batches(record: dict[str, Any], place: str, file: File) -> Iterator[Chunk]:
    batches = record.get("policy_batches", {DEFAULT_POLICY: record})
    if not isinstance(batches, dict) or not all(isinstance(b, dict) for b in batches.values()):
        raise InputError(f"{place}: `policy_batches` should map each policy to its columns.")
    for policy, batch in batches.items():
        where = place if batch is record else f"{place}, policy `{policy}`"
        roles = ColumnRoles.among(list(batch), dataclasses.replace(file, name=where))
        yield from roles.chunks(batch, rows_from(where, 0), file, policy_id=policy)
