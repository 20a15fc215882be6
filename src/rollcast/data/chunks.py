"""What every reader gives: rows of steps, in the order of their file."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from rollcast.preprocessing.spaces import Array, Space
from rollcast.preprocessing.spec import DEFAULT_POLICY

Locate = Callable[[int], str]  # a row's index in its chunk -> its file and row, for a message
Leaves = dict[tuple[str, ...], Array]  # the parts of nested observations, by their keys

CHUNK_BYTES = 4 << 20  # about this much is read at a time, so memory does not grow with a file


@dataclasses.dataclass(frozen=True)
class Chunk:
    locate: Locate
    observations: Leaves
    actions: Array
    rewards: Array
    ends: Array | None = None
    """True in an episode's last row."""
    terminated: Array | None = None
    episode_ids: Array | None = None
    t: Array | None = None
    writers: tuple[Array, ...] = ()
    """Env and agent ids. Rows that differ in one are of different episodes."""
    policy_id: str = DEFAULT_POLICY
    spaces: tuple[Space, Space] | None = None
    """Of observations and actions, where the file states them."""
    is_self_contained: bool = False
    """Whether the format keeps an episode without an id in one file."""

    def __len__(self) -> int:
        return len(self.rewards)

    def take(self, rows: Array, policy_id: str) -> "Chunk":
        columns: dict[str, Any] = {
            name: column[rows]
            for name in ("actions", "rewards", "ends", "terminated", "episode_ids", "t")
            if (column := getattr(self, name)) is not None
        }
        return dataclasses.replace(
            self,
            locate=lambda index: self.locate(rows[index]),
            observations={keys: leaf[rows] for keys, leaf in self.observations.items()},
            writers=tuple(column[rows] for column in self.writers),
            policy_id=policy_id,
            **columns,
        )


def rows_from(name: str, first: int, unit: str = "row") -> Locate:
    """Rows are counted from 1, as editors count them."""
    return lambda index: f"{name}, {unit} {first + index + 1}"


def leaves_of(tree: Any, keys: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """The ends of nested mappings and tuples. A tuple's keys are "0", "1" and so on."""
    if not isinstance(tree, Mapping | tuple):
        return {keys: tree}
    parts = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return {k: v for key, part in parts for k, v in leaves_of(part, (*keys, str(key))).items()}
