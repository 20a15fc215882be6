"""Replay a function's GPU kernels as one CUDA graph, with no Python between them."""

import collections
import gc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollcast.errors import InputError
from rollcast.training.compiled_step import Function
from rollcast.training.trace_checks import tensors_only

_WARM_UP_CALLS = 2  # cuDNN and cuBLAS choose their kernels and take their memory in these


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphFunction:
    """Each shape of the arguments gets a graph. They take turns, and so share their memory."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._calls = collections.Counter[object]()
        self._recordings: dict[object, _Recording] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        shapes = tuple(argument.shape for argument in arguments)
        self._calls[shapes] += 1
        if self._calls[shapes] <= _WARM_UP_CALLS:
            return self._warm_up(arguments)
        if shapes not in self._recordings:
            self._recordings[shapes] = self._record(arguments)
        graph, inputs, output = self._recordings[shapes]
        for place, argument in zip(inputs, arguments, strict=True):
            place.copy_(argument)
        graph.replay()
        return output.clone()

    def _warm_up(self, arguments: Sequence[Tensor]) -> Tensor:
        """A real call, on the stream that will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output.clone()

    def _record(self, arguments: Sequence[Tensor]) -> _Recording:
        """Nothing runs while it is recorded."""
        graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
        gc.collect()  # an earlier algorithm's graphs must not be destroyed during a capture
        try:
            with (
                torch.cuda.stream(self._stream),  # a failed capture would leave it current
                torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
                tensors_only(),
            ):
                return _Recording(graph, inputs, self._function(*inputs))
        except RuntimeError as error:
            if isinstance(cause := error.__context__ or error, torch.OutOfMemoryError):
                raise cause from None
            raise InputError(
                "The step cannot be captured as a CUDA graph. A loss must not wait for the GPU, as "
                f"`.item()` does. Set `compile: false`. {cause}".splitlines()[0]
            ) from error
