"""Converts `Features` to tensors, with one row for each step.

Shapes and indices are worked out in NumPy, so that nothing is read back from a GPU.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.preprocessing.features import Features
from rollcast.preprocessing.spaces import Array

Inputs = dict[str, Any]  # the keys of `Features`, and for whole sequences `SEQUENCES`
Batch = dict[str, Any]  # a minibatch's columns: tensors, though `obs` may be a dict of them
SEQUENCES = "sequences"  # a `sequence_grid` of the rows. Without it, each row is a single step


def to_inputs(features: Features, device: torch.device) -> Inputs:
    return {
        key: Graphs.of(array, device) if array.dtype == object else to_tensor(array, device)
        for key, array in features.items()
    }


def to_tensor(array: Array | Tensor, device: torch.device) -> Tensor:
    if isinstance(array, Tensor):
        return array.to(device)  # a copy to the host would not be ready without waiting
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclasses.dataclass(frozen=True)
class Graphs:
    """A batch of graphs, held as one disconnected graph as in PyTorch Geometric."""

    nodes: Tensor
    edges: Tensor
    own_links: Tensor  # this and `own_marked` are node indices within each graph
    own_marked: Tensor
    node_counts: Array
    edge_counts: Array

    @classmethod
    def of(cls, graphs: Array, device: torch.device) -> "Graphs":
        arrays = (
            np.concatenate([graph.nodes for graph in graphs]),
            np.concatenate([graph.edges for graph in graphs]),
            np.concatenate([graph.links for graph in graphs]),
            np.array([graph.marked for graph in graphs]).clip(0),  # an empty slot is masked
        )
        nodes, edges, links, marked = (to_tensor(array, device) for array in arrays)
        counts = np.array([(len(graph.nodes), len(graph.links)) for graph in graphs])
        return cls(nodes, edges, links, marked, counts[:, 0], counts[:, 1])

    def select(self, rows: Array) -> "Graphs":
        nodes, edges = (self._tensor(_spans(c, rows)) for c in (self.node_counts, self.edge_counts))
        return Graphs(
            self.nodes.index_select(0, nodes),
            self.edges.index_select(0, edges),
            self.own_links.index_select(0, edges),
            self.own_marked.index_select(0, self._tensor(rows)),
            self.node_counts[rows],
            self.edge_counts[rows],
        )

    def links(self) -> Tensor:
        """Return the edge index, of shape [2, edges], with indices into `nodes`."""
        offsets = np.repeat(_starts(self.node_counts), self.edge_counts)
        return self.own_links.t() + self._tensor(offsets)

    def marked(self) -> Tensor:
        return self.own_marked + self._tensor(_starts(self.node_counts)[:, None])

    def owners(self) -> Tensor:
        """Return the index of each node's graph."""
        return self._tensor(np.repeat(np.arange(len(self.node_counts)), self.node_counts))

    def _tensor(self, array: Array) -> Tensor:
        return to_tensor(array, self.nodes.device)


def _starts(counts: Array) -> Array:
    return np.asarray(np.cumsum(counts) - counts)


def _spans(counts: Array, rows: Array) -> Array:
    """Return the indices of the items of `rows`, in a flat array where row i has counts[i]."""
    chosen = counts[rows]
    shifts = np.repeat(_starts(counts)[rows] - _starts(chosen), chosen)
    return np.asarray(np.arange(len(shifts)) + shifts)
