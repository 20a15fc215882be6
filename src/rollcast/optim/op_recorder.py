"""Finds out what a function of tensors does, by running it and then undoing its effects.

This takes milliseconds where tracing takes seconds, so it is how a compiled step is recognised.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from rollcast.optim.compile_guards import AnyFunction, tensors_only, whole_storage

# Bytes. Batch norm writes without saying so. More, such as a dataset, is copied only if written.
_ALWAYS_COPIED = 1 << 20
_name_of = functools.cache(str)


class OpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fingerprint = hashlib.sha256()
        """A hash of every operation, with its constants and where its tensors come from."""
        self.is_single = True
        """Whether the function returned a tensor, and not a list."""
        self._held: dict[int, tuple[Tensor, int]] = {}  # by address: a storage, and its place
        self._copies: dict[int, Tensor] = {}
        self._names: dict[int, tuple[str, Tensor]] = {}  # the tensor is kept, so its id is its own

    @property
    def held(self) -> list[Tensor]:
        """The whole storage of each tensor that was no argument and no result, such as a weight."""
        return [storage for storage, _ in self._held.values()]

    def run(self, function: AnyFunction, arguments: Sequence[Tensor]) -> None:
        self._names.clear()
        self._note([self._name(each, f"{each.dtype}{list(each.shape)}") for each in arguments])
        try:
            with torch.random.fork_rng(devices=[]), self, tensors_only():
                result = function(*arguments)
            self._note(self._described(result))
            self.is_single = isinstance(result, Tensor)
        finally:
            while self._copies:
                address, copy = self._copies.popitem()
                self._held[address][0].copy_(copy)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_literal = func is torch.ops.aten.lift_fresh.default
        given = [args[0].tolist(), args[0].dtype] if is_literal else [args, *(kwargs or {}).items()]
        self._note([_name_of(func), self._described(given)])
        if func._schema.is_mutable:
            for tensor in written_by(args, kwargs):
                self._back_up(tensor.untyped_storage().data_ptr())
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, Tensor):
                self._name(each, "result")
        return result

    def _back_up(self, address: int) -> None:
        if address in self._held and address not in self._copies:
            self._copies[address] = self._held[address][0].clone()

    def _note(self, value: object) -> None:
        self.fingerprint.update(repr(value).encode())

    def _name(self, tensor: Tensor, kind: str) -> str:
        return self._names.setdefault(id(tensor), (f"{kind} {len(self._names)}", tensor))[0]

    def _described(self, value: Any) -> object:
        if isinstance(value, list | tuple):
            return [self._described(part) for part in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._names:
            return self._names[id(value)][0]
        if not value.numel():  # it has no address
            return value.dtype, value.shape
        storage = value.untyped_storage()
        if (address := storage.data_ptr()) not in self._held:
            self._held[address] = (whole_storage(value), len(self._held))
        if storage.nbytes() <= _ALWAYS_COPIED:
            self._back_up(address)
        place = (self._held[address][1], storage.nbytes())
        return place, value.dtype, value.shape, value.stride(), value.storage_offset()


def written_by(args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors to which an operation that is in place, or has an `out`, may write."""
    first = args[0] if isinstance(args[0], list | tuple) else args[:1]
    return [each for each in (*first, *(kwargs or {}).values()) if isinstance(each, Tensor)]


def view_like(tensor: Tensor, storage: fx.Node, size: int) -> fx.Node:
    """Use the plainest views that will do, since Inductor writes through those in place."""
    call, offset = storage.graph.call_method, tensor.storage_offset()
    axes = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    if not tensor.permute(axes).is_contiguous():
        return call("as_strided", (storage, tuple(tensor.shape), tensor.stride(), offset))
    if tensor.numel() < size:
        storage = call("narrow", (storage, 0, offset, tensor.numel()))
    if tensor.is_contiguous():
        return call("view", (storage, tuple(tensor.shape)))
    view = call("view", (storage, tuple(tensor.permute(axes).shape)))
    return call("permute", (view, [axes.index(axis) for axis in range(tensor.ndim)]))
