"""The replay buffer: a ring of frames, from which n-step transitions are put together."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rollcast.arrays import to_numpy
from rollcast.preprocessing.features import MASK, Features
from rollcast.preprocessing.spaces import Array
from rollcast.replay.backend import HOST, Backend
from rollcast.replay.layout import INFO, Layout
from rollcast.replay.priorities import SumTree

_SEGMENTS = 64
_LARGEST_SEGMENT_BYTES = 32 << 20
_LEAST_ERROR = 1e-6  # so that a step with no TD error can still be drawn


class Transitions(NamedTuple):
    rows: Any
    obs: Features
    actions: Any
    rewards: Any
    """The discounted sum over up to n steps. It ends with the episode, or with the newest step."""
    next_obs: Features
    """The observation after those steps."""
    discounts: Any
    """The factor of that observation's value: γ to their number, or 0 after a termination."""
    info: dict[str, Any]
    """The `info_columns`, each summed and discounted as the rewards are."""


class ReplayBuffer:
    """Holds the latest `capacity` rows. Rows are numbered in the order in which they were added.

    A row has a frame, the action and the reward that led to it, and in `back` the distance to its
    episode's previous row. An episode's first row has no step. Since no row is changed once it is
    written, a full segment of rows has to be saved only once.

    Its arrays are the `backend`'s, and change only in place. On a device, nothing waits but
    `oldest`, `count`, `len` and the methods for saving and loading.
    """

    def __init__(
        self, layout: Layout, capacity: int, alpha: float | None = None, backend: Backend = HOST
    ) -> None:
        """With `alpha`, a step is drawn in proportion to its TD error to that power."""
        self.layout, self.capacity = layout, capacity
        # As a tensor, it can differ between the members of a pack.
        self._alpha = backend.take(np.array([alpha])) if alpha and backend.device else alpha
        self.backend, self._xp = backend, backend.xp
        self.segment_rows, self._size = _segment_and_ring(layout, capacity)
        self._columns = {
            name: backend.column(self._size, kind, shape)
            for name, (shape, kind) in layout.columns.items()
        }
        self._ahead = backend.column(self._size, "int32")  # the distance to the episode's next row
        self.tree = None if alpha is None else SumTree(self._size, backend)
        self._largest_priority = backend.zeros((1,), "float64")
        self.span = backend.zeros((2,), "int64")
        """The numbers of the oldest row and of the next one."""
        self.constant_actions: Any = None
        """Which entries of the action never vary in a dataset, if there are any."""
        self.draws_by_generator = False
        """Whether priorities are as `GeneratorDraws` had them: computed in float32, and kept until
        `never_draw` by a step whose stack is no longer whole."""
        self.clear()

    def clear(self, first: int = 0) -> None:
        """Forget all rows. The next one gets the number `first`."""
        self._first = self.span[:] = first
        self._largest_priority[:] = 1
        if self.tree and self.tree.leaves.any():  # memory that is never written costs nothing
            self.tree.clear()

    @staticmethod
    def bytes_for(layout: Layout, capacity: int, is_prioritized: bool = False) -> int:
        row = layout.row_bytes + 4 + (8.3 if is_prioritized else 0)
        return math.ceil(_segment_and_ring(layout, capacity)[1] * row)

    def arrays(self) -> list[Any]:
        """Return those that a buffer with no priorities is read from."""
        constants = [] if self.constant_actions is None else [self.constant_actions]
        return [*self._columns.values(), self._ahead, self.span, *constants]

    @property
    def oldest(self) -> int:
        return int(self.span[0])

    @property
    def count(self) -> int:
        return int(self.span[1])

    def __len__(self) -> int:
        oldest, count = self.span.tolist()
        return int(count - oldest)

    def append(self, columns: dict[str, Any], places: Any = None) -> None:
        """Add rows. `places` has each one's position among them, or -1 to leave it out."""
        backend, xp, size = self.backend, self._xp, self._size
        columns = {name: backend.take(values) for name, values in columns.items()}
        back = xp.asarray(columns["back"], dtype=xp.int64)
        places = backend.arange(len(back)) if places is None else places
        is_row, (was_oldest, start) = places >= 0, self.span
        rows, stop = start + places, start + is_row.sum()
        oldest = xp.maximum(was_oldest, stop - self.capacity)
        changes = self._priorities_that_leave(len(back), oldest) if self.tree else []
        self.span[0], self.span[1] = oldest, stop
        pairs = [(self._columns[name], values) for name, values in columns.items()]
        pairs.append((self._ahead, xp.zeros_like(back)))
        backend.scatter(rows % size, is_row & (rows >= stop - size), *pairs)
        previous = rows - back
        is_linked, slots = is_row & (back > 0) & (previous >= oldest), previous % size
        backend.scatter(slots, is_linked, (self._ahead, back))
        if self.tree:
            is_start = is_linked & columns["is_step"] & self._may_have_priority(previous)
            largest = xp.broadcast_to(self._largest_priority, slots.shape)
            self.tree.set(*changes, (slots, is_start, largest))

    def _priorities_that_leave(self, most: int, oldest: Any) -> list[tuple[Any, Any, Any]]:
        """Return the changes that zero the rows before `oldest`, and those that stack on them."""
        rows = self.span[0] + self.backend.arange(most)
        leaves, zeros = rows < self._xp.minimum(oldest, self.span[1]), self._xp.zeros_like(rows)
        changes = [(rows % self._size, leaves, zeros)]
        for _ in range(0 if self.draws_by_generator else self.layout.depth - 1):
            rows = rows + self._ahead[changes[-1][0]]
            changes.append((rows % self._size, leaves, zeros))
        return changes

    def _may_have_priority(self, rows: Any) -> Any:
        return self.draws_by_generator or self._history(rows)[0] >= self.span[0]

    def holds(self, rows: Any, stacked: Features) -> Any:
        """Whether each observation is the one in its row, with all of its frames still here."""
        history = self._history(rows)
        is_held = history[0] >= self.span[0]
        for key, part in self._stacked(history).items():
            is_held = is_held & (part == stacked[key]).all(tuple(range(1, part.ndim)))
        return is_held

    def can_start(self, rows: Any) -> Any:
        """Whether a step was taken from each row, and all frames of its stack are still here."""
        ahead = self._ahead[rows % self._size]
        is_followed = ahead > 0
        if self.layout.depth > 1:  # the frames of an episode's first stack are linked too
            is_followed = is_followed & self._columns["is_step"][(rows + ahead) % self._size]
        return is_followed & (self._history(rows)[0] >= self.span[0])

    def by_priority(self, shares: Any, otherwise: int) -> Any:
        """Return the rows that `SumTree.draw` finds, or `otherwise` if none has a priority."""
        assert self.tree
        slots, oldest = self.tree.draw(shares), self.span[0]
        rows = oldest + (slots - oldest) % self._size
        return self._xp.where(self.tree.leaves[slots] > 0, rows, otherwise)

    def never_draw(self, rows: Any) -> None:
        if self.tree:
            self.tree.set((rows % self._size, rows >= 0, self._xp.zeros_like(rows)))

    def transitions(
        self,
        rows: Any,
        n_step: int,
        gamma: Any,
        shaped: Callable[[Any], Any] = lambda rewards: rewards,
        limits: Any = None,
    ) -> Transitions:
        """`shaped` turns the env's rewards into those to learn from. `limits` gives each row a
        lower `n_step` of its own."""
        xp, columns, size = self._xp, self._columns, self._size
        names, last, slots = ["reward", *(INFO + n for n in self.layout.info_columns)], rows, None
        sums: list[Any] = [0] * len(names)
        discounts = xp.ones_like(rows, dtype=xp.float64)
        for step in range(n_step):
            ahead = self._ahead[rows % size if slots is None else slots]
            ahead = ahead if limits is None else ahead * (step < limits)
            goes_on = ahead > 0
            if step and not self.backend.device and not goes_on.any():
                break
            last = last + ahead
            slots = last % size
            if not step:
                actions = columns["action"][slots]
            values = [columns[name][slots] for name in names]
            values[0] = shaped(values[0])
            sums = [
                s + xp.where(goes_on, discounts * v, 0) for s, v in zip(sums, values, strict=True)
            ]
            discounts = xp.where(goes_on, discounts * gamma, discounts)
        discounts = xp.where(columns["terminated"][slots], 0, discounts)
        discounts, rewards, *info = (xp.asarray(a, dtype=xp.float32) for a in (discounts, *sums))
        return Transitions(
            rows=rows,
            obs=self._stacked(self._history(rows)),
            actions=actions,
            rewards=rewards,
            next_obs=self._stacked(self._history(last)),
            discounts=discounts,
            info=dict(zip(self.layout.info_columns, info, strict=True)),
        )

    def weights(self, rows: Any, beta: Any) -> Any:
        """Return importance weights that undo the priorities. Each batch's largest is 1."""
        xp = self._xp
        if not self.tree:
            return xp.ones_like(rows, dtype=xp.float32)
        priorities = self.tree.leaves[rows % self._size]
        return xp.asarray(
            (xp.amin(priorities, -1)[..., None] / priorities) ** beta, dtype=xp.float32
        )

    def set_errors(self, rows: Any, td_errors: Any) -> None:
        """A row whose error is not finite keeps its priority."""
        assert self.tree
        xp, is_finite = self._xp, self._xp.isfinite(td_errors)
        kind = xp.float32 if self.draws_by_generator else xp.float64  # so that devices round alike
        errors = xp.asarray(xp.where(is_finite, abs(td_errors), 0), dtype=kind)
        # Rounded as they are stored, so that a restored buffer draws the same rows.
        priorities = xp.asarray((errors + _LEAST_ERROR) ** self._alpha, dtype=xp.float32)
        self.tree.set((rows % self._size, is_finite, priorities))
        self._largest_priority[:] = xp.maximum(self._largest_priority, priorities.max())

    def segments(self) -> list[tuple[int, int]]:
        """Return the start and the stop of each segment that has a row of the buffer."""
        length, (oldest, count) = self.segment_rows, self.span.tolist()
        starts = range(oldest // length * length, count, length) if count > oldest else ()
        return [(max(start, self._first), min(start + length, count)) for start in starts]

    def rows(self, start: int, stop: int) -> dict[str, Array]:
        """Return one segment's columns, as `append` takes them. On the host, they are views."""
        slots = slice(start % self._size, start % self._size + stop - start)
        return {name: to_numpy(column[slots]) for name, column in self._columns.items()}

    def priorities(self) -> dict[str, Any] | None:
        if not self.tree:
            return None
        values = self.tree.leaves[self._newest(len(self)) % self._size]
        largest = self._largest_priority.item()
        return {"values": to_numpy(values).astype(np.float32), "largest": largest}

    def load_priorities(self, saved: dict[str, Any] | None) -> None:
        """Call this once all rows are back."""
        if self.tree and saved:
            rows = self._newest(min(len(saved["values"]), len(self)))
            values = self.backend.take(
                np.array(saved["values"][len(saved["values"]) - len(rows) :])
            )
            self.tree.set((rows % self._size, rows >= 0, values * self._may_have_priority(rows)))
            self._largest_priority[:] = saved["largest"]

    def _newest(self, count: int) -> Any:
        return self.span[1] - count + self.backend.arange(count)

    def _history(self, rows: Any) -> list[Any]:
        """Return the rows of each frame, oldest first. An episode's first fills the whole stack."""
        history = [rows]
        for _ in range(self.layout.depth - 1):
            history.append(history[-1] - self._columns["back"][history[-1] % self._size])
        return history[::-1]

    def _stacked(self, history: list[Any]) -> Features:
        slots = [rows % self._size for rows in history]
        return {
            key: self._columns[key][slots[-1]]
            if key == MASK or len(slots) == 1
            else self._xp.concatenate([self._columns[key][each] for each in slots], -1)
            for key in self.layout.frames
        }


def _segment_and_ring(layout: Layout, capacity: int) -> tuple[int, int]:
    """The ring has a spare segment, so that the oldest one stays whole while it is still needed."""
    rows = max(min(math.ceil(capacity / _SEGMENTS), _LARGEST_SEGMENT_BYTES // layout.row_bytes), 1)
    return rows, (math.ceil(capacity / rows) + 1) * rows
