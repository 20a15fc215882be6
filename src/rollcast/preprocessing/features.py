"""`Features`, a preprocessed observation: a dict of arrays or tensors with the same leading axes.

`vector` is always there, though it may have no columns. Images are uint8 [height, width,
channels], and a graph's array holds one `Graph` object in each place.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.arrays import namespace_of
from rollcast.preprocessing.spaces import Array

Features = dict[str, Any]
VECTOR, MASK = "vector", "mask"
RAW_VECTOR = "raw_vector"  # the vector before it is normalised
PREVIOUS = "previous"  # the previous action and reward, as inputs of a recurrent policy
STATE = "state"  # its hidden state
GLOBAL = "global_"  # begins the keys of the env's state, which only a central critic sees


@dataclasses.dataclass(frozen=True, slots=True)
class Graph:
    nodes: Array  # [nodes, features]
    edges: Array  # [edges, features]
    links: Array  # [edges, 2]: from, to
    marked: Array  # the cursor's node, if there is one, and then the nodes of the pointer actions


def stack_features(items: Sequence[Features]) -> Features:
    return {name: _stack([item[name] for item in items]) for name in items[0]}


def _stack(parts: list[Any]) -> Any:
    xp = namespace_of(parts[0])
    return np.array(parts) if xp is np else xp.stack(parts)


def concat_features(parts: Sequence[Features], axis: int = 0) -> Features:
    return {
        name: namespace_of(first).concatenate([part[name] for part in parts], axis)
        for name, first in parts[0].items()
    }


def index_features(features: Features, index: Any) -> Features:
    return {name: array[index] for name, array in features.items()}


def digest(observation: Features) -> str:
    result = hashlib.sha256()
    for part in observation.values():
        for array in dataclasses.astuple(part) if isinstance(part, Graph) else [part]:
            result.update(array.tobytes())
    return result.hexdigest()
