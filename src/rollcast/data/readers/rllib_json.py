"""JSON with one record a line: RLlib's sample batches, or single steps."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

from rollcast.data.chunks import Chunk
from rollcast.data.columns import Roles
from rollcast.data.files import File
from rollcast.errors import InputError
from rollcast.preprocessing.spec import DEFAULT_POLICY

_STEPS_PER_CHUNK = 4096


def read(file: File) -> Iterator[Chunk]:
    roles_of = functools.cache(lambda names: Roles.among(names, file))

    def kind_of(numbered: tuple[int, dict[str, Any]]) -> tuple[str, ...] | None:
        """The keys of a single step, or None for a batch."""
        record = numbered[1]
        if "policy_batches" in record:
            return None
        reward = record[roles_of(tuple(record)).names("reward")[0]]
        return None if isinstance(reward, list | str) else tuple(record)

    def located(line: int, record: dict[str, Any]) -> tuple[int, dict[str, Any]]:
        try:
            kind_of((line, record))
        except InputError as error:
            message = str(error).replace(file.name, f"{file.name}, line {line}", 1)
            raise InputError(message) from None
        return line, record

    records = itertools.starmap(located, _records(file))
    for names, group in itertools.groupby(records, kind_of):
        if names is None:
            for line, record in group:
                yield from _batches(record, f"{file.name}, line {line}", file)
            continue
        while steps := list(itertools.islice(group, _STEPS_PER_CHUNK)):
            table = {name: [record[name] for _, record in steps] for name in names}
            places = [f"{file.name}, line {line}" for line, _ in steps]
            yield from roles_of(names).chunks(table, places.__getitem__, file)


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
        roles = Roles.among(list(batch), dataclasses.replace(file, name=where))
        locate = functools.partial(_row_in, where)
        yield from roles.chunks(batch, locate, file, policy_id=policy)


def _row_in(batch: str, index: int) -> str:
    return f"{batch}, row {index + 1}"
