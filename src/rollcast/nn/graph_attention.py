"""A residual GATv2 stack (Brody et al. 2022, arXiv:2105.14491), and scores for pointer actions."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from rollcast.errors import InputError, missing_extra
from rollcast.nn.inputs import Graphs
from rollcast.nn.layers import orthogonal
from rollcast.preprocessing.graphs import CURSOR_KEY, GraphReader
from rollcast.settings.model import ModelSettings


def _torch_geometric() -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            import torch_geometric
    except ImportError:
        raise missing_extra("A graph observation", "graph") from None
    return torch_geometric


class _GATLayer(nn.Module):
    def __init__(self, width: int, heads: int, edge_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = _torch_geometric().nn.GATv2Conv(
            width, width // heads, heads, edge_dim=edge_size, add_self_loops=False
        )
        # Attention only averages neighbours, so an MLP compares that with the node's own features.
        self.update = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x: Tensor, links: Tensor, edges: Tensor) -> Tensor:
        own = self.norm(x)
        change: Tensor = self.update(torch.cat([own, self.attention(own, links, edges)], 1))
        return x + change


class GraphEncoder(nn.Module):
    def __init__(self, graph: GraphReader, model: ModelSettings) -> None:
        super().__init__()
        self._has_cursor = graph.has_cursor
        self._directions = 2 if model.graph_reverse_edges else 1
        default = "cursor" if graph.has_cursor else "mean"
        self._readout = default if model.graph_readout == "auto" else model.graph_readout
        if self._readout == "cursor" and not graph.has_cursor:
            raise InputError(
                f"`model.graph_readout: cursor` needs a `{CURSOR_KEY}` entry in the observation."
            )
        width = model.graph_features
        self.embedding = nn.Linear(graph.node_size + graph.has_cursor, width)
        edge_size = self._directions * (graph.edge_size + 1)
        self.layers = nn.ModuleList(
            _GATLayer(width, model.graph_heads, edge_size) for _ in range(model.graph_layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, graphs: Graphs) -> tuple[Tensor, Tensor]:
        """Return each graph's read-out, and the features of its pointer actions' nodes."""
        x, marked = graphs.nodes, graphs.marked()
        if self._has_cursor:
            x = torch.cat([x, x.new_zeros(len(x), 1).index_fill(0, marked[:, 0], 1)], 1)
        x = self.embedding(x)
        links, edges = self._connections(graphs)
        for layer in self.layers:
            x = layer(x, links, edges)
        x = self.norm(x)
        chosen = x.index_select(0, marked.flatten()).unflatten(0, marked.shape)
        if self._readout == "cursor":
            return chosen[:, 0], chosen[:, 1:]
        pooled = _torch_geometric().utils.scatter(x, graphs.owners(), 0, len(marked), self._readout)
        return pooled, chosen[:, int(self._has_cursor) :]

    def _connections(self, graphs: Graphs) -> tuple[Tensor, Tensor]:
        """Add reverse edges, with feature columns of their own, and self-loops, with zeros."""
        links, count = graphs.links(), len(graphs.nodes)
        edges = torch.cat([graphs.edges, graphs.edges.new_ones(len(graphs.edges), 1)], 1)
        loops = torch.arange(count, device=links.device).expand(2, count)
        directed = [links, links.flip(0)][: self._directions]
        features = torch.block_diag(*[edges] * self._directions, edges.new_zeros(count, 0))
        return torch.cat([*directed, loops], 1), features


class Pointer(nn.Module):
    """Scores nodes against the read-out (Vinyals et al. 2015, arXiv:1506.03134)."""

    def __init__(self, features: int, node_features: int) -> None:
        super().__init__()
        self.query = orthogonal(nn.Linear(features, node_features), gain=0.1)
        self.key = orthogonal(nn.Linear(node_features, node_features), gain=1.0)

    def forward(self, features: Tensor, nodes: Tensor) -> Tensor:
        scores: Tensor = (self.key(nodes) * self.query(features)[:, None]).sum(-1)
        return scores / math.sqrt(nodes.shape[-1])
