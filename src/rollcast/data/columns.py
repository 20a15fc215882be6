"""Reads the columns of a table into chunks of steps, each column by its role."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.data.cells import Column
from rollcast.data.chunks import Chunk, Leaves, Locate, Names, Times
from rollcast.data.column_names import (
    DATE_NAMES,
    IDS,
    NESTED,
    OBSERVED,
    USUAL_NAMES,
    Parts,
    find_roles,
    normalized,
)
from rollcast.data.files import File
from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    parts: dict[str, Parts]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The name that a column has for the user, where that is not its name in the table."""

    @classmethod
    def among(cls, names: Sequence[str], file: File) -> "ColumnRoles":
        return cls(find_roles(names, file))

    def category_keys(self) -> dict[str, tuple[str, str, str]]:
        """For each column that may hold texts, return a `Column`'s `role`, `key` and `stem`."""
        found: dict[str, tuple[str, str, str]] = {}
        for role in NESTED:
            own = "action" if role == "action" else "obs"
            for keys, names in self.parts.get(role, {}).items():
                stem, partners = ".".join((own, *keys)), self.parts[own].get(keys, ())
                if len(partners) == len(names) and not (keys and len(names) > 1):
                    for name, partner in zip(names, partners, strict=True):
                        key = stem if keys else self.aliases.get(partner, partner)
                        found.setdefault(name, (role, key, stem))
        return found

    def names(self, *roles: str) -> list[str]:
        """Return the column names of these roles, or of all roles if none is given."""
        found = [parts for role, parts in self.parts.items() if not roles or role in roles]
        return list(dict.fromkeys(n for parts in found for group in parts.values() for n in group))

    def chunks(
        self,
        table: Mapping[str, Any],
        locate: Locate,
        file: File,
        actor_ids: tuple[Array, ...] = (),
        **fields: Any,
    ) -> Iterator[Chunk]:
        """Yield a chunk for each policy id in `table`. `fields` are passed on to `Chunk`."""
        limit, optional = file.max_unpacked_bytes, {*self.names("next_obs")} - {*self.names("obs")}
        columns = {
            n: Column(self.aliases.get(n, n), table[n], locate, limit, n in optional)
            for n in self.names()
        }
        with_texts = columns | {
            name: dataclasses.replace(
                columns[name], categories=file.categories, role=role, key=key, stem=stem
            )
            for name, (role, key, stem) in self.category_keys().items()
        }
        names: dict[str, Names] = {}
        texts: dict[str, dict[int, str]] = {}
        times = self._times(columns, file)
        read: dict[str, Any] = dict.fromkeys(USUAL_NAMES)
        lengths: dict[int, str] = {}
        for role, parts in self.parts.items():
            if role in NESTED:
                read[role], names[role], texts[role] = _read_nested(role, parts, with_texts)
            elif not (role == "t" and times):
                read[role] = _read(role, columns[parts[()][0]])
            arrays = read[role].values() if role in NESTED else [read[role]]
            lengths |= {len(array): self.names(role)[0] for array in arrays if array is not None}
        if len(lengths) > 1:
            (few, short), *_, (many, long) = sorted(lengths.items())
            raise InputError(f"{locate(few)}: `{short}` has {few} rows, but `{long}` has {many}.")

        flags = [read[r] for r in ("done", "terminated", "truncated") if read[r] is not None]
        ends = np.logical_or.reduce(flags) if flags else None
        if [normalized(name) for name in self.names("done")] == ["episode_terminals"]:
            ends = read["done"]  # beside it, `terminals` may be set a step early
        terminated = read["terminated"]
        if terminated is None and read["done"] is not None:
            terminated = read["done"] if read["truncated"] is None else ends & ~read["truncated"]
        chunk = Chunk(
            locate,
            observations=read["obs"],
            actions=read["action"],
            rewards=read["reward"],
            ends=ends,
            terminated=terminated,
            episode_ids=read["episode_id"],
            t=read["t"],
            actor_ids=(
                *actor_ids,
                *(read[r] for r in ("env_id", "agent_id") if read[r] is not None),
            ),
            names={role: names[role] for role in ("obs", "action")},
            next_observations=read["next_obs"],
            action_probs=read["action_prob"],
            times=times,
            texts={role: texts[role] for role in ("obs", "action") if texts[role]},
            mixes_endings=read["terminated"] is None and read["truncated"] is None,
            **fields,
        )
        if (policies := read["policy_id"]) is None:
            yield chunk
            return
        for policy in dict.fromkeys(policies.tolist()):
            yield chunk.take(np.flatnonzero(policies == policy), str(policy))

    def _times(self, columns: dict[str, Column], file: File) -> Times | None:
        """In a log that goes on, numbers too are times, which only say in what order rows are."""
        if "t" not in self.parts:
            return None
        first, *clock = (columns[name] for name in self.parts["t"][()])
        has_flags = self.names("done", "terminated", "truncated")
        is_cut = file.settings.horizon or file.settings.max_gap
        is_timestep = has_flags and normalized(first.name) not in DATE_NAMES
        if clock or first.holds_dates() or (is_cut and not is_timestep):
            return first.times(*clock)
        return None


def _read_nested(
    role: str, parts: Parts, columns: dict[str, Column]
) -> tuple[Leaves, Names, dict[int, str]]:
    """Also return the columns' names, and the key of each entry that stands for a category."""
    leaves: Leaves = {}
    sizes: Names = []
    texts: dict[int, str] = {}
    entry = 0
    leaves_in = Column.leaves if role in OBSERVED else Column.action_leaves
    for keys, names in parts.items():
        if len(names) == 1:
            found = leaves_in(columns[names[0]])
            whole = columns[names[0]]
            named = [(whole.part(k, leaf) if k else whole, leaf) for k, leaf in found.items()]
        else:
            named = [(columns[name], columns[name].numbers()) for name in names]
            found = {(): _join(named)}
        leaves |= {keys + inner: leaf for inner, leaf in found.items()}
        for column, array in named:
            sizes.append((column.name, math.prod(array.shape[1:])))
            if column.categories is not None and column.key in column.categories:
                if array.ndim > 1:
                    raise column.error(0, "should hold one category in each row")
                texts[entry] = column.key
            entry += sizes[-1][1]
    if not leaves:
        raise columns[parts[next(iter(parts))][0]].error(0, "is empty")
    return leaves, sizes, texts


def _read(role: str, column: Column) -> Any:
    if role in IDS:
        return column.labels()
    if role == "action_prob":
        return column.probabilities()
    if role == "t":
        return column.whole_numbers()
    return column.scalars() if role == "reward" else column.flags()


def _join(named: list[tuple[Column, Array]]) -> Array:
    first, rows = named[0][0].name, len(named[0][1])
    for column, array in named:
        if len(array) != rows:
            problem = f"has {len(array)} rows, but `{first}` has {rows}"
            raise column.error(min(len(array), rows), problem)
    return np.concatenate([a.reshape(rows, math.prod(a.shape[1:])) for _, a in named], axis=1)
