"""Checks a Gymnasium graph observation and converts it to arrays.

Two optional entries beside the graph hold node indices: `cursor` is the node that the agent is
at, and `action_nodes` has the node that each of the last Discrete actions (pointer actions) picks.
"""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.errors import InputError
from rollcast.preprocessing.features import Graph
from rollcast.preprocessing.observations import Flattener, flattener
from rollcast.preprocessing.spaces import Array, Space, as_array

CURSOR_KEY, POINTERS_KEY = "cursor", "action_nodes"
_FIELDS = spaces.GraphInstance._fields


class GraphReader:
    def __init__(self, space: spaces.Graph, name: str, index_spaces: Mapping[str, Space]) -> None:
        self._name = name
        self._nodes = flattener(space.node_space, f"`nodes` of the {name}")
        self._edges = None
        if space.edge_space is not None:
            self._edges = flattener(space.edge_space, f"`edges` of the {name}")
        self.node_size = self._nodes.size
        self.edge_size = self._edges.size if self._edges else 0
        self._index_sizes = {key: math.prod(part.shape or ()) for key, part in index_spaces.items()}
        for key, part in index_spaces.items():
            is_whole = part.dtype is not None and np.issubdtype(part.dtype, np.integer)
            if not is_whole or (key == CURSOR_KEY and self._index_sizes[key] != 1):
                wanted = "one node's index" if key == CURSOR_KEY else "indices of nodes"
                raise InputError(f"`{key}` in the observation should hold {wanted}, not {part}.")
        self.has_cursor = CURSOR_KEY in index_spaces
        self.pointers = self._index_sizes.get(POINTERS_KEY, 0)

    def __call__(self, graph: Any, parent: Any) -> Graph:
        if isinstance(graph, Mapping) and {"nodes"} <= graph.keys() <= set(_FIELDS):
            graph = [graph.get(name) for name in _FIELDS]
        if not (isinstance(graph, tuple | list) and len(graph) == len(_FIELDS)):
            raise InputError(
                f"The {self._name} should be a GraphInstance, or a dict with the keys "
                f"{', '.join(_FIELDS)}, not {reprlib.repr(graph)}."
            )
        given_nodes, given_edges, given_links = graph
        if not (count := _length(given_nodes)):
            raise InputError(f"The {self._name} needs at least one node.")
        links = np.zeros((0, 2), np.int64)
        if given_links is not None and not (_length(given_links) == 0 and np.ndim(given_links)):
            links = self._indices(given_links, "edge_links", 0, count)
            if links.ndim != 2 or links.shape[1] != 2:
                raise InputError(
                    f"`edge_links` of the {self._name} has shape {links.shape}, not (edges, 2)."
                )
        marked = [np.zeros(0, np.int64)]
        for key, size in self._index_sizes.items():
            lowest = -1 if key == POINTERS_KEY else 0
            marked.append(self._indices(parent[key], key, lowest, count).ravel())
            if len(marked[-1]) != size:
                raise InputError(f"`{key}` has {len(marked[-1])} values, but should have {size}.")
        edges = _rows(self._edges, given_edges, len(links))
        if _length(given_edges) != (len(links) if self._edges else 0):
            raise InputError(
                f"The {self._name} has {_length(given_edges)} `edges`, but its space and its "
                f"`edge_links` call for {len(links) if self._edges else 0}."
            )
        return Graph(_rows(self._nodes, given_nodes, count), edges, links, np.concatenate(marked))

    def _indices(self, values: Any, key: str, lowest: int, count: int) -> Array:
        array = as_array(values)
        if array.dtype.kind not in "iu":
            raise InputError(
                f"`{key}` of the {self._name} should be whole numbers, not {reprlib.repr(values)}."
            )
        if (outside := (array < lowest) | (array >= count)).any():
            raise InputError(
                f"`{key}` points to node {array[outside][0]}, outside the {self._name}, which has "
                f"{count} nodes."
            )
        return array.astype(np.int64)


def _length(rows: Any) -> int:
    has_length = isinstance(rows, list | tuple) or (isinstance(rows, np.ndarray) and rows.ndim)
    return len(rows) if has_length else 0


def _rows(flatten: Flattener | None, values: Any, count: int) -> Array:
    if not (flatten and count):
        return np.zeros((count, flatten.size if flatten else 0), np.float32)
    rows = flatten(values, (count,))
    if not np.isfinite(rows).all():
        raise InputError(f"The {flatten.name} hold a NaN or an infinity.")
    return rows
