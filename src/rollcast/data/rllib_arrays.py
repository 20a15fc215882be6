"""Decodes the arrays that RLlib packs with pickle or msgpack, without running any code."""

import base64
import io
import math
import pickle
from typing import Any

import numpy as np

from rollcast.preprocessing.spaces import Array

_LZ4_IN_BASE64 = "BCJNG"


class PackingError(ValueError):
    """A packed value is unusable. The message has no subject: the caller puts one before it."""


def is_packed(value: object) -> bool:
    if isinstance(value, bytes):
        return value.startswith(_LZ4_IN_BASE64.encode())
    return isinstance(value, str) and value.startswith(_LZ4_IN_BASE64)


def unpack(text: str | bytes, limit: int) -> Any:
    """Decode base64 of an LZ4 frame of a pickle, which may hold numbers, arrays and containers."""
    import lz4.frame  # here, so that other formats are read without RLlib's packages

    try:
        frame = lz4.frame.LZ4FrameDecompressor()
        compressed = base64.b64decode(text)
        # lz4 allocates `max_length` bytes at once, and no frame expands 256 times.
        pickled = frame.decompress(compressed, max_length=min(limit, 256 * len(compressed)))
        if not frame.eof:
            raise PackingError(f"is cut short, or unpacks to over {limit:,} bytes")
        return _rebuild(_RestrictedUnpickler(io.BytesIO(pickled)).load(), [len(pickled)])
    except PackingError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise PackingError(f"is packed, but damaged ({error})") from None


class _NumpyCall:
    """Records a pickle's call to NumPy and does not make it, as it could corrupt memory."""

    kind = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_NUMPY_NAMES = ("ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer")


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return type(
                name, (_NumpyCall,), {"kind": name}
            )  # a new one, since a pickle can alter it
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        raise PackingError(f"is a pickle that would run `{module}.{name}`, and is not read")


def _rebuild(value: Any, budget: list[int]) -> Any:
    # A pickle can name one list many times over, so the work is limited by its length.
    budget[0] -= 1
    if budget[0] < 0:
        raise PackingError("repeats itself more often than data would")
    match value:
        case _NumpyCall(kind="_frombuffer", arguments=(data, dtype, shape, order)):
            return _array(data, _dtype(dtype), shape, order)
        case _NumpyCall(kind="_reconstruct", state=(_, shape, dtype, is_fortran, data)):
            return _array(data, _dtype(dtype), shape, "F" if is_fortran else "C")
        case _NumpyCall(kind="scalar", arguments=(dtype, data)):
            return _array(data, _dtype(dtype), (), "C")
        case dict():
            return {key: _rebuild(item, budget) for key, item in value.items()}
        case list() | tuple():
            return type(value)(_rebuild(item, budget) for item in value)
        case int() | float():
            return value
    raise PackingError("is packed, but holds something other than numbers")


def _dtype(call: _NumpyCall) -> str:
    return f"{call.state[1]}{call.arguments[0]}"


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Array:
    if not isinstance(dtype, str) or np.dtype(dtype).kind not in "biuf":
        raise PackingError("is packed, but holds something other than numbers")
    return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape, order=order)


def unpack_record(packed: bytes) -> Any:
    """Decode msgpack with msgpack-numpy's arrays. Object arrays are pickles, and become None."""

    def decode(item: dict[Any, Any]) -> Any:
        if b"nd" not in item:
            return item
        if item.get(b"kind"):
            return None
        return _array(item[b"data"], item[b"type"], item.get(b"shape", ()), "C")

    import msgpack

    try:
        return msgpack.unpackb(packed, object_hook=decode, strict_map_key=False)
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise PackingError(f"is not an episode as Ray records them ({error})") from None
