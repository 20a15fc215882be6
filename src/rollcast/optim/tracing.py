"""Traces a function of tensors, and has Inductor build a CPU library or GPU kernels from it.

Importing this takes seconds, so on a CPU it happens only when a library is not yet in the cache.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.utils
from torch import Tensor, fx
from torch._inductor.lowering import make_fallback, require_contiguous
from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rollcast.errors import InputError
from rollcast.optim.compile_guards import AnyFunction, as_list, tensors_only, whole_storage
from rollcast.optim.op_recorder import view_like

_KERNEL_OPTIONS = {
    # Choices made by timing kernels could change the order of sums between a run and its resume.
    "deterministic": True,
    "shape_padding": False,
    "triton.autotune_at_compile_time": False,  # as in `torch.compile`
    "compile_threads": min(8, os.cpu_count() or 1),  # each is a process that imports torch
}


class Traced(NamedTuple):
    module: fx.GraphModule
    """Its inputs are the arguments and then `held`, so it contains no weight and no setting."""
    held: list[Tensor]
    """The whole storage of each tensor that the function holds."""
    is_single: bool
    """Whether the function returns a tensor, and not a list."""


def trace(
    function: AnyFunction,
    arguments: Sequence[Tensor],
    held: list[Tensor] | None = None,
    rows_vary: bool = False,
) -> Traced:
    """Trace on fake tensors, so that nothing is changed. `held` may fix the storages' order."""
    shapes = symbolic_shapes.ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    kinds, is_single = symbolic_shapes.DimDynamic, True

    def fake(tensor: Tensor) -> Tensor:
        sizes = [kinds.DUCK] * rows_vary + [kinds.STATIC] * (tensor.ndim - rows_vary)
        context: Any = symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(tensor.clone(), static_shapes=False, symbolic_context=context)

    def call(*tensors: Tensor) -> list[Tensor]:
        nonlocal is_single
        with stand_ins, tensors_only():
            results = function(*tensors)
            is_single = isinstance(results, Tensor)
            # Inductor drops these copies, unless a result would share an input's memory.
            return [each.clone(memory_format=torch.contiguous_format) for each in as_list(results)]

    fakes, stand_ins = [fake(argument) for argument in arguments], _StandIns()
    is_on_cpu = held is not None
    decompositions = _ON_ANY_DEVICE | (_THIN_PRODUCTS if is_on_cpu else _ON_A_GPU)
    with mode:
        module: fx.GraphModule = proxy_tensor.make_fx(call, decompositions)(*fakes)
    for guard, rows in itertools.product(shapes.guards, (2, 3, 1_000_003)):
        if not guard.expr.subs(dict.fromkeys(guard.expr.free_symbols, rows)):
            raise InputError(
                "The loss cannot be compiled: it depends on the number of rows as a Python number. "
                "Write `x.shape[0]` for `len(x)` and do not branch on it, or set `compile: false`."
            )
    reals = {id(stand_in): real for real, stand_in in stand_ins.pairs.values()}
    kept = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    attributes = {node: reals[id(each)] for node, each in kept.items() if id(each) in reals}
    if held is None:
        storages = (whole_storage(each) for each in attributes.values() if each.numel())
        held = [*{each.data_ptr(): each for each in storages}.values()]
    return Traced(_lift_attributes(module, attributes, held), held, is_single)


def export(traced: Traced, arguments: Sequence[Tensor], rows_vary: bool) -> fx.GraphModule:
    inputs = (*arguments, *(tensor.clone() for tensor in traced.held))
    rows = {0: torch.export.Dim.DYNAMIC} if rows_vary else None
    shapes = [rows] * len(arguments) + [None] * len(traced.held)
    with torch.no_grad():
        program = torch.export.export(traced.module, inputs, dynamic_shapes=shapes, strict=False)
    return program.module(check_guards=False)


def build_library(
    module: fx.GraphModule, inputs: Sequence[Tensor], options: Any, file: Path
) -> None:
    # Torch's own cache does not tell CPUs apart, and another one's code can crash.
    with torch.no_grad(), torch._inductor.utils.fresh_cache():
        library = torch._inductor.aot_compile(module, tuple(inputs), options=options)
        shutil.copyfile(str(library), file)


def build_kernels(
    traced: Traced, arguments: Sequence[Tensor], cache: Path
) -> Callable[[list[Tensor]], list[Tensor]]:
    """This is the back end of `torch.compile`. Without its guards, no later call can compile."""
    # Inductor's own kernel for this fails on a view of the sorted values.
    make_fallback(torch.ops.aten.searchsorted.Tensor, require_contiguous, warn=False)
    inputs = [*(each.clone() for each in arguments), *traced.held]  # two arguments may be one
    with torch.no_grad(), temporary_cache_dir(str(cache)):
        kernels = torch._inductor.standalone_compile(
            traced.module,
            [*inputs],
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _KERNEL_OPTIONS},
        )
    return torch.no_grad()(lambda tensors: list(kernels(*tensors)))


def _thin_product(left: Tensor, right: Tensor) -> Any:
    """Write a thin matrix product as sums, which compile into the code around them.

    A call into the BLAS library would cost more than the product. The thin axis is unrolled, so
    that the compiler's vectors lie along a long one.
    """
    sizes = (left.shape[-2], left.shape[-1], right.shape[-1])
    rows, inner, columns = (isinstance(size, int) and 0 < size <= _THIN for size in sizes)
    if left.dtype != torch.float32:
        return NotImplemented
    if inner:
        if right.stride(-1) != 1:
            right = torch.stack(right.unbind(-2), -2)  # `contiguous` would be optimised away
        return _outer_products(left, right)
    if columns:
        return torch.stack([(left * each[..., None, :]).sum(-1) for each in right.unbind(-1)], -1)
    if rows:
        return torch.stack([(each[..., None] * right).sum(-2) for each in left.unbind(-2)], -2)
    return NotImplemented


def _outer_products(left: Tensor, right: Tensor) -> Any:
    """Write a product over a thin inner axis entry by entry.

    It then fuses with the activation, and a pack's GPU need not write and read it in between.
    """
    if not (isinstance(inner := left.shape[-1], int) and 0 < inner <= _THIN):
        return NotImplemented
    terms = [left[..., i, None] * right[..., i, None, :] for i in range(inner)]
    return sum(terms[1:], terms[0])


def _thin_linear(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    product = NotImplemented if factors else _thin_product(left, right)
    return product if product is NotImplemented else product + bias


def _scatter_one(whole: Tensor, axis: int, index: Tensor, values: Tensor) -> Any:
    """Write the gradient of a `gather` of one entry a row as a comparison.

    A scatter fuses with nothing, and on a GPU a deterministic one sorts its indices.
    """
    axis %= whole.ndim
    shape = [1 if other == axis else size for other, size in enumerate(whole.shape)]
    if list(index.shape) != shape or list(values.shape) != shape:
        return NotImplemented
    entries = torch.arange(whole.shape[axis], device=whole.device)
    return whole + values.where(index == entries.view(-1, *[1] * (whole.ndim - axis - 1)), 0)


_THIN = 4
_ON_ANY_DEVICE: dict[Any, Any] = {torch.ops.aten.scatter_add.default: _scatter_one}
_ON_A_GPU: dict[Any, Any] = {torch.ops.aten.bmm.default: _outer_products}
_THIN_PRODUCTS: dict[Any, Any] = {
    torch.ops.aten.mm.default: _thin_product,
    torch.ops.aten.bmm.default: _thin_product,
    torch.ops.aten.addmm.default: _thin_linear,
}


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
                empty = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
            self.pairs[id(tensor)] = (tensor, empty)
        return self.pairs[id(tensor)][1]


def _lift_attributes(
    module: fx.GraphModule, attributes: dict[fx.Node, Tensor], held: Sequence[Tensor]
) -> fx.GraphModule:
    """Turn the tensors that the graph holds into slices of further inputs, which cannot overlap."""
    graph = module.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        inputs = {base.data_ptr(): graph.placeholder(f"held_{i}") for i, base in enumerate(held)}
    sizes = {base.data_ptr(): base.numel() for base in held}
    for node, tensor in attributes.items():
        address = tensor.untyped_storage().data_ptr()
        with graph.inserting_before(node):
            if tensor.numel():
                view = view_like(tensor, inputs[address], sizes[address])
            else:  # it has no address
                like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
                view = graph.call_function(torch.empty, (tuple(tensor.shape),), like)
        node.replace_all_uses_with(view)
        graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule(module, graph)  # which has only the attributes that are still used
