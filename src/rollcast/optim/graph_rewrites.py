"""Changes to a graph of `GraphRecorder`'s, so that it runs under `vmap`, or with less overhead."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from rollcast.errors import CannotPack
from rollcast.nn.runtime import tanh_in_numpy
from rollcast.optim.graph_recorder import GraphRecorder

aten = torch.ops.aten
_NO_REDUCTION = 0
_LOOPED = {"lerp_", "addcdiv_", "addcmul_", "clamp_"}  # `vmap` would take one member at a time


def prepare_for_vmap(recorder: GraphRecorder, name: str) -> None:
    """Rewrite what `vmap` cannot do. The last argument is then any tensor that has its axis."""
    graph, (arguments, _, _) = recorder.graph, recorder.inputs
    for node in list(graph.nodes):
        tags = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded in tags:
            raise CannotPack(f"{name} draws from torch's generator, which trials cannot share")
        if torch.Tag.data_dependent_output in tags:
            raise CannotPack(f"{name} reads a tensor's value")
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the members' axis may be in the way of a view
        elif node.target is aten.mse_loss_backward.default and node.args[3] == _NO_REDUCTION:
            _write_out_mse_gradient(node)
        elif torch.Tag.pointwise in tags and not node.kwargs.get("out"):
            _compute_then_copy(node)
        if node in recorder.written:
            with graph.inserting_after(node):
                own = graph.call_function(_for_each_member, (node, arguments))
            for user in node.users.keys() - {own}:
                user.replace_input_with(node, own)


def _write_out_mse_gradient(node: Any) -> None:
    """`vmap` would import SymPy for it, which takes a third of a second."""
    gradient, prediction, target, _ = node.args
    with node.graph.inserting_before(node):
        error = node.graph.call_function(aten.sub.Tensor, (prediction, target))
        slope = node.graph.call_function(aten.mul.Tensor, (error, 2.0))
    node.target, node.args = aten.mul.Tensor, (slope, gradient)


def _compute_then_copy(node: Any) -> None:
    packet, overload = node.target.__name__.split(".")
    if packet in _LOOPED:
        with node.graph.inserting_before(node):
            plain = getattr(getattr(aten, packet.removesuffix("_")), overload)
            value = node.graph.call_function(plain, node.args, node.kwargs)
        node.target, node.args, node.kwargs = aten.copy_.default, (node.args[0], value), {}


def _for_each_member(value: Tensor, arguments: list[Tensor]) -> Tensor:
    """Give each member its own copy of a new tensor, such as zeros, so that it can write to it."""
    if torch._C._functorch.is_batchedtensor(value):
        return value
    return arguments[-1].new_empty(value.shape, dtype=value.dtype).copy_(value)


def prepare_for_eager(recorder: GraphRecorder, device: torch.device) -> list[Tensor]:
    """Take the views of held tensors once, and not in every call. Return the graph's new `held`."""
    graph, (_, held, _) = recorder.graph, recorder.inputs
    graph.eliminate_dead_code()
    fixed: dict[fx.Node, Any] = {held: recorder.held}
    for node in graph.nodes:
        if _is_view(node) and fixed.keys() >= set(node.all_input_nodes):
            function = node.target if callable(node.target) else getattr(Tensor, node.target)
            fixed[node] = function(*fx.map_arg(node.args, fixed.__getitem__), **node.kwargs)
        elif node.target is aten.tanh.default and device.type == "cpu":
            node.target = tanh_in_numpy
    needed = [node for node in fixed if node.users.keys() - fixed.keys()]
    for index, node in enumerate(needed):
        node.op, node.target = "call_function", operator.getitem
        node.args, node.kwargs = (held, index), {}
    graph.eliminate_dead_code()
    return [fixed[node] for node in needed]


def _is_view(node: fx.Node) -> bool:
    is_of_view_like = node.op == "call_method"
    is_own = getattr(node.target, "is_view", False)
    return is_of_view_like or is_own or node.target is operator.getitem
