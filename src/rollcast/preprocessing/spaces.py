"""Converts Gymnasium spaces to and from plain data that can be saved as JSON."""

from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollcast.errors import InputError

Array: TypeAlias = NDArray[Any]
Space: TypeAlias = spaces.Space[Any]


def describe(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {
            "type": "Box",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": _bound(space.low),
            "high": _bound(space.high),
        }
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "type": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe(part) for part in space.spaces]}
    if isinstance(space, spaces.Dict):
        # Pairs, because the order of the keys is the order of the network's inputs.
        return {"type": "Dict", "spaces": [[k, describe(v)] for k, v in space.spaces.items()]}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else describe(space.edge_space)
        return {"type": "Graph", "nodes": describe(space.node_space), "edges": edges}
    raise InputError(f"The space {space} is not supported.")


def build(description: dict[str, Any]) -> Space:
    match description:
        case {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}:
            low, high = (np.broadcast_to(np.array(b, dtype), shape).copy() for b in (low, high))
            return spaces.Box(low, high, tuple(shape), dtype)
        case {"type": "Discrete", "n": n, "start": start}:
            return spaces.Discrete(n, start=start)
        case {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}:
            return spaces.MultiDiscrete(nvec, dtype, start=start)
        case {"type": "MultiBinary", "n": n}:
            return spaces.MultiBinary(n)
        case {"type": "Tuple", "spaces": parts}:
            return spaces.Tuple([build(part) for part in parts])
        case {"type": "Dict", "spaces": pairs}:
            return spaces.Dict([(key, build(part)) for key, part in pairs])
        case {"type": "Graph", "nodes": nodes, "edges": edges}:
            return spaces.Graph(build(nodes), edges and build(edges))  # type: ignore[arg-type]
    raise InputError(f"Not the description of a space: {description}.")


def as_array(value: Any) -> Array:
    """Like `np.asarray`, but a ragged value gives an object array, for the caller to refuse."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError):
        return np.array(None)


def is_real_bound(bound: Array) -> Array:
    """Say which bounds are finite. Envs often write "no bound" as the largest float32."""
    return np.abs(bound.astype(np.float64)) < np.finfo(np.float32).max


def _bound(values: Array) -> Any:
    is_uniform = values.size > 0 and (values == values.flat[0]).all()
    return values.flat[0].item() if is_uniform else values.tolist()
