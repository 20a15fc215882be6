"""Format numbers and settings for the terminal and the report."""

import json
import re
from typing import Any


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def interval(ends: tuple[float, float] | None) -> str:
    return f"{number(ends[0])} to {number(ends[1])}" if ends else "-"


def estimate_note(data_return: float | None) -> str:
    """Say what an `estimated_return` is, given the mean return of the logs that it comes from."""
    own = "" if data_return is None else f" The logs' own return is {number(data_return)}."
    return f"estimated_return is estimated from the logs, and was not played.{own}"


def size(count: float) -> str:
    """Format a number of bytes."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def unit(clock: str) -> str:
    return clock.replace("_", " ")


def short_name(name: str) -> str:
    return name.removeprefix("config.")


def parameter(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    is_plain = isinstance(value, str) and value.isprintable()
    return value if is_plain else json.dumps(value, default=str)


def parameters(params: dict[str, Any]) -> str:
    return " ".join(f"{short_name(name)}={parameter(value)}" for name, value in params.items())


def printable(text: str) -> str:
    """Drop colour codes, and spell out other control characters, which a terminal would obey."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", text)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], plain)
