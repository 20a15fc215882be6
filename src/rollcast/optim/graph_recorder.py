"""Records what a function of tensors does as a graph, which can then be run on other tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from rollcast.optim.op_recorder import OpRecorder, view_like, written_by

aten = torch.ops.aten


class GraphRecorder(OpRecorder):
    """It sees the operations below autograd, so the graph has the backward pass too."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = graph = fx.Graph()
        self.inputs = [graph.placeholder(name) for name in ("arguments", "held", "literals")]
        self.literals: list[Tensor] = []
        self._nodes: dict[int, fx.Node] = {}
        self._makers: dict[int, fx.Node] = {}  # by a storage's address
        self.written: set[fx.Node] = set()
        """The nodes that made memory to which a later one writes."""

    def record(self, function: Callable[..., list[Tensor]], arguments: Sequence[Tensor]) -> None:
        """The graph takes three lists: `arguments`, `held` and `literals`."""

        def noting_results(*tensors: Tensor) -> list[Tensor]:
            self._results = list(function(*tensors))
            return self._results

        for index, argument in enumerate(arguments):
            self._nodes[id(argument)] = self._item(self.inputs[0], index)
        self.run(noting_results, arguments)
        self.graph.output([self._node_of(result) for result in self._results])
        for kept in (self._nodes, self._names, self._makers, self._results):
            kept.clear()

    def function(self) -> Callable[..., list[Tensor]]:
        """Return the graph, as it is now, as Python."""
        return fx.GraphModule(torch.nn.Module(), self.graph).forward

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is aten.lift_fresh.default:
            self.literals.append(result.clone())
            literal = self._item(self.inputs[2], len(self.literals) - 1)
            node = self.graph.call_function(aten.clone.default, (literal,))
        elif func in (aten.detach.default, aten.alias.default):
            node = self._node_of(args[0])
        else:
            given = tree_map_only(Tensor, self._node_of, (tuple(args), kwargs or {}))
            node = self.graph.call_function(func, *given)
        is_list = isinstance(result, list | tuple)
        for index, each in enumerate(result if is_list else [result]):
            if isinstance(each, Tensor):
                own = self._nodes[id(each)] = self._item(node, index) if is_list else node
                address = each.untyped_storage().data_ptr()
                if address not in self._held:
                    self._makers.setdefault(address, own)
        if func._schema.is_mutable:
            addresses = (t.untyped_storage().data_ptr() for t in written_by(args, kwargs))
            self.written |= {self._makers[each] for each in addresses if each in self._makers}
        return result

    def _node_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if not tensor.numel():  # it has no address
            like: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
            return self.graph.call_function(torch.empty, (tuple(tensor.shape),), like)
        whole, place = self._held[tensor.untyped_storage().data_ptr()]
        return view_like(tensor, self._item(self.inputs[1], place), whole.numel())

    def _item(self, node: fx.Node, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (node, index))
