"""Speeds up a function of tensors on a GPU, by replaying its kernels as a CUDA graph."""

import collections
import contextlib
import contextvars
import functools
import gc
import warnings
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rollcast.errors import notices
from rollcast.optim.compile_guards import AnyFunction, Results, is_tracing, tensors_only

_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Results]  # with its inputs and results
_WARM_UP_CALLS = 2  # cuDNN and cuBLAS choose their kernels and take their memory in these
MAX_CUDA_GRAPHS = 32  # of one function. Each holds a copy of a minibatch
_POOLED_STREAMS = 32  # torch hands out this many in turn
_is_nested = contextvars.ContextVar("is_nested", default=False)  # in a function to be captured
_functions: "weakref.WeakSet[CudaGraphFunction]" = weakref.WeakSet()


class CudaGraphFunction:
    """Replays a function's GPU kernels as a CUDA graph. Each shape of arguments gets a graph.

    If a capture fails, the function is called normally from then on.
    """

    def __init__(
        self, function: AnyFunction, name: str = "The function", copies: bool = True
    ) -> None:
        self._function, self._name, self._copies, self._has_failed = function, name, copies, False
        self._pool = torch.cuda.graph_pool_handle()
        self._calls = collections.Counter[object]()
        self._recordings: dict[object, _Recording] = {}

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Destroying a graph frees its stream's cuBLAS workspace, so functions do not share one."""
        used = [function._stream for function in _functions]
        _functions.add(self)
        streams = (torch.cuda.Stream() for _ in range(_POOLED_STREAMS))
        return next((stream for stream in streams if stream not in used), None) or used[0]

    def __call__(self, *arguments: Tensor) -> Results:
        if self._has_failed or _is_nested.get() or is_tracing.get():
            return self._function(*arguments)
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._recordings:
            if len(self._recordings) == MAX_CUDA_GRAPHS:
                self._drop_graphs()
            self._calls[shapes] += 1
            if self._calls[shapes] <= _WARM_UP_CALLS:
                return self._warm_up(arguments)
            if not self._record(shapes, arguments):
                self._stop_capturing()
                return self._function(*arguments)
        graph, inputs, results = self._recordings[shapes]
        for static_input, argument in zip(inputs, arguments, strict=True):
            static_input.copy_(argument)
        graph.replay()
        return _copied(results) if self._copies else results

    def _call_nested(self, arguments: Sequence[Tensor]) -> Results:
        """The captured functions that this one calls become part of its graph."""
        token = _is_nested.set(True)
        try:
            return self._function(*arguments)
        finally:
            _is_nested.reset(token)

    def _warm_up(self, arguments: Sequence[Tensor]) -> Results:
        """Call the function normally, on the stream that will be captured. It compiles now."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = self._call_nested(arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return _copied(results)

    def _record(self, shapes: object, arguments: Sequence[Tensor]) -> bool:
        """Capture the function's kernels. None of them runs, so a failure changes no weight."""
        gc.collect()  # an earlier algorithm's graphs must not be destroyed during a capture
        try:
            graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
            with self._capturing(graph), _without_waiting(), tensors_only():
                results = self._call_nested(inputs)
        except RuntimeError as error:  # which includes running out of memory
            notices.warning(
                "%s cannot be captured as a CUDA graph, so it runs as it is, which is slower. %s",
                self._name,
                str(error.__context__ or error).partition("\n")[0],
            )
            return False
        self._recordings[shapes] = graph, inputs, results
        return True

    @contextlib.contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        with (
            torch.cuda.stream(self._stream),  # a failed capture would leave it current
            torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
        ):
            yield

    def _drop_graphs(self) -> None:
        """Drop them all, since destroying one frees the cuBLAS workspace that the others use."""
        torch.cuda.synchronize()
        self._recordings.clear()
        self._calls.clear()
        self._pool = torch.cuda.graph_pool_handle()  # a pool cannot be used after its last graph

    def _stop_capturing(self) -> None:
        self._has_failed = True
        self._drop_graphs()
        # After a capture that CUDA broke off, torch 2.11 draws no random number until one succeeds.
        with self._capturing(torch.cuda.CUDAGraph()):
            torch.zeros(1, device=self._stream.device)


def _copied(results: Results) -> Results:
    return results.clone() if isinstance(results, Tensor) else [each.clone() for each in results]


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    """Have torch refuse to wait for the GPU. CUDA would too, but by breaking the capture off."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
