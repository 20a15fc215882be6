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
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from rollcast.errors import CannotPack
from rollcast.optim.accelerate import fused
from rollcast.optim.compile_guards import is_tracing, whole_storage
from rollcast.optim.graph_recorder import GraphRecorder
from rollcast.optim.op_recorder import OpRecorder

MemberT = TypeVar("MemberT")
aten = torch.ops.aten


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
        self._users: list[tuple[Callable[[int], list[Tensor]], list[int | Tensor]]] = []

    @property
    def first(self) -> MemberT:
        """Any member, for what all have in common."""
        return next(member for slot, member in self.members.items() if slot not in self.misfits)

    def share(self, *tensors: Tensor) -> None:
        """Say that all members read these very tensors, which then need no copy for each."""
        self.shared |= {whole.data_ptr(): whole for whole in map(whole_storage, tensors)}

    def join(self, slot: int, member: MemberT) -> None:
        """Take over the member's values, or raise `CannotPack`."""
        self.members[slot], self._own[slot] = member, {}
        try:
            for held_by, columns in self._users:
                self._adopt(slot, held_by(slot), columns)
        except CannotPack:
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
        for slot in slots:  # of a column that is new, the member itself still has the values
            own = {k: v for k, v in self._own[slot].items() if k >= len(before)}
            _copy([self._columns[k][slot] for k in own], [*own.values()])

    def rows_of(self, pick: Callable[[MemberT], Tensor]) -> Tensor:
        """Return a live view, [slot, ...], of the tensor that `pick` finds in a member."""
        like = pick(self.first)
        (rows,) = self._stacked(lambda slot: [whole_storage(pick(self.members[slot]))])
        strides = (rows.stride(0), *like.stride())
        return rows.as_strided((self.size, *like.shape), strides, like.storage_offset())

    def batched(
        self, function: Callable[..., Any], name: str, fuses: bool = True
    ) -> Callable[..., Any]:
        """Return `function(member, *arguments)` for all slots. Arguments and results are dicts and
        tuples of tensors with a leading axis of slots, whose shapes never change."""
        return _Batched(self, function, name, fuses and self.is_fused)

    def _stacked(self, held_by: Callable[[int], list[Tensor]]) -> list[Tensor]:
        """Return the column, or the shared tensor, for each of the storages that members hold."""
        first, *others = (slot for slot in self.members if slot not in self.misfits)
        known = {whole.data_ptr(): index for index, whole in self._own[first].items()}
        columns: list[int | Tensor] = []
        for whole in (held := held_by(first)):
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
        stack = self._stack
        first = next(slot for slot in stack.members if slot not in stack.misfits)
        examples, one = [tensor[first].clone() for tensor in tensors], GraphRecorder()
        one.record(functools.partial(self._of_member, first), examples)
        expected = one.fingerprint.digest()

        template = stack.members[first]

        def held_by(slot: int) -> list[Tensor]:
            if stack.members[slot] is template:
                return one.held
            recorder = OpRecorder()
            with torch.no_grad(), self._blaming():
                recorder.run(functools.partial(self._of_member, slot), examples)
            if recorder.fingerprint.digest() != expected:
                raise CannotPack(
                    f"{self._name} differs from the other trials' in more than numbers"
                )
            return recorder.held

        module = fx.GraphModule(torch.nn.Module(), _for_vmap(one, self._name))
        held = stack._stacked(held_by)
        template = None  # it may leave, and come back with other tensors
        axes = [0 if each.ndim > 1 else None for each in held]
        for_all = torch.vmap(module.forward, (0, axes, None))
        slots = torch.zeros(stack.size, device=stack.device)

        # Recording again leaves plain operations, without the cost of `vmap` in each call.
        batched = GraphRecorder()
        with warnings.catch_warnings(action="ignore"):  # that an operation has no batching rule
            batched.record(lambda *own: for_all([*own, slots], held, one.literals), tensors)
        forward, rest = fx.GraphModule(torch.nn.Module(), batched.graph).forward, batched.held

        def run(*own: Tensor) -> list[Tensor]:
            results: list[Tensor] = forward(own, rest, batched.literals)
            return results

        return fused(run, stack.device, self._name) if self._fuses else run


def _for_vmap(recorder: GraphRecorder, name: str) -> fx.Graph:
    """Rewrite what `vmap` cannot do. The last argument is then any tensor that has its axis."""
    graph = recorder.graph
    arguments = next(iter(graph.nodes))
    for node in list(graph.nodes):
        tags = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            raise CannotPack(f"{name} draws from torch's generator, which trials cannot share")
        if torch.Tag.data_dependent_output in tags:
            raise CannotPack(f"{name} reads a tensor's value")
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the members' axis may be in the way of a view
        elif (
            torch.Tag.pointwise in tags
            and node.target._schema.is_mutable
            and not node.kwargs.get("out")
        ):
            packet, overload = node.target.__name__.split(".")
            plain = getattr(getattr(aten, packet.removesuffix("_"), None), overload, None)
            if packet in _LOOPED and plain:
                with graph.inserting_before(node):
                    value = graph.call_function(plain, node.args, node.kwargs)
                node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], value), {}
        if node in recorder.written:
            with graph.inserting_after(node):
                own = graph.call_function(_for_each_member, (node, arguments))
            node.replace_all_uses_with(own, lambda user, own=own: user is not own)
    return graph


_LOOPED = {"lerp_", "addcdiv_", "addcmul_", "clamp_"}  # `vmap` would take one member at a time


def _for_each_member(value: Tensor, arguments: list[Tensor]) -> Tensor:
    """Give each member its own copy of a new tensor, such as zeros, so that it can write to it."""
    if torch._C._functorch.is_batchedtensor(value):
        return value
    return arguments[-1].new_empty(value.shape, dtype=value.dtype).copy_(value)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
