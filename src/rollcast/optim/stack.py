"""Runs one member's function of tensors for many members at once, under `vmap`.

Members are ordinary objects, such as trainers, that differ only in the values of their tensors.
Each tensor that their functions hold becomes a row of one with a leading axis of members.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from rollcast.errors import CannotPack
from rollcast.optim.accelerate import fused
from rollcast.optim.compile_guards import is_tracing, whole_storage
from rollcast.optim.graph_recorder import GraphRecorder
from rollcast.optim.graph_rewrites import prepare_for_eager, prepare_for_vmap
from rollcast.optim.op_recorder import OpRecorder

MemberT = TypeVar("MemberT")
_HeldBy = Callable[[int], list[Tensor]]  # the storages that a function holds, by slot


class Stack(Generic[MemberT]):
    """While a member is in it, its values are those in its slot, and its own tensors are stale.

    Every slot is always computed, so the code never changes and no member's bits depend on who
    else is there.
    """

    def __init__(self, size: int, device: torch.device, is_fused: bool = False) -> None:
        self.size, self.device, self.is_fused = size, device, is_fused
        self.members: dict[int, MemberT] = {}
        self.misfits: dict[int, CannotPack] = {}
        """Members that turned out to compute something else. Their slots hold nothing of use."""
        self.shared: dict[int, Tensor] = {}
        self._columns: list[Tensor] = []  # each [slot, storage]
        self._blanks: list[Tensor] = []  # valid values, for empty slots to compute on
        self._own: dict[int, dict[int, Tensor]] = {}  # by slot and column, the member's storage
        self._users: list[tuple[_HeldBy, list[int | Tensor]]] = []

    @property
    def first(self) -> MemberT:
        """Any member, for what all have in common."""
        return next(member for slot, member in self.members.items() if slot not in self.misfits)

    def fitting(self) -> list[int]:
        """Return the slots of the members that are no misfits."""
        return [slot for slot in self.members if slot not in self.misfits]

    def share(self, *tensors: Tensor) -> None:
        """Say that all members read these very tensors, which then need no copy for each."""
        self.shared |= {whole.data_ptr(): whole for whole in map(whole_storage, tensors)}

    def join(self, slot: int, member: MemberT) -> None:
        """Take over the member's values, or raise `CannotPack`."""
        self.members[slot], self._own[slot] = member, {}
        try:
            for held_by, columns in self._users:
                self._adopt(slot, held_by(slot), columns)
        except Exception:
            self.leave(slot)
            raise

    def leave(self, slot: int) -> None:
        """Free the slot. To go on with the member's values, `pull` them first."""
        del self.members[slot], self._own[slot]
        self.misfits.pop(slot, None)
        _copy([column[slot] for column in self._columns], self._blanks)

    def pull(self, slot: int) -> None:
        """Bring the member's own tensors up to date."""
        own = self._own[slot]
        _copy([*own.values()], [self._columns[index][slot] for index in own])

    def push(self, slot: int) -> None:
        """Take the values of the member's own tensors, which have changed since a `pull`."""
        own = self._own[slot]
        _copy([self._columns[index][slot] for index in own], [*own.values()])

    @contextlib.contextmanager
    def holding(self, slots: list[int]) -> Iterator[None]:
        """Whatever the block computes, these slots end it as they began it."""
        if not slots:
            yield
            return
        index = torch.tensor(slots).to(self.device, non_blocking=True)
        before = [column.index_select(0, index) for column in self._columns]
        yield
        for column, rows in zip(self._columns, before, strict=False):
            column.index_copy_(0, index, rows)
        # Of a column that is new, the member itself still has the values.
        for slot in slots if self._columns[len(before) :] else ():
            own = {k: v for k, v in self._own[slot].items() if k >= len(before)}
            _copy([self._columns[k][slot] for k in own], [*own.values()])

    def rows_of(self, pick: Callable[[MemberT], Tensor]) -> Tensor:
        """Return a live view, [slot, ...], of the tensor that `pick` finds in a member."""
        like = pick(self.first)
        (rows,) = self.columns_for(
            lambda slot: [whole_storage(pick(self.members[slot]))], [whole_storage(like)]
        )
        strides = (rows.stride(0), *like.stride())
        return rows.as_strided((self.size, *like.shape), strides, like.storage_offset())

    def batched(
        self, function: Callable[..., Any], name: str, fuses: bool = True
    ) -> Callable[..., Any]:
        """Return `function(member, *arguments)` for all slots. Arguments and results are dicts and
        tuples of tensors with a leading axis of slots, whose shapes never change."""
        return _Batched(self, function, name, fuses and self.is_fused)

    def columns_for(self, held_by: _HeldBy, held: list[Tensor]) -> list[Tensor]:
        """Return the column, or the shared tensor, for each storage that `first` has `held`.

        `held_by` finds those of the other members, and of any that joins later.
        """
        first, *others = self.fitting()
        known = {whole.data_ptr(): index for index, whole in self._own[first].items()}
        columns: list[int | Tensor] = []
        for whole in held:
            if whole.data_ptr() not in self.shared and whole.data_ptr() not in known:
                known[whole.data_ptr()] = len(self._columns)
                self._columns.append(whole.repeat(self.size, 1))
                self._blanks.append(whole.clone())
            columns.append(known.get(whole.data_ptr(), whole))
        self._adopt(first, held, columns)
        for slot in others:
            try:
                self._adopt(slot, held_by(slot), columns)
            except CannotPack as error:
                self.misfits[slot] = error
        self._users.append((held_by, columns))
        return [self._columns[each] if isinstance(each, int) else each for each in columns]

    def _adopt(self, slot: int, held: Sequence[Tensor], columns: Sequence[int | Tensor]) -> None:
        own = self._own[slot]
        for whole, column in zip(held, columns, strict=True):
            expected = column if isinstance(column, Tensor) else own.get(column)
            if expected is not None and expected.data_ptr() != whole.data_ptr():
                raise CannotPack("its tensors are shared in another way than the others'")
            if expected is None and isinstance(column, int):
                if whole.shape != self._blanks[column].shape:
                    raise CannotPack("its tensors have other shapes than the others'")
                own[column] = whole
                self._columns[column][slot].copy_(whole)


class _Batched:
    def __init__(
        self, stack: Stack[Any], function: Callable[..., Any], name: str, fuses: bool
    ) -> None:
        self._stack, self._function, self._name, self._fuses = stack, function, name, fuses
        self._run: Callable[..., list[Tensor]] | None = None

    def __call__(self, *arguments: Any) -> Any:
        tensors, self._arguments = tree_flatten(arguments)
        tensors = [tensor.contiguous() for tensor in tensors]
        with torch.no_grad(), self._blaming():
            self._run = self._run or self._build(tensors)
            return tree_unflatten(self._run(*tensors), self._results)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        """Nobody can tell whose error it is. Alone, a trial will work or show its own."""
        try:
            yield
        except CannotPack:
            raise
        except Exception as error:
            raise CannotPack(f"{self._name} fails in a pack: {error}".splitlines()[0]) from error

    def _of_member(self, slot: int, *tensors: Tensor) -> list[Tensor]:
        token = is_tracing.set(True)  # so that a function which is fused by itself runs its Python
        try:
            arguments = tree_unflatten(tensors, self._arguments)
            result = self._function(self._stack.members[slot], *arguments)
        finally:
            is_tracing.reset(token)
        results, self._results = tree_flatten(result)
        return results

    def _build(self, tensors: list[Tensor]) -> Callable[..., list[Tensor]]:
        stack, first = self._stack, self._stack.fitting()[0]
        examples, one = [tensor[first].clone() for tensor in tensors], GraphRecorder()
        one.record(functools.partial(self._of_member, first), examples)
        prepare_for_vmap(one, self._name)
        rehearse = functools.partial(self._rehearse, examples, one.fingerprint.digest())
        held = stack.columns_for(rehearse, one.held)
        axes = [0 if each.ndim > 1 else None for each in held]
        for_all = torch.vmap(one.function(), (0, axes, None))
        slots = torch.zeros(stack.size, device=stack.device)

        # Recording again leaves plain operations, without the cost of `vmap` in each call.
        batched = GraphRecorder()
        with warnings.catch_warnings(action="ignore"):  # that an operation has no batching rule
            batched.record(lambda *own: for_all([*own, slots], held, one.literals), tensors)
        rest = batched.held if self._fuses else prepare_for_eager(batched, stack.device)
        forward, literals = batched.function(), batched.literals

        def run(*own: Tensor) -> list[Tensor]:
            return forward(own, rest, literals)

        return fused(run, stack.device, self._name) if self._fuses else run

    def _rehearse(self, examples: list[Tensor], fingerprint: bytes, slot: int) -> list[Tensor]:
        """Return what the member's function holds, if it does what the recorded one does."""
        recorder = OpRecorder()
        with torch.no_grad(), self._blaming():
            recorder.run(functools.partial(self._of_member, slot), examples)
        if recorder.fingerprint.digest() != fingerprint:
            raise CannotPack(f"{self._name} differs from the other trials' in more than numbers")
        return recorder.held


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
