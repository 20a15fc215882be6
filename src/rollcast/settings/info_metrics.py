"""The setting `info_metrics`: which numbers in `info` to report, and how to reduce each one.

It is written as `{cost: sum, success: last}`, and held as the keys to read from the `info` of an
episode's last step: `["cost/sum", "success"]`. A wrapper adds the keys that have a reduction.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter

from rollcast.settings.base import Items
from rollcast.settings.tasks import Name

Reduction = Literal["sum", "mean", "min", "max", "last"]
_AS_LIST: TypeAdapter[list[str]] = TypeAdapter(Items[Name])
_AS_MAPPING = TypeAdapter(dict[Name, Reduction])


def key_of(name: str, reduction: Reduction) -> str:
    return name if reduction == "last" else f"{name}/{reduction}"


def reductions_in(keys: list[str]) -> dict[str, Any]:
    return {name: reduction or "last" for name, _, reduction in (k.partition("/") for k in keys)}


def _keys(written: object) -> list[str]:
    if isinstance(written, list) and all(isinstance(key, str) for key in written):
        written = as_written(written)  # it may come from other settings, which hold keys
    if isinstance(written, dict):
        return [key_of(*pair) for pair in _AS_MAPPING.validate_python(written).items()]
    return _AS_LIST.validate_python(written)


def as_written(keys: list[str]) -> Any:
    """Keep a list where one will do: checkpoints' scores compare by a hash of what is stored."""
    return reductions_in(keys) if any("/" in key for key in keys) else keys


InfoMetrics = Annotated[
    list[str],
    BeforeValidator(_keys, json_schema_input_type=list[Name] | dict[Name, Reduction]),
]
