"""Split nested state into strict JSON and named arrays, and join it again without loss."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
_NESTED = (dict, list)


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A placeholder for a value that was not saved, because only pickle could have stored it."""

    type_name: str


def split(tree: Any) -> tuple[Any, Arrays]:
    arrays: Arrays = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            while path in arrays:
                path += "_"
            arrays[path] = np.asarray(value, order="C")
            return {"$array": path}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return [encode(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, tuple):
            return {"$tuple": encode(list(value), path)}
        if not isinstance(value, dict):
            name = value.type_name if isinstance(value, Unsaved) else type(value).__name__
            return {"$unsaved": name}
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item, f"{path}.{key}".lstrip(".")) for key, item in value.items()}
        return {"$pairs": encode([list(pair) for pair in value.items()], path)}

    return encode(tree, ""), arrays


def join(tree: Any, arrays: Arrays) -> Any:
    match tree:
        case {"$array": name}:
            return arrays[name]
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(join(items, arrays))
        case {"$pairs": pairs}:
            return dict(join(pairs, arrays))
        case {"$unsaved": type_name}:
            return Unsaved(type_name)
        case dict():
            nested = {k: join(v, arrays) for k, v in tree.items() if type(v) in _NESTED}
            return tree | nested  # most values are plain, and a call for each would be slow
        case list():
            return [join(value, arrays) for value in tree]
    return tree


def holds_unsaved(tree: Any) -> bool:
    if isinstance(tree, dict):
        tree = list(tree.items())
    if isinstance(tree, list | tuple):
        return any(holds_unsaved(item) for item in tree)
    return isinstance(tree, Unsaved)
