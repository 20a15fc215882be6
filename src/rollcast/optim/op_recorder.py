"""Finds out what a function of tensors does, by running it and then undoing its effects.

This takes milliseconds where tracing takes seconds, so it is how a compiled step is recognised.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from rollcast.optim.compile_guards import AnyFunction, tensors_only, whole_storage


class OpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fingerprint = hashlib.sha256()
        """A hash of every operation, with its constants and where its tensors come from."""
        self.is_single = True
        """Whether the function returned a tensor, and not a list."""
        self._held: dict[int, tuple[Tensor, Tensor]] = {}  # by address: a storage, and its copy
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
            for storage, copy in self._held.values():
                storage.copy_(copy)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_literal = func is torch.ops.aten.lift_fresh.default
        given = [args[0].tolist(), args[0].dtype] if is_literal else [args, *(kwargs or {}).items()]
        self._note([str(func), self._described(given)])
        result = func(*args, **kwargs or {})
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, Tensor):
                self._name(each, "result")
        return result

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
        if storage.data_ptr() not in self._held:
            whole = whole_storage(value)
            self._held[storage.data_ptr()] = (whole, whole.clone())
        place = (list(self._held).index(storage.data_ptr()), storage.nbytes())
        return place, value.dtype, value.shape, value.stride(), value.storage_offset()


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
