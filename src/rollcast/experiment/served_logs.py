"""Fixes how far an experiment reads the logs of `serve --log`, which may grow while it trains."""

from collections.abc import Iterator
from typing import Any


def with_positions(values: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    """Fill in `data.log_positions`. `known` gathers them, so that a study's cells read the same."""
    data = values.get("data")
    if not isinstance(data, dict) or not isinstance(given := data.get("log_positions") or {}, dict):
        return values
    from rollcast.data import sources  # only here, since it imports pyarrow

    for log_id, position in sources.log_positions(list(_texts(data.get("paths")))).items():
        given = {log_id: known.setdefault(log_id, given.get(log_id, position))} | given
    return values | {"data": data | {"log_positions": given}} if given else values


def _texts(paths: Any) -> Iterator[str]:
    """Yield the paths, also of a search space."""
    if isinstance(paths, str):
        yield paths
    elif isinstance(paths, list | tuple | dict):
        for each in paths.values() if isinstance(paths, dict) else paths:
            yield from _texts(each)
