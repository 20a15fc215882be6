"""`Chunk`, the batch of rows that every dataset reader yields, in the order of the file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollcast.errors import InputError
from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY

Locate = Callable[[int], str]  # a row's index in its chunk -> its file and row, for a message
Leaves = dict[tuple[str, ...], Array]  # the parts of nested observations or actions, by their keys
Names = list[tuple[str, int]]  # a table's columns in order, each with how many numbers it holds

CHUNK_BYTES = 4 << 20  # about this much is read at a time, so memory does not grow with a file
IMPOSSIBLE = -(2**63)  # the time of a date that does not exist


class Times(NamedTuple):
    """Each row's time, read in both ways, since only all rows may show what 01/02/2024 means."""

    month_first: Array
    day_first: Array
    are_dates: bool = True
    """Whether they are microseconds since 1970. Otherwise they are the data's own numbers."""


@dataclasses.dataclass(frozen=True)
class Chunk:
    locate: Locate
    observations: Leaves
    actions: Leaves
    rewards: Array
    ends: Array | None = None
    """True in an episode's last row."""
    terminated: Array | None = None
    episode_ids: Array | None = None
    t: Array | None = None
    actor_ids: tuple[Array, ...] = ()
    """Env and agent ids. Rows that differ in one are of different episodes."""
    policy_id: str = DEFAULT_POLICY
    spaces: tuple[Space, Space] | None = None
    """The observation and the action space, if the file states them."""
    is_self_contained: bool = False
    """Whether, in this format, an episode with no id normally ends with its file."""
    next_observations: Leaves | None = None
    is_under_way: bool = False
    """Whether episodes may still be running, so that a blank `next_obs` is no surprise."""
    mixes_endings: bool = False
    """Whether `terminated` comes from a `done` flag, which a time limit may also have set."""
    names: dict[str, Names] = dataclasses.field(default_factory=dict)
    """The columns that `obs` and `action` are read from, in a table."""
    action_probs: Array | None = None
    """NaN where the data leaves one blank."""
    times: Times | None = None
    """In place of `t`. They give the rows' order, and need not be evenly spaced."""
    texts: dict[str, dict[int, str]] = dataclasses.field(default_factory=dict)
    """For `obs` and `action`, the column of each entry that is the code of a category."""

    @classmethod
    def of_episode(
        cls, place: str, seen: Leaves, actions: Leaves, rewards: Array, **fields: Any
    ) -> "Chunk":
        """`seen` has one row more than there are steps: the observation after the last."""
        columns = (*actions.values(), rewards, fields["terminated"])
        if (probs := fields.get("action_probs")) is not None and len(probs) != len(rewards):
            raise InputError(f"{place}: its actions and their probabilities differ in length.")
        if len({len(leaf) - 1 for leaf in seen.values()} | set(map(len, columns))) > 1:
            raise InputError(f"{place}: its observations, actions and rewards differ in length.")
        own, later = ({k: v[rows] for k, v in seen.items()} for rows in (slice(-1), slice(1, None)))
        locate = rows_from(place, 0, "step")
        return cls(locate, own, actions, rewards, next_observations=later, **fields)

    def __len__(self) -> int:
        return len(self.rewards)

    def take(self, rows: Array, policy_id: str) -> "Chunk":
        columns: dict[str, Any] = {
            name: column[rows]
            for name in ("rewards", "ends", "terminated", "episode_ids", "t", "action_probs")
            if (column := getattr(self, name)) is not None
        }
        if times := self.times:
            columns["times"] = Times(
                times.month_first[rows], times.day_first[rows], times.are_dates
            )
        locate = self.locate  # which can be kept without the rows
        return dataclasses.replace(
            self,
            locate=lambda index: locate(rows[index]),
            observations={keys: leaf[rows] for keys, leaf in self.observations.items()},
            next_observations=self.next_observations
            and {keys: leaf[rows] for keys, leaf in self.next_observations.items()},
            actions={keys: leaf[rows] for keys, leaf in self.actions.items()},
            actor_ids=tuple(column[rows] for column in self.actor_ids),
            policy_id=policy_id,
            **columns,
        )


def rows_from(name: str, first: int, unit: str = "row") -> Locate:
    """Return a `Locate` for a chunk that follows `first` other rows. Messages count from 1."""
    return lambda index: f"{name}, {unit} {first + index + 1}"


def rows_at(name: str, numbers: Array, unit: str = "row") -> Locate:
    """Return a `Locate` for a chunk whose rows have these numbers in their file."""
    return lambda index: f"{name}, {unit} {numbers[index]}"


def leaves_of(tree: Any, keys: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Flatten nested mappings and tuples by key path. A tuple's keys are "0", "1" and so on."""
    if not isinstance(tree, Mapping | tuple):
        return {keys: tree}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {k: v for key, part in parts for k, v in leaves_of(part, (*keys, str(key))).items()}
