"""Speeds up a function of tensors: with `torch.compile` on a CPU, or as a CUDA graph on a GPU.

Either way its Python runs only at the start, so this also checks that it relies on no Python value.
"""

import collections
import contextlib
import gc
import hashlib
import itertools
import numbers
import os
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rollcast.errors import InputError, notices
from rollcast.settings.compiler import native_target

Function = Callable[..., Tensor]
_Recording = tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]  # a graph, its inputs and its output
_OPTIONS: dict[str, Any] = {"compile_threads": 1, "size_asserts": False}
_CACHE_PREFIX = "rollcast-cpu-"
_kernels: dict[object, Function] = {}
_WARM_UP_CALLS = 2  # cuDNN and cuBLAS choose their kernels and take their memory in these
MAX_CUDA_GRAPHS = 32  # of one function. Each holds a copy of a minibatch
_ADVICE = "Keep it in a tensor of `state` and change that in place, or set `compile: false`."


class CompiledFunction:
    """Compiles a function, with its backward pass and its writes to the weights.

    It is traced into a graph whose inputs are its arguments and every tensor that it reaches
    through an attribute. That graph holds no weight and no setting, so later algorithms of the same
    shape reuse its kernel. With `rows_vary`, the arguments' first axis may have any length.
    """

    def __init__(self, function: Function, rows_vary: bool) -> None:
        self._function, self._rows_vary = function, rows_vary
        self._kernel: Function | None = None

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self._rows_vary and len(arguments[0]) < 2:  # torch would compile again for one row
            return self._function(*arguments)
        arguments = tuple(argument.contiguous() for argument in arguments)
        with torch.no_grad():
            if self._kernel is None:
                return self._compile_and_call(arguments)
            return self._kernel(*arguments, *self._reached)

    def _compile_and_call(self, arguments: Sequence[Tensor]) -> Tensor:
        try:
            with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                graph, held = _traced(self._function, arguments, self._rows_vary)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                "The loss cannot be compiled. It may use tensor operations only, with no `.item()` "
                "and no `if` on a tensor. Set `compile: false`. "
                + f"{type(error).__name__}: {error}".splitlines()[0]
            ) from error
        self._reached = _lift_attributes(graph, held)
        shapes = [(a.shape[self._rows_vary :], a.dtype) for a in arguments]
        shapes += [(tensor.shape, tensor.dtype) for tensor in self._reached]
        key = (graph.code, *shapes, torch.get_num_threads())
        if key not in _kernels:
            use_cache_of_this_cpu()
            _kernels[key] = torch.compile(
                graph.forward, fullgraph=True, dynamic=False, options=_OPTIONS
            )
        marked = [argument.clone() for argument in arguments]
        for argument in marked if self._rows_vary else ():
            torch._dynamo.maybe_mark_dynamic(argument, 0)
        with warnings.catch_warnings(action="ignore"):
            result = _kernels[key](*marked, *self._reached)
        self._kernel = _kernels[key]
        return result


def use_cache_of_this_cpu() -> None:
    """Keep a compile cache for each CPU model, since another one's kernels can crash."""
    # Imported here, since it brings in all of torch's compiler, which takes over a second.
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    shared = Path(cache_dir())
    if shared.name.startswith(_CACHE_PREFIX):  # set here before, or by a parent process
        shared = shared.parent
    cpu = hashlib.sha256(native_target() + torch.backends.cpu.get_cpu_capability().encode())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared / (_CACHE_PREFIX + cpu.hexdigest()[:12]))


def _traced(
    function: Function, arguments: Sequence[Tensor], rows_vary: bool
) -> tuple[fx.GraphModule, dict[fx.Node, Tensor]]:
    """Trace on fake tensors. Returns the graph, and the real tensor behind each attribute."""
    shapes = symbolic_shapes.ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    kinds = symbolic_shapes.DimDynamic

    def fake(tensor: Tensor) -> Tensor:
        sizes = [kinds.DUCK if rows_vary else kinds.STATIC] + [kinds.STATIC] * (tensor.ndim - 1)
        context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(tensor.clone(), static_shapes=False, symbolic_context=context)

    def call(*tensors: Tensor) -> Tensor:
        with stand_ins, tensors_only():
            return function(*tensors)

    fakes, stand_ins = [fake(argument) for argument in arguments], _StandIns()
    with mode:
        module: fx.GraphModule = proxy_tensor.make_fx(call)(*fakes)
    for guard, rows in itertools.product(shapes.guards, (2, 3, 1_000_003)):
        if not guard.expr.subs(dict.fromkeys(guard.expr.free_symbols, rows)):
            raise InputError(
                "The loss cannot be compiled: it depends on the number of rows as a Python number. "
                "Write `x.shape[0]` for `len(x)` and do not branch on it, or set `compile: false`."
            )
    reals = {id(stand_in): real for real, stand_in in stand_ins.pairs.values()}
    held = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    return module, {node: reals.get(id(tensor), tensor) for node, tensor in held.items()}


class _StandIns(TorchDispatchMode):
    """Hides the values of real tensors. Fake mode alone would carry out `steps += 1` on them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.lift_fresh.default:  # a literal, which is constant
            args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs))
        return func(*args, **kwargs or {})

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self.pairs:
            with proxy_tensor.disable_proxy_modes_tracing():
                empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            self.pairs[id(tensor)] = (tensor, empty)
        return self.pairs[id(tensor)][1]


def _lift_attributes(module: fx.GraphModule, held: dict[fx.Node, Tensor]) -> list[Tensor]:
    """Turn the tensors that the graph holds into further inputs, and return them.

    The parameters become slices of their flat buffer, as inputs must not overlap.
    """
    graph = module.graph
    bases: dict[int, Tensor] = {}
    for tensor in held.values():
        storage = tensor.untyped_storage()
        bases.setdefault(storage.data_ptr(), tensor.detach().new_empty(0).set_(storage))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        inputs = {place: graph.placeholder(f"held_{index}") for index, place in enumerate(bases)}
    for node, tensor in held.items():
        span = (0, tensor.storage_offset(), tensor.numel())
        axes = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
        if not tensor.permute(axes).is_contiguous():
            raise InputError(
                "The loss cannot be compiled: it keeps a tensor that is a strided view."
            )
        with graph.inserting_before(node):
            view = graph.call_method("narrow", (inputs[tensor.untyped_storage().data_ptr()], *span))
            view = graph.call_method("view", (view, tuple(tensor.permute(axes).shape)))
            view = graph.call_method("permute", (view, [axes.index(a) for a in range(tensor.ndim)]))
        node.replace_all_uses_with(view)
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    return list(bases.values())


class CudaGraphFunction:
    """Replays a function's GPU kernels as a CUDA graph. Each shape of arguments gets a graph.

    If a capture fails, the function is called normally from then on.
    """

    def __init__(self, function: Function) -> None:
        self._function, self._has_failed = function, False
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._calls = collections.Counter[object]()
        self._recordings: dict[object, _Recording] = {}

    def __call__(self, *arguments: Tensor) -> Tensor:
        if self._has_failed:
            return self._function(*arguments)
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._recordings and len(self._recordings) == MAX_CUDA_GRAPHS:
            self._drop_graphs()
        self._calls[shapes] += 1
        if self._calls[shapes] <= _WARM_UP_CALLS:
            return self._warm_up(arguments)
        if shapes not in self._recordings and not self._record(shapes, arguments):
            self._stop_capturing()
            return self._function(*arguments)
        graph, inputs, output = self._recordings[shapes]
        for static_input, argument in zip(inputs, arguments, strict=True):
            static_input.copy_(argument)
        graph.replay()
        return output.clone()

    def _warm_up(self, arguments: Sequence[Tensor]) -> Tensor:
        """Call the function normally, on the stream that will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output.clone()

    def _record(self, shapes: object, arguments: Sequence[Tensor]) -> bool:
        """Capture the function's kernels. None of them runs, so a failure changes no weight."""
        gc.collect()  # an earlier algorithm's graphs must not be destroyed during a capture
        try:
            graph, inputs = torch.cuda.CUDAGraph(), [argument.clone() for argument in arguments]
            with self._capturing(graph), _without_waiting(), tensors_only():
                output = self._function(*inputs)
        except RuntimeError as error:  # which includes running out of memory
            cause = str(error.__context__ or error).partition("\n")[0]
            notices.warning(
                "The optimiser step cannot be captured as a CUDA graph, so training goes on with "
                "the plain step, which is slower. %s",
                cause,
            )
            return False
        self._recordings[shapes] = graph, inputs, output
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


class AttributeSnapshot:
    """Records an objective's attributes, to detect changes that a compiled step would miss."""

    def __init__(self, objective: object) -> None:
        self._objective = objective
        self._first = self._current()

    def require_unchanged(self) -> None:
        for name, value in self._current().items():
            if self._first.get(name) != value:
                raise InputError(
                    f"The objective has changed its `{name}`, which a compiled step would not "
                    f"notice. {_ADVICE}"
                )

    def _current(self) -> dict[str, object]:
        values = vars(self._objective)
        return {k: _identity(values[k]) for k in values if k not in ("logged", "network")}


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, nn.Module):
        return [weight.data_ptr() for weight in value.parameters()]
    if isinstance(value, dict | list | tuple):
        return [_identity(part) for part in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, numbers.Number | np.ndarray | np.generic):
        return np.asarray(value).tobytes()
    return value if isinstance(value, str) else id(value)


class _NoValueReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.item, Tensor.tolist, Tensor.numpy):
            raise RuntimeError(f"`{func.__name__}` reads a tensor's value.")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def tensors_only() -> Iterator[None]:
    """While a loss is traced, refuse reads of tensors' values and draws outside torch."""

    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = generators()
    with _NoValueReads():
        yield
    if generators() != before:
        raise RuntimeError("It draws random numbers with something other than torch.")
