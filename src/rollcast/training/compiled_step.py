"""Compile a function of tensors, with its backward pass and its writes to the weights.

It is traced once into a flat graph, whose inputs are its arguments and every tensor that it reached
through an attribute. Such a graph holds no setting's value and no weight, so one compiled kernel
serves every schedule, and every algorithm of the same shape that this process builds later.
"""

import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rollcast.errors import InputError
from rollcast.settings.compiler import native_target
from rollcast.training.trace_checks import tensors_only

Function = Callable[..., Tensor]
_OPTIONS: dict[str, Any] = {"compile_threads": 1, "size_asserts": False}
_CACHE_PREFIX = "rollcast-cpu-"
_kernels: dict[object, Function] = {}


class CompiledFunction:
    """With `rows_vary`, the first axis of the arguments may have any length."""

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
    """torch's cache keys leave out the CPU, and a kernel made for another one can crash."""
    shared = Path(cache_dir())
    if shared.name.startswith(_CACHE_PREFIX):  # set here before, or by a parent process
        shared = shared.parent
    cpu = hashlib.sha256(native_target() + torch.backends.cpu.get_cpu_capability().encode())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(shared / (_CACHE_PREFIX + cpu.hexdigest()[:12]))


def _traced(
    function: Function, arguments: Sequence[Tensor], rows_vary: bool
) -> tuple[fx.GraphModule, dict[fx.Node, Tensor]]:
    """The graph, and the real tensor behind each of its attributes. Nothing is changed."""
    shapes = symbolic_shapes.ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    kinds = symbolic_shapes.DimDynamic

    def fake(tensor: Tensor) -> Tensor:
        sizes = [kinds.DUCK if rows_vary else kinds.STATIC] + [kinds.STATIC] * (tensor.ndim - 1)
        context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(tensor.clone(), static_shapes=False, symbolic_context=context)

    def call(*given: Tensor) -> Tensor:
        with stand_ins, tensors_only():
            return function(*given)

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
                blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            self.pairs[id(tensor)] = (tensor, blank)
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
